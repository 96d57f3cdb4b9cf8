from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from reptile import EpisodeLoader, UserError
from tests.sampling.indexed_data import list_episode_rows, make_indexed_dataset

SEEDS = st.integers(0, 2**63)
MIN_P_VALUE = 1e-3


@pytest.fixture
def loader():
    return EpisodeLoader(*make_indexed_dataset([8] * 6), 3, 2, 2, seed=3, episodes=7)


@pytest.fixture
def expected_rows(loader):
    return list_episode_rows(loader)


@pytest.fixture
def variable_loader():
    return EpisodeLoader(*make_indexed_dataset([9] * 6), (2, 6), (1, 5), 2, seed=0, episodes=40)


@pytest.fixture(scope="module")
def large_batch():
    features, labels = make_indexed_dataset([4, 5, 9, 30, 7])
    return EpisodeLoader(features, labels, 2, 1, 2, seed=1).batch(6000), labels


def assert_valid_episode(episode, labels):
    rows = [*episode.support_rows, *episode.query_rows]
    assert len(set(rows)) == len(rows)
    assert len(set(episode.classes)) == len(episode.classes)
    assert (episode.support_inputs[:, 0] == episode.support_rows).all()
    assert (episode.query_inputs[:, 0] == episode.query_rows).all()
    assert (labels[episode.support_rows] == episode.classes[episode.support_labels]).all()
    assert (labels[episode.query_rows] == episode.classes[episode.query_labels]).all()


@given(
    class_sizes=st.lists(st.integers(6, 30), min_size=4, max_size=9),
    ways=st.integers(2, 4),
    shots=st.integers(1, 3),
    queries=st.integers(1, 3),
    seed=SEEDS,
)
def test_loader_samples_disjoint_labeled_rows(class_sizes, ways, shots, queries, seed):
    features, labels = make_indexed_dataset(class_sizes)
    episode = next(EpisodeLoader(features, labels, ways, shots, queries, seed))
    assert_valid_episode(episode, labels)
    assert np.bincount(episode.support_labels).tolist() == [shots] * ways
    assert np.bincount(episode.query_labels).tolist() == [queries] * ways


def test_loader_samples_classes_uniformly(large_batch):
    batch, _ = large_batch
    _, counts = np.unique(batch.classes[:, 0], return_counts=True)
    assert chisquare(counts).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("field", ["support_rows", "query_rows"])
def test_loader_samples_examples_uniformly(large_batch, field):
    batch, labels = large_batch
    counts = np.bincount(getattr(batch, field).ravel(), minlength=len(labels))
    for name in set(labels):
        assert chisquare(counts[labels == name]).pvalue > MIN_P_VALUE


def test_loader_yields_distinct_episodes_up_to_bound(loader, expected_rows):
    assert len(loader) == len(expected_rows) == len(set(map(tuple, expected_rows))) == 7


def test_batch_continues_from_next(loader, expected_rows):
    episodes = [next(loader), *loader.batch(4).unstack(), *loader.batch(4).unstack()]
    assert list_episode_rows(episodes) == expected_rows


@pytest.mark.parametrize("read", [next, lambda loader: loader.batch(1)])
def test_loader_raises_stop_iteration_when_exhausted(loader, read):
    loader.batch(7)
    with pytest.raises(StopIteration):
        read(loader)


def test_reset_restarts_from_first_episode(loader, expected_rows):
    loader.batch(7)
    loader.reset()
    assert list_episode_rows([next(loader)]) == expected_rows[:1]


def test_getitem_matches_iteration(loader, expected_rows):
    assert list_episode_rows([loader[3], loader[-1]]) == [expected_rows[3], expected_rows[6]]


@pytest.mark.parametrize("count", [None, 50])
def test_take_returns_all_episodes_of_bounded_loader(loader, expected_rows, count):
    assert list_episode_rows(loader.take(count)) == expected_rows


def test_streams_partition_episodes_round_robin(loader, expected_rows):
    stream_rows = [list_episode_rows(stream) for stream in loader.streams(3)]
    assert stream_rows == [expected_rows[index::3] for index in range(3)]


@pytest.mark.parametrize("method", ["take", "batch", "streams"])
def test_loader_rejects_zero_count(loader, method):
    with pytest.raises(UserError, match="at least 1; got 0"):
        getattr(loader, method)(0)


def test_as_dataset_matches_iteration(loader, expected_rows):
    elements = list(loader.as_dataset().as_numpy_iterator())
    rows = [[*element["support_rows"], *element["query_rows"]] for element in elements]
    assert rows == expected_rows
    assert elements[0]["classes"].astype(str).tolist() == loader[0].classes.tolist()


def test_as_dataset_is_empty_for_empty_stream(loader):
    assert list(loader.streams(8)[7].as_dataset()) == []


def test_as_dataset_supports_variable_sizes(variable_loader):
    way_counts = [len(element["classes"]) for element in variable_loader.as_dataset()]
    assert way_counts == [len(episode.classes) for episode in variable_loader]


def test_loader_replays_without_seed():
    loader = EpisodeLoader(*make_indexed_dataset([30] * 9))
    assert list_episode_rows(islice(loader, 3)) == list_episode_rows(islice(loader, 3))


def test_loaders_differ_without_seed():
    first, second = (EpisodeLoader(*make_indexed_dataset([30] * 9)) for _ in range(2))
    assert list_episode_rows(islice(first, 3)) != list_episode_rows(islice(second, 3))


def test_len_raises_when_unbounded():
    with pytest.raises(TypeError, match="unbounded"):
        len(EpisodeLoader(*make_indexed_dataset([30] * 9)))


def test_from_store_keeps_episode_within_group(store):
    loader = EpisodeLoader.from_store(
        store, ways=3, queries=1, episodes=40, seed=0, within_group=True
    )
    groups_by_episode = [{name.split("/")[0] for name in episode.classes} for episode in loader]
    assert {len(groups) for groups in groups_by_episode} == {1}
    assert len(set.union(*groups_by_episode)) == 4


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (*make_indexed_dataset([20] * 4), "5-way episodes need 5 classes; there are 4"),
        (*make_indexed_dataset([20] * 5 + [7]), "20 examples of each class, but 'c5' has 7"),
        (np.zeros((9, 2)), [0] * 8, r"9.*\(8,\)|\(8,\).*9"),
        ([[1, 2], [np.nan, 0], [3, None]], [0, 1, 2], "missing or infinite values in rows 1, 2"),
        (np.zeros((3, 2)), ["a", None, np.nan], "missing.* 1, 2"),
        (np.zeros((2, 2)), ["1", 1], "mix"),
        ([[1, 2], [3]], [0, 1], "one shape"),
    ],
)
def test_loader_rejects_invalid_data(features, labels, message):
    with pytest.raises(UserError, match=message):
        EpisodeLoader(features, labels)


@given(SEEDS)
def test_loader_keeps_variable_shots_in_range(seed):
    features, labels = make_indexed_dataset([3, 4, 9, 9, 9, 9])
    for episode in EpisodeLoader(features, labels, (2, 6), range(1, 6), 2, seed, episodes=4):
        assert_valid_episode(episode, labels)
        assert set(np.bincount(episode.support_labels)) <= {1, 2, 3, 4, 5}
        assert set(np.bincount(episode.query_labels)) == {2}


def test_loader_covers_range_of_ways(variable_loader):
    assert {len(episode.classes) for episode in variable_loader} == {2, 3, 4, 5, 6}


def test_batch_rejects_variable_sizes(variable_loader):
    with pytest.raises(UserError, match="different sizes"):
        variable_loader.batch(9)


def test_loader_samples_ordered_regression_episodes():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(60, 2))
    task_ids = np.arange(60) % 3
    order = rng.permutation(60)
    loader = EpisodeLoader(inputs, task_ids, shots=4, targets=inputs.sum(1), order=order)
    for episode in islice(loader, 10):
        assert episode.support_labels == pytest.approx(episode.support_inputs.sum(1), abs=1e-6)
        assert episode.query_labels == pytest.approx(episode.query_inputs.sum(1), abs=1e-6)
        assert set(task_ids[episode.query_rows]) == set(episode.classes)
        assert order[episode.support_rows].max() < order[episode.query_rows].min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": range(8)}, "Pass targets"),
        ({"targets": range(8), "ways": 2}, "ways=2 does not apply"),
        ({"targets": range(7)}, r"8 rows.*shape \(7,\)"),
    ],
)
def test_loader_rejects_invalid_regression_options(options, message):
    with pytest.raises(UserError, match=message):
        EpisodeLoader(np.eye(8), np.arange(8) % 2, shots=1, **options)
