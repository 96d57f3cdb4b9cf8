"""Finding blank, conflicting, mislabeled and duplicate examples."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from reptile.inference.cross_validation import OutOfFoldPredictions
from reptile.inference.support_set import SupportSet
from reptile.system.arrays import IndexArray

type IssueReason = Literal["blank", "two labels", "mislabelled", "duplicate", "near-copy"]


@dataclass(frozen=True)
class DataIssue:
    """An example that the user should review.

    Attributes:
        path: The example's path or name.
        label: Its label.
        reason: The type of issue.
        suggestion: For a suspected label error, the predicted label.
        like: For a conflict or a duplicate, the path of the other example.
    """

    path: str
    label: Any
    reason: IssueReason
    suggestion: Any = None
    like: str | None = None

    def __str__(self) -> str:
        descriptions = {
            "blank": "is blank",
            "two labels": f"is identical to {self.like}, which has another label",
            "mislabelled": f"is labeled {self.label} but predicted as {self.suggestion}",
            "duplicate": f"is a duplicate of {self.like}",
            "near-copy": f"is a near-duplicate of {self.like}",
        }
        return descriptions[self.reason]

    def to_dict(self) -> dict[str, Any]:
        """Return the issue for JSON output."""
        return {
            "path": self.path,
            "label": self.label,
            "reason": self.reason,
            "suggestion": self.suggestion,
            "like": self.like,
        }


def find_unusable_examples(support_set: SupportSet) -> list[DataIssue]:
    """Find the examples that cannot be trained on.

    Args:
        support_set: All of the examples.

    Returns:
        The blank examples, then the identical ones with conflicting labels.
    """
    blank_indices = np.flatnonzero(support_set.is_blank).tolist()
    issues = [_create_issue(support_set, index, "blank") for index in blank_indices]
    for first_index, *other_indices in support_set.find_conflicts():
        if support_set.is_blank[first_index]:
            continue
        for index in other_indices:
            issues.append(
                _create_issue(support_set, index, "two labels", duplicate_index=first_index)
            )
        issues.append(
            _create_issue(support_set, first_index, "two labels", duplicate_index=other_indices[0])
        )
    return issues


def find_label_errors(
    support_set: SupportSet, predictions: OutOfFoldPredictions
) -> list[DataIssue]:
    """List the misclassified examples.

    Args:
        support_set: The examples that were cross-validated.
        predictions: Their out-of-fold predictions.

    Returns:
        The most probable label error first.
    """
    # A hard example lies between two classes; a mislabeled one lies well inside the other.
    margins = predictions.true_distances - predictions.predicted_distances
    rows = np.argsort(-margins, stable=True)
    issues = []
    for row in rows[~predictions.is_correct[rows]]:
        suggestion = support_set.classes.item(predictions.predicted_labels[row])
        index = predictions.indices[row]
        issues.append(_create_issue(support_set, index, "mislabelled", suggestion=suggestion))
    return issues


def find_duplicates(support_set: SupportSet, duplicate_group_ids: IndexArray) -> list[DataIssue]:
    """List the examples that repeat an earlier one of their class.

    Args:
        support_set: The examples.
        duplicate_group_ids: Index of each example's first near-duplicate, shape (examples,).

    Returns:
        The exact duplicates and near-duplicates, in example order.
    """
    contents = support_set.serialized_examples
    issues = []
    for index, first_index in enumerate(duplicate_group_ids.tolist()):
        if index != first_index:
            is_exact = contents[index] == contents[first_index]
            reason: IssueReason = "duplicate" if is_exact else "near-copy"
            issues.append(_create_issue(support_set, index, reason, duplicate_index=first_index))
    return issues


def _create_issue(
    support_set: SupportSet,
    index: int,
    reason: IssueReason,
    *,
    suggestion: Any = None,
    duplicate_index: int | None = None,
) -> DataIssue:
    return DataIssue(
        path=str(support_set.names[index]),
        label=support_set.classes.item(support_set.labels[index]),
        reason=reason,
        suggestion=suggestion,
        like=None if duplicate_index is None else str(support_set.names[duplicate_index]),
    )
