import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reptile import UserError
from reptile.data.class_index import ClassIndex
from reptile.sampling.episode import PADDING_INDEX
from reptile.sampling.episode_samplers import (
    IntRange,
    RegressionEpisodeSampler,
    count_max_support_rows,
)

TASK_TIMES = st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=12), min_size=1, max_size=5)
TWO_TASKS = ClassIndex.from_labels(np.array([0, 0, 0, 0, 1, 1]))
TIED_TIMESTAMPS = np.array([1, 2, 3, 3, 5, 5])


@given(
    task_times=TASK_TIMES,
    shots=st.integers(0, 3),
    is_ordered=st.booleans(),
    rng_seed=st.integers(0, 99),
)
def test_regression_sampler_returns_disjoint_ordered_rows_of_one_task(
    task_times, shots, is_ordered, rng_seed
):
    task_ids = np.arange(len(task_times)).repeat([len(times) for times in task_times])
    task_index = ClassIndex.from_labels(task_ids)
    timestamps = np.concatenate([sorted(times) for times in task_times]) if is_ordered else None
    assume(count_max_support_rows(task_index, timestamps).max() >= shots)

    sampler = RegressionEpisodeSampler(task_index, timestamps, IntRange(shots, shots), 4)
    _, [grid] = sampler.sample_grid(np.random.default_rng(rng_seed))
    support_rows = grid[:shots]
    query_rows = grid[shots:][grid[shots:] != PADDING_INDEX]
    rows = np.concatenate([support_rows, query_rows])
    assert len(query_rows) > 0
    assert PADDING_INDEX not in support_rows
    assert len(set(rows)) == len(rows)
    assert len(set(task_ids[rows])) == 1
    if is_ordered and shots:
        assert timestamps[support_rows].max() < timestamps[query_rows].min()


@pytest.mark.parametrize(("timestamps", "expected"), [(None, [3, 1]), (TIED_TIMESTAMPS, [2, 0])])
def test_count_max_support_rows_reserves_query_rows(timestamps, expected):
    assert count_max_support_rows(TWO_TASKS, timestamps).tolist() == expected


@pytest.mark.parametrize(("timestamps", "shots"), [(None, 4), (TIED_TIMESTAMPS, 3)])
def test_regression_sampler_rejects_too_many_shots(timestamps, shots):
    with pytest.raises(UserError, match=rf"shots={shots} exceeds.*\({shots - 1} rows\)"):
        RegressionEpisodeSampler(TWO_TASKS, timestamps, IntRange(shots, shots), 4)


@pytest.mark.parametrize(
    ("value", "expected"), [(3, (3, 3)), ((2, 5), (2, 5)), ([2, 5], (2, 5)), (range(2, 6), (2, 5))]
)
def test_int_range_parses_inclusive_bounds(value, expected):
    assert IntRange.parse("ways", value, 2) == expected


@pytest.mark.parametrize("value", [1, (5, 2), 2.5, range(2, 9, 2)])
def test_int_range_rejects_invalid_bounds(value):
    with pytest.raises(UserError, match="ways must be an integer"):
        IntRange.parse("ways", value, 2)
