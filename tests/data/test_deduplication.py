import shutil

import numpy as np
import pytest
from PIL import Image

import reptile
from reptile import EpisodeLoader, UserError
from reptile.data.deduplication import find_label_conflicts
from tests.support.images import write_drawings


@pytest.fixture(scope="module")
def store_with_copies(tmp_path_factory):
    """18 drawings, and copies of two test drawings: one in a training class, one in its own."""
    directory = tmp_path_factory.mktemp("copies")
    root = write_drawings(directory / "set", character_count=6)
    clean_store = reptile.build(root, directory / "clean.h5")
    train_class = clean_store.get_class_index("train").names[0]
    test_class = clean_store.get_class_index("test").names[0]
    with Image.open(root / test_class / "0.png") as image:
        image.save(root / train_class / "leak.bmp")
    shutil.copy(root / test_class / "1.png", root / test_class / "1 copy.png")
    return reptile.build(root, directory / "copies.h5")


def test_build_skips_copy_in_another_split(store_with_copies):
    assert not any("leak" in path for path in store_with_copies.paths)
    assert "leak.bmp" in store_with_copies.messages[0]


def test_build_stores_but_never_samples_copy_within_class(store_with_copies):
    assert len(store_with_copies.inputs) == 19
    loader = EpisodeLoader.from_store(
        store_with_copies, "test", ways=2, shots=1, queries=2, episodes=20
    )
    for episode in loader:
        assert len(np.unique([*episode.support_inputs, *episode.query_inputs], axis=0)) == 6


def test_build_raises_when_conflicts_leave_one_class(build_store):
    features = np.array([[0.0, 1], [0, 1], [2, 3]])
    with pytest.raises(UserError, match="Fewer than 2 classes"):
        build_store((features, ["a", "b", "b"]))


def test_find_label_conflicts_ignores_copies_with_one_label():
    assert find_label_conflicts("aabc", [b"x", b"x", b"y", b"y"]) == [[2, 3]]
