"""Finding identical examples, which would leak between splits or from support set to query."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reptile.data.sources.base import Example
from reptile.data.store import SPLITS
from reptile.errors import UserError, format_list


class DeduplicationResult(NamedTuple):
    """The examples that a store keeps.

    Attributes:
        retained_indices: In store order: by class, then duplicates last, then by content.
        duplicate_indices: Retained examples that are identical to another of their class.
        messages: What was skipped or marked as a duplicate.
    """

    retained_indices: list[int]
    duplicate_indices: set[int]
    messages: list[str]


def find_label_conflicts(labels: Sequence[object], digests: Sequence[bytes]) -> list[list[int]]:
    """Find identical examples with different labels.

    Args:
        labels: The label of each example.
        digests: The content hash of each example.

    Returns:
        The indices of each set of identical examples that has more than one label.
    """
    indices_by_digest = defaultdict(list)
    for index, digest in enumerate(digests):
        indices_by_digest[digest].append(index)
    return [
        indices
        for indices in indices_by_digest.values()
        if len({labels[index] for index in indices}) > 1
    ]


def deduplicate_examples(
    examples: Sequence[Example], digests: Sequence[bytes], splits: Mapping[str, str]
) -> DeduplicationResult:
    """Drop copies in other splits and under other labels, and mark copies within a class.

    Args:
        examples: The source's examples.
        digests: The content hash of each.
        splits: The split of each class name.

    Returns:
        The examples to store, in an order that does not depend on their file names.

    Raises:
        UserError: If fewer than 2 classes remain.
    """
    labels = [example.label for example in examples]
    names = [example.input.name for example in examples]
    indices, leaks = _drop_cross_split_copies([splits[label] for label in labels], digests)
    conflicts = [
        [indices[position] for position in positions]
        for positions in find_label_conflicts(
            [labels[index] for index in indices], [digests[index] for index in indices]
        )
    ]
    indices = sorted(set(indices).difference(*conflicts))
    if len({labels[index] for index in indices}) < 2:
        raise UserError("Fewer than 2 classes have an example that is in no other class.")

    # Copies with several labels are gone, so equal digests imply the same class.
    first_indices: dict[bytes, int] = {}
    duplicate_indices = {
        index for index in indices if first_indices.setdefault(digests[index], index) != index
    }
    indices.sort(key=lambda index: (labels[index], index in duplicate_indices, digests[index]))

    descriptions_by_issue = {
        "Skipped identical examples with conflicting labels": [
            " = ".join(names[index] for index in conflict[:3]) for conflict in conflicts
        ],
        "Skipped duplicates of an example in another split": [
            f"{names[copy]} (same as {names[original]})" for copy, original in leaks
        ],
        "Duplicates within a class, excluded from sampling": [
            names[index] for index in sorted(duplicate_indices)
        ],
    }
    messages = [
        f"{issue}: {format_list(descriptions, 2)}."
        for issue, descriptions in descriptions_by_issue.items()
        if descriptions
    ]
    return DeduplicationResult(indices, duplicate_indices, messages)


def _drop_cross_split_copies(
    example_splits: Sequence[str], digests: Sequence[bytes]
) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the retained indices, and a (copy, original) pair for each dropped example."""
    # Held-out splits come first, so that they keep all of their examples.
    order = sorted(range(len(digests)), key=lambda index: -SPLITS.index(example_splits[index]))
    original_indices: dict[bytes, int] = {}
    retained_indices = []
    leaks = []
    for index in order:
        original_index = original_indices.setdefault(digests[index], index)
        if example_splits[original_index] == example_splits[index]:
            retained_indices.append(index)
        else:
            leaks.append((index, original_index))
    return retained_indices, leaks
