"""Assigning each class to one split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reptile.data.store import SPLITS
from reptile.errors import UserError, format_list
from reptile.system.rng import RandomStream, create_rng

_VALIDATION_FRACTION = 0.16
_TEST_FRACTION = 0.2
_MIN_CLASSES = 2  # for an episode


class SplitAssignment(NamedTuple):
    """The result of `assign_splits`.

    Attributes:
        splits: The split of each class name.
        is_random_split: Whether neither the source nor the user defined the splits.
        messages: The decisions to report.
    """

    splits: dict[str, str]
    is_random_split: bool = False
    messages: tuple[str, ...] = ()


def assign_splits(
    source_splits: set[tuple[str, str]], requested_split: str | None
) -> SplitAssignment:
    """Assign classes to splits: as requested, else as the source does, else at random.

    Args:
        source_splits: Every (class name, split) pair in the source; the split may be "".
        requested_split: "TRAIN/VAL/TEST" as class counts, fractions or percentages.

    Returns:
        The assignment, which depends only on the arguments.

    Raises:
        UserError: If there are fewer than 2 classes, or `requested_split` is invalid.
    """
    names = sorted({name for name, _ in source_splits})
    if len(names) < _MIN_CLASSES:
        raise UserError(f"At least 2 classes are needed; found {format_list(names) or 'none'}.")
    if requested_split:
        return SplitAssignment(_assign_randomly(names, _parse_split(requested_split, len(names))))
    if len(source_splits) > len(names):
        message = "The source's splits share classes, so they were pooled and split by class."
        return _assign_default_fractions(names, (message,))
    split_names = {split for _, split in source_splits}
    if "" in split_names or "train" not in split_names or len(split_names) == 1:
        return _assign_default_fractions(names, ())
    if "validation" in split_names:
        return SplitAssignment(dict(source_splits))
    return _add_validation_split(dict(source_splits))


def _assign_default_fractions(names: list[str], messages: tuple[str, ...]) -> SplitAssignment:
    test_count = _count_held_out(len(names), _TEST_FRACTION, _MIN_CLASSES)
    validation_count = _count_held_out(len(names), _VALIDATION_FRACTION, _MIN_CLASSES + test_count)
    counts = [len(names) - validation_count - test_count, validation_count, test_count]
    return SplitAssignment(_assign_randomly(names, counts), is_random_split=True, messages=messages)


def _add_validation_split(splits: dict[str, str]) -> SplitAssignment:
    train_names = sorted(name for name, split in splits.items() if split == "train")
    validation_count = _count_held_out(len(train_names), _VALIDATION_FRACTION, _MIN_CLASSES)
    if validation_count == 0:
        return SplitAssignment(splits)
    counts = [len(train_names) - validation_count, validation_count, 0]
    message = f"The source has no validation split, so {validation_count} training classes form it."
    return SplitAssignment(splits | _assign_randomly(train_names, counts), messages=(message,))


def _count_held_out(class_count: int, fraction: float, min_remaining: int) -> int:
    """Return `fraction` of the classes but at least an episode's, or 0 if too few would remain."""
    held_out_count = max(_MIN_CLASSES, round(fraction * class_count))
    return held_out_count if class_count - held_out_count >= min_remaining else 0


def _assign_randomly(names: list[str], counts: Sequence[int]) -> dict[str, str]:
    splits = create_rng(0, RandomStream.SPLIT).permutation(np.repeat(SPLITS, counts))
    return dict(zip(names, splits.tolist(), strict=True))


def _parse_split(requested_split: str, class_count: int) -> list[int]:
    """Return the class count of each of `SPLITS`."""
    try:
        sizes = np.array([float(size) for size in requested_split.split("/")])
    except ValueError:
        sizes = np.zeros(0)
    if len(sizes) != len(SPLITS) or not (sizes >= 0).all():
        raise UserError(
            f"Invalid --split {requested_split!r}. "
            "Expected TRAIN/VAL/TEST, such as 1200/0/423 or 0.8/0.1/0.1."
        )
    if not np.isclose(sizes.sum(), [class_count, 1, 100]).any():
        raise UserError(
            f"--split {requested_split} sums to {sizes.sum():g}. "
            f"It must sum to the number of classes ({class_count:,}), to 1 or to 100."
        )
    # Rounding the boundaries, not the sizes, makes the counts sum to `class_count`.
    boundaries = (sizes.cumsum() / sizes.sum() * class_count).round()
    return [int(count) for count in np.diff(boundaries, prepend=0)]
