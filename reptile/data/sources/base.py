"""The types that all sources share, and the recognition of split names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from reptile.data.parallel_reader import LazyInput
from reptile.errors import UserError

type DataSource = str | Path | tuple[Any, Any] | list[Any] | Mapping[str, Any]
"""A path, a dataset name, a pair (inputs, labels), or a table's columns such as a data frame."""

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainset", "images_background"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("eval", "evaluation", "images_evaluation"), "test"),
}


class NoManifestError(UserError):
    """A manifest's columns were named for a source that has no manifest."""


class Example(NamedTuple):
    """A labeled example.

    Attributes:
        input: The image or feature vector. Its name is the example's path in the source.
        label: The class name.
        group: The group of related classes, such as an alphabet, or "".
        split: The split that the source assigns, or "".
    """

    input: LazyInput
    label: str
    group: str = ""
    split: str = ""


@dataclass(frozen=True)
class Source:
    """The listing of a dataset.

    Attributes:
        name: The name that its store records.
        examples: The examples, in a deterministic order.
        root: The prefix of the examples' paths that depends on the source's location.
        feature_count: The length of a feature vector, or None for images.
        is_synthetic: Whether the examples are generated.
        messages: For the user: what was skipped, and how the source was interpreted.
        common_prefix: The directories that contain every class and were removed from the labels.
            None if the labels are not paths.
    """

    name: str
    examples: list[Example]
    root: str = ""
    feature_count: int | None = None
    is_synthetic: bool = False
    messages: tuple[str, ...] = ()
    common_prefix: tuple[str, ...] | None = None


class ManifestColumns(NamedTuple):
    """The user's choice of columns in a label manifest. None means inferred.

    Attributes:
        path_column: The name or 1-based number of the column that identifies the images.
        label_column: The name or 1-based number of the column that has the labels.
    """

    path_column: str | None = None
    label_column: str | None = None


INFERRED_COLUMNS = ManifestColumns()


def parse_split_name(name: str) -> str:
    """Return the split that a whole name denotes, such as "validation" for "Val", or ""."""
    return _SPLIT_ALIASES.get(name.lower(), "")


def find_split_in_name(name: str) -> str:
    """Return the split that a word of a name denotes, as in trainLabels.csv or val2017, or ""."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    splits = map(parse_split_name, (name, *words))
    return next(filter(None, splits), "")
