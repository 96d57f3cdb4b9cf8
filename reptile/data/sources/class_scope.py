"""Whether a label denotes the same class in all of a source's own splits."""

import re
from collections import defaultdict
from collections.abc import Sequence

from reptile.data.sources.base import Example
from reptile.errors import UserError, format_list


def resolve_class_scope(examples: list[Example], classes: str | None) -> list[Example]:
    """Make equal labels denote one class, since each of a source's splits may count from zero.

    Args:
        examples: The source's examples.
        classes: "shared" or "separate": whether a label is the same class in every split.
            None means shared, unless the labels suggest otherwise.

    Returns:
        The examples, with labels prefixed by their split if `classes` is "separate".

    Raises:
        UserError: If `classes` is None and the splits appear to be numbered independently.
    """
    if classes == "separate":
        return [
            example._replace(label=f"{example.split}/{example.label}") if example.split else example
            for example in examples
        ]
    labels_by_split = defaultdict(set)
    for example in examples:
        labels_by_split[example.split].add(example.label)
    if classes is None and _are_numbered_independently(list(labels_by_split.values())):
        counts = [f"{len(labels):,} in {split}" for split, labels in labels_by_split.items()]
        raise UserError(
            f"Each split numbers its classes from the start ({format_list(counts)}), so one number "
            "may be two classes.\nIf so, build or train with --classes separate, otherwise with "
            "--classes shared. For other commands, pass one split, or name the classes."
        )
    return examples


def _are_numbered_independently(label_sets: Sequence[set[str]]) -> bool:
    class_counts = [len(labels) for labels in label_sets]
    has_overlap = sum(class_counts) > len(set[str]().union(*label_sets))
    return has_overlap and len(set(class_counts)) > 1 and all(map(_is_consecutive, label_sets))


def _is_consecutive(labels: set[str]) -> bool:
    """Return whether `labels` count up from 0 or 1, after any non-numeric prefix."""
    matches = [re.fullmatch(r"\D*(\d{1,9})", label) for label in labels]
    numbers = sorted(int(match[1]) for match in matches if match)
    return numbers in (list(range(len(labels))), list(range(1, len(labels) + 1)))
