import numpy as np
import pytest

from reptile import EpisodeLoader, EpisodeSet
from tests.sampling.indexed_data import list_episode_rows, make_indexed_dataset


@pytest.fixture
def variable_loader():
    features, labels = make_indexed_dataset([3, 4, 9, 9, 9, 9])
    return EpisodeLoader(features, labels, (2, 6), (1, 5), 2, seed=0, episodes=40)


def test_episode_set_round_trips_store_episodes(store, tmp_path):
    loader = EpisodeLoader.from_store(store, "test", shots=1, queries=2, seed=0, episodes=5)
    loader.take().save(tmp_path / "episodes.h5")
    for loaded, expected in zip(EpisodeSet.load(tmp_path / "episodes.h5"), loader, strict=True):
        np.testing.assert_equal(loaded.to_arrays(), expected.to_arrays())
        np.testing.assert_equal(loaded.marks, expected.marks)
        assert loaded.preprocessing == store.preprocessing


def test_episode_set_round_trips_variable_sizes(variable_loader, tmp_path):
    variable_loader.take().save(tmp_path / "episodes.h5")
    loaded = EpisodeSet.load(tmp_path / "episodes.h5")
    assert list_episode_rows(loaded) == list_episode_rows(variable_loader)


def test_episode_set_rejects_slice(variable_loader):
    with pytest.raises(TypeError, match="slice"):
        variable_loader.take()[:2]
