"""The pairs of classes that a classifier confuses most often."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from reptile.system.arrays import AnyArray, IndexArray

_MAX_PAIRS = 10


@dataclass(frozen=True)
class ConfusedPair:
    """Two classes, and how often an example of one was predicted as the other.

    Attributes:
        labels: The names of the two classes.
        mistakes: Number of misclassifications between them, in either direction.
        out_of: Number of scored examples of the two classes.
    """

    labels: tuple[Any, Any]
    mistakes: int
    out_of: int

    @property
    def error_rate(self) -> float:
        """The fraction of the two classes' examples that were predicted as the other class."""
        return self.mistakes / self.out_of

    def to_dict(self) -> dict[str, Any]:
        """Return the pair's JSON representation."""
        return {"labels": self.labels, "mistakes": self.mistakes, "out_of": self.out_of}


def find_confused_pairs(
    classes: AnyArray, true_labels: IndexArray, predicted_labels: IndexArray
) -> list[ConfusedPair]:
    """Find the most frequently confused pairs of classes.

    Args:
        classes: Class names, shape (classes,).
        true_labels: Indices into `classes`, shape (examples,).
        predicted_labels: Indices into `classes`, shape (examples,).

    Returns:
        At most 10 pairs, in descending order of error rate.
    """
    names = classes.tolist()
    example_counts = np.bincount(true_labels, minlength=len(classes)).tolist()
    label_pairs = np.column_stack([true_labels, predicted_labels])
    unordered_errors = np.sort(label_pairs[true_labels != predicted_labels])  # shape (errors, 2)
    error_counts = Counter(map(tuple, unordered_errors.tolist()))
    pairs = [
        ConfusedPair(
            labels=(names[first], names[second]),
            mistakes=error_count,
            out_of=example_counts[first] + example_counts[second],
        )
        for (first, second), error_count in error_counts.items()
    ]
    return sorted(pairs, key=lambda pair: pair.error_rate, reverse=True)[:_MAX_PAIRS]
