import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.data.fingerprints import find_known_classes, select_class_fingerprints

CLASS_INDEX = ClassIndex.from_labels(np.array([0, 0, 0, 0, 1, 2, 2]))
FINGERPRINTS = np.arange(10, 17, dtype=np.uint64)


def test_select_class_fingerprints_keeps_at_most_three_per_class():
    assert select_class_fingerprints(FINGERPRINTS, CLASS_INDEX).tolist() == [10, 11, 12, 14, 15, 16]


def test_find_known_classes_matches_any_row_of_class():
    is_known = find_known_classes(FINGERPRINTS, CLASS_INDEX, np.array([13, 16, 99], np.uint64))
    assert is_known.tolist() == [True, False, True]
