import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile import UserError
from reptile.data.splits import assign_splits
from reptile.data.store import SPLITS
from tests.support.images import write_drawings


def make_unsplit_classes(class_count):
    return {(str(index), "") for index in range(class_count)}


@given(st.integers(2, 300), st.sampled_from([None, "0.8/0.1/0.1", "70/0/30"]))
def test_assign_splits_gives_every_class_one_split(class_count, requested_split):
    splits = assign_splits(make_unsplit_classes(class_count), requested_split).splits
    assert len(splits) == class_count
    assert set(splits.values()) <= set(SPLITS)


@given(st.integers(2, 300))
def test_assign_splits_leaves_two_classes_in_each_default_split(class_count):
    counts = Counter(assign_splits(make_unsplit_classes(class_count), None).splits.values())
    assert counts["train"] >= 2
    assert 1 not in counts.values()


@pytest.mark.parametrize("split", ["30/0/5", "1/2", "a/b/c", "-1/1/1"])
def test_build_rejects_invalid_split(drawing_directory, build_store, split):
    with pytest.raises(UserError, match="--split"):
        build_store(drawing_directory, split=split)


def test_build_keeps_source_splits_with_disjoint_classes(tmp_path, build_store):
    root = write_drawings(tmp_path / "all", character_count=6)
    for index, split in enumerate(["Train", "Train", "val", "val", "test", "test"]):
        shutil.move(root / f"class{index}", tmp_path / "set" / split / f"class{index}")
    assert build_store(tmp_path / "set").splits.tolist() == np.repeat(SPLITS, 2).tolist()


def test_build_pools_source_splits_that_share_classes(tmp_path, build_store):
    write_drawings(tmp_path / "set" / "train", character_count=6)
    write_drawings(tmp_path / "set" / "test", character_count=6, first_drawing=3)
    store = build_store(tmp_path / "set")
    assert np.diff(store.offsets).tolist() == [6] * 6
    assert "pooled" in store.messages[0]
