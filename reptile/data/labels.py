"""Validation of class labels."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

from reptile.errors import UserError, format_list
from reptile.system.arrays import AnyArray

# Up to this many distinct fractional labels may be grades or codes, if they repeat.
_MAX_FRACTIONAL_CLASSES = 50
_MAX_UNREPEATED_FRACTIONAL_CLASSES = 10


def validate_labels(labels: Any, example_count: int) -> AnyArray:
    """Convert labels to a flat array, and check that each example has one.

    Args:
        labels: Strings, numbers or enum members, shape (examples,) or (examples, 1).
        example_count: The expected number of labels.

    Returns:
        The labels, shape (examples,). Text has the dtype kind "U".

    Raises:
        UserError: If the shape is wrong, or labels are missing, of mixed types or continuous.
    """
    # StringDType takes the path of Python strings, which finds its missing values.
    has_fixed_width = isinstance(labels, np.ndarray) and labels.dtype.kind != "T"
    array = np.asarray(labels, dtype=None if has_fixed_width else object)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.shape != (example_count,):
        raise UserError(
            f"There are {example_count:,} examples but the labels have shape {array.shape}. "
            "Pass one label for each example."
        )
    if missing_indices := _find_missing_labels(array):
        raise UserError(f"Labels are missing in rows {format_list(missing_indices)}.")
    if array.dtype == object:
        if len({isinstance(label, str) for label in array}) > 1:
            raise UserError("The labels mix text and numbers. Convert them to one type.")
        array = np.array([label.value if isinstance(label, Enum) else label for label in array])
    if array.dtype.kind == "f":
        reject_continuous_labels(array)
    if array.dtype.kind == "S":
        return np.strings.decode(array, errors="replace")
    return array


def reject_continuous_labels(labels: Sequence[str] | AnyArray) -> None:
    """Reject regression targets, of which each value would become a class.

    Args:
        labels: Numbers or text, shape (examples,).

    Raises:
        UserError: If the labels are numbers with many distinct, fractional values.
    """
    try:
        values = np.array([float(str(label).replace(",", ".")) for label in set(labels)])
    except ValueError:
        return
    has_fractions = (values % 1).any()
    is_rarely_repeated = len(values) > max(_MAX_UNREPEATED_FRACTIONAL_CLASSES, len(labels) / 2)
    if has_fractions and (len(values) > _MAX_FRACTIONAL_CLASSES or is_rarely_repeated):
        raise UserError(
            f"The labels are continuous scores, not classes: they take {len(values):,} values "
            f"from {values.min():g} to {values.max():g}. Bin them into classes, "
            "or for a table, use regression with --task and --target."
        )


def validate_label_types(classes: AnyArray, labels: AnyArray) -> None:
    """Check that new labels are comparable to the existing classes.

    Args:
        classes: The existing class labels, shape (classes,).
        labels: The result of `validate_labels`, shape (examples,).

    Raises:
        UserError: If one array has text and the other numbers.
    """
    if (classes.dtype.kind == "U") != (labels.dtype.kind == "U"):
        raise UserError(
            f"The classes are like {classes.item(0)!r}, but these labels are like "
            f"{labels.item(0)!r}. Pass both as text or both as numbers."
        )


def _find_missing_labels(labels: AnyArray) -> list[int]:
    if labels.dtype != object:
        return np.flatnonzero(labels != labels).tolist()
    # The string "nan" is a valid class name, unlike the number.
    return [
        index
        for index, label in enumerate(labels)
        if not isinstance(label, str) and str(label) in ("None", "nan", "<NA>")
    ]
