import io
import pickle

import numpy as np
import pytest

from reptile import UserError
from reptile.data.sources.arrays import to_lazy_inputs
from tests.data.sources.helpers import list_source
from tests.support.datasets import make_feature_dataset


@pytest.fixture
def renumbered_npz(tmp_path):
    """An .npz whose train split has the labels 0 to 7, and whose test split has 0 to 3."""
    features, labels = make_feature_dataset(class_count=12)
    is_train = labels < 8
    np.savez(
        tmp_path / "set.npz",
        x_train=features[is_train],
        y_train=labels[is_train],
        x_test=features[~is_train],
        y_test=labels[~is_train] - 8,
    )
    return tmp_path / "set.npz"


def test_build_rejects_splits_that_each_count_from_zero(renumbered_npz, build_store):
    with pytest.raises(UserError, match=r"(?s)8 in train, 4 in test.*--classes separate"):
        build_store(renumbered_npz)


def test_build_keeps_renumbered_classes_distinct_if_separate(renumbered_npz, build_store):
    store = build_store(renumbered_npz, classes="separate")
    assert store.get_class_index("test").sizes.tolist() == [12] * 4


def test_build_merges_renumbered_classes_if_shared(renumbered_npz, build_store):
    assert len(build_store(renumbered_npz, classes="shared").names) == 8


def test_npz_reports_unused_arrays(tmp_path):
    features, labels = make_feature_dataset()
    np.savez(tmp_path / "set.npz", x=features, y=labels, weights=labels)
    assert list_source(tmp_path / "set.npz").messages == ("Skipped arrays: weights.",)


def test_arrays_reject_continuous_labels():
    features, _ = make_feature_dataset()
    scores = np.random.default_rng(0).normal(size=120).repeat(3)
    with pytest.raises(UserError, match="continuous scores"):
        list_source((features, scores))


def test_arrays_accept_few_fractional_labels():
    features, labels = make_feature_dataset()
    assert len({example.label for example in list_source((features, labels / 2)).examples}) == 30


def test_arrays_accept_string_dtype_labels(build_store):
    features, labels = make_feature_dataset(class_count=4)
    store = build_store((features, labels.astype(np.dtypes.StringDType())))
    assert store.names.tolist() == ["0", "1", "2", "3"]


def test_arrays_accept_list_as_pair(build_store):
    assert len(build_store(list(make_feature_dataset())).names) == 30


def test_arrays_reject_list_of_paths():
    with pytest.raises(UserError, match="as a pair"):
        list_source(["a.png", "b.png"])


@pytest.mark.parametrize("example", ["a.png", b"PNG", io.BytesIO(b"PNG"), np.zeros((8, 8, 3))])
def test_to_lazy_inputs_rejects_single_example(example):
    with pytest.raises(UserError, match="even for one"):
        to_lazy_inputs(example)


def test_to_lazy_inputs_makes_open_file_picklable(tmp_path):
    (tmp_path / "a.png").write_bytes(b"PNG")
    with (tmp_path / "a.png").open("rb") as file:
        [lazy_input] = to_lazy_inputs([file])
    assert pickle.loads(pickle.dumps(lazy_input)).content == b"PNG"
