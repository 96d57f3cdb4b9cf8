import numpy as np

from reptile.data.class_index import ClassIndex

LABELS = np.array(["b", "a", "b", "c", "a", "b"])


def test_from_labels_sorts_rows_of_class_by_order():
    index = ClassIndex.from_labels(LABELS, order=np.array([3, 0, 1, 0, 0, 2]))
    assert index.get_class_rows(1).tolist() == [2, 5, 0]


def test_select_classes_excludes_rows_of_other_classes():
    index = ClassIndex.from_labels(LABELS).select_classes(np.array([True, False, True]))
    assert index.all_rows.tolist() == [1, 4, 3]


def test_sample_rows_samples_each_class_without_replacement():
    index = ClassIndex.from_labels(LABELS)
    rows = index.sample_rows(np.random.default_rng(0), np.array([1, 0]), np.array([3, 2]))
    assert LABELS[rows].tolist() == ["b", "b", "b", "a", "a"]
    assert len(set(rows)) == 5
