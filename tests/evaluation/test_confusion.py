import numpy as np

from reptile.evaluation.confusion import find_confused_pairs


def test_find_confused_pairs_sums_both_directions_and_sorts_by_rate():
    true_labels = np.array([0, 0, 0, 0, 1, 1, 1, 1, 2, 3])
    predicted_labels = np.array([1, 0, 0, 0, 0, 1, 1, 1, 3, 3])
    pairs = find_confused_pairs(np.array(list("abcd")), true_labels, predicted_labels)
    assert [pair.to_dict() for pair in pairs] == [
        {"labels": ("c", "d"), "mistakes": 1, "out_of": 2},
        {"labels": ("a", "b"), "mistakes": 2, "out_of": 8},
    ]


def test_find_confused_pairs_is_empty_without_errors():
    assert find_confused_pairs(np.array(["a", "b"]), np.arange(2), np.arange(2)) == []
