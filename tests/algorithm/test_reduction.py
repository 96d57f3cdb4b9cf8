from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reptile.algorithm.reduction import PartialSum, compute_mean, merge_partial_sums
from tests.support.parameters import make_parameters


def make_task_results(task_count):
    """Deltas of very different magnitudes, so that the order of addition changes their sum."""
    deltas = np.random.default_rng(task_count).lognormal(0, 5, (task_count, 50))
    return [
        PartialSum(index, 1, make_parameters(delta), loss=index)
        for index, delta in enumerate(deltas)
    ]


@given(st.integers(1, 70), st.sets(st.integers(1, 69)))
def test_merge_partial_sums_is_bit_identical_for_any_sharding(task_count, cuts):
    results = make_task_results(task_count)
    boundaries = sorted({0, task_count} | {cut for cut in cuts if cut < task_count})
    shards = [merge_partial_sums(results[start:stop]) for start, stop in pairwise(boundaries)]
    merged = merge_partial_sums(merge_partial_sums(*shards[:2]), merge_partial_sums(*shards[2:]))
    actual, _ = compute_mean(merged)
    expected, _ = compute_mean(merge_partial_sums(results))
    assert actual.weights.tobytes() == expected.weights.tobytes()


@given(st.integers(1, 70))
def test_compute_mean_averages_deltas_and_losses(task_count):
    results = make_task_results(task_count)
    delta, loss = compute_mean(merge_partial_sums(results))
    expected = np.mean([result.delta.weights for result in results], 0, np.float64)
    np.testing.assert_allclose(delta.weights, expected, rtol=1e-5)
    assert loss == (task_count - 1) / 2
