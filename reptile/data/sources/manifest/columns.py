"""A parsed manifest, and the identification of its label and split columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from reptile.data.sources.base import parse_split_name
from reptile.data.sources.file_listing import SourceFile
from reptile.data.sources.manifest.formats import Row
from reptile.errors import UserError, format_list

LABEL_COLUMN_NAMES = ("label", "labels", "class", "classname", "category", "target", "classid")
SPLIT_COLUMN_NAMES = ("split", "set", "subset")

_PATH_COLUMN_PATTERN = re.compile(r"(image|img|photo|file|path)(file)?(path|name|id)?s?")
_LABEL_STUDIO_COLUMN_NAMES = (
    "annotationid",
    "annotator",
    "id",
    "createdat",
    "updatedat",
    "leadtime",
)
_MIN_INDICATOR_FRACTION = 0.8  # of the cells of a one-hot column; the others are reported as errors
_MAX_LISTED_COLUMNS = 6


@dataclass(frozen=True)
class Manifest:
    """A table of which one column refers to images.

    Attributes:
        file: The table's file.
        header: The column names as written, or empty if there is no header.
        rows: The rows below the header.
        path_column: The index of the column that refers to the images.
        requested_label_column: The user's choice of label column, or None.
    """

    file: SourceFile
    header: Row
    rows: list[Row]
    path_column: int
    requested_label_column: str | None = None

    @cached_property
    def split_column(self) -> int | None:
        """The index of the column that is named as the split or has only splits, or None."""
        columns = self._find_named_columns(SPLIT_COLUMN_NAMES) or [
            column
            for column in range(len(self.rows[0]))
            if column != self.path_column
            and all(parse_split_name(row[column]) for row in self.rows)
        ]
        return next((column for column in columns if column not in self.named_label_columns), None)

    @cached_property
    def named_label_columns(self) -> list[int]:
        """The indices of the columns that the user or the header names as the label."""
        if self.requested_label_column is not None:
            column_count = len(self.rows[0])
            column = find_requested_column(self.requested_label_column, self.header, column_count)
            return [] if column is None else [column]
        if columns := self._find_named_columns(("label",)):
            return columns
        columns = self._find_named_columns(LABEL_COLUMN_NAMES)
        # A class's name and its number, for example, are the same classes.
        are_equivalent = all(self._are_equivalent(columns[0], column) for column in columns[1:])
        return columns[:1] if are_equivalent else columns

    @cached_property
    def one_hot_columns(self) -> list[int]:
        """The indices of the indicator columns, if there is one for each class; else empty."""
        if not self.header or self.requested_label_column is not None:
            return []
        other_columns = [column for column in self._list_other_columns() if self.header[column]]
        columns = list(filter(self._is_indicator_column, other_columns))
        has_label_alternative = any(
            self._has_repeated_values(column) for column in other_columns if column not in columns
        )
        # Roboflow writes this file for each split, and a small split may have only one class.
        min_column_count = 1 if self.file.name == "_classes.csv" else 2
        if len(columns) < min_column_count or has_label_alternative:
            return []
        # A class may be named "target", but so may a binary label that is beside a binary feature.
        has_one_class_each = all(len(self._get_set_names(row, columns)) == 1 for row in self.rows)
        return columns if has_one_class_each or not self.named_label_columns else []

    def get_row_split(self, row: Row) -> str:
        """Return the split that the split column assigns to a row, or ""."""
        return "" if self.split_column is None else parse_split_name(row[self.split_column])

    def read_labels(self) -> tuple[str, list[str]]:
        """Return a description of the label columns, and the label of each row or "".

        Raises:
            UserError: If the label column is ambiguous, or a row has several labels.
        """
        if self.one_hot_columns:
            return "one-hot label columns", [self._decode_one_hot(row) for row in self.rows]
        column = self.select_label_column()
        for row in self.rows:
            if _is_json_collection(row[column]):
                raise self._create_multi_label_error(row, row[column])
        return f"label column {self.get_column_name(column)}", [row[column] for row in self.rows]

    def list_possible_labelings(self) -> list[list[str]]:
        """Return the label of each row under each possible choice of label columns."""
        if columns := self.one_hot_columns:
            return [[",".join(self._get_set_names(row, columns)) for row in self.rows]]
        return [[row[column] for row in self.rows] for column in self.find_label_candidates()]

    def get_column_name(self, column: int) -> str:
        """Return a column's name, or its 1-based number if there is no header."""
        return self.header[column] if self.header else str(column + 1)

    def find_label_candidates(self) -> list[int]:
        """Return the indices of the columns that may have the labels."""
        if self.named_label_columns or self.requested_label_column is not None:
            return self.named_label_columns
        other_columns = self._list_other_columns()
        columns = list(filter(self._has_repeated_values, other_columns))
        # Unique integers are row numbers, but unique words may be classes of one example each.
        columns = columns or list(filter(self._has_distinct_words, other_columns))
        # Without a header, the second of two columns is conventionally a coarser label.
        return columns if self.header or len(columns) > 2 else columns[:1]

    def select_label_column(self) -> int:
        """Return the index of the label column.

        Raises:
            UserError: If there is not exactly one candidate.
        """
        columns = self.find_label_candidates()
        if columns == [self.path_column]:
            raise UserError(
                f"--label-column {self.requested_label_column!r} is the path column of "
                f"{self.file.input.name}. Select another column, or set --path-column."
            )
        if len(columns) == 1:
            return columns[0]
        if self.requested_label_column is not None:
            raise create_unknown_column_error(
                "--label-column", self.requested_label_column, self.file.input.name, self.header
            )
        names = format_list(list(map(self.get_column_name, columns)), _MAX_LISTED_COLUMNS)
        raise UserError(
            f"Cannot infer which column of {self.file.input.name} has the labels "
            f"({names or 'none has repeated values'}). Select one with --label-column."
        )

    def _find_named_columns(self, names: Sequence[str]) -> list[int]:
        return [
            column
            for name in names
            for column, header_name in enumerate(self.header)
            if normalize_name(header_name) == name and column != self.path_column
        ]

    def _list_other_columns(self) -> list[int]:
        """Return the columns other than the path, the split and an annotation tool's metadata."""
        excluded = {self.path_column, self.split_column}
        if self._find_named_columns(("annotationid",)):
            excluded.update(self._find_named_columns(_LABEL_STUDIO_COLUMN_NAMES))
        return [column for column in range(len(self.rows[0])) if column not in excluded]

    def _get_distinct_values(self, column: int) -> set[str]:
        return {row[column] for row in self.rows} - {""}

    def _has_repeated_values(self, column: int) -> bool:
        return 1 < len(self._get_distinct_values(column)) < len(self.rows)

    def _has_distinct_words(self, column: int) -> bool:
        values = self._get_distinct_values(column)
        return len(values) > 1 and not all(map(str.isdigit, values))

    def _is_indicator_column(self, column: int) -> bool:
        indicators = [_parse_indicator(row[column]) for row in self.rows]
        valid_count = len(indicators) - indicators.count(None)
        return any(indicators) and valid_count >= _MIN_INDICATOR_FRACTION * len(indicators)

    def _are_equivalent(self, column: int, other_column: int) -> bool:
        pairs = {(row[column], row[other_column]) for row in self.rows}
        return all(len(set(values)) == len(pairs) for values in zip(*pairs, strict=True))

    def _get_set_names(self, row: Row, columns: list[int]) -> list[str]:
        return [self.header[column] for column in columns if _parse_indicator(row[column])]

    def _decode_one_hot(self, row: Row) -> str:
        for column in self.one_hot_columns:
            if _parse_indicator(row[column]) is None:
                raise UserError(
                    f"{self.file.input.name} has {row[column]!r} in the one-hot column "
                    f"{self.header[column]} of {row[self.path_column]}; expected 0 or 1. "
                    "Fix that row, or select a column of labels with --label-column."
                )
        names = self._get_set_names(row, self.one_hot_columns)
        if len(names) > 1:
            raise self._create_multi_label_error(row, format_list(names))
        return names[0] if names else ""

    def _create_multi_label_error(self, row: Row, labels: str) -> UserError:
        return UserError(
            f"{self.file.input.name} gives {row[self.path_column]} several labels "
            f"({labels:.80}). Keep one for each image, or select a column with --label-column."
        )


def normalize_name(name: str) -> str:
    """Return a column name in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name).lower()


def is_path_column_name(name: str) -> bool:
    """Return whether a column name, such as file_name or image_id, clearly denotes the image."""
    return bool(_PATH_COLUMN_PATTERN.fullmatch(normalize_name(name)))


def find_requested_column(request: str, header: Row, column_count: int) -> int | None:
    """Find the column that the user selected.

    Args:
        request: A column's name, in any case, or else its 1-based number.
        header: The column names, or empty.
        column_count: The number of columns.

    Returns:
        The column's index, or None if it does not exist.
    """
    if request in header:
        return header.index(request)
    names = list(map(normalize_name, header))
    if normalize_name(request) and normalize_name(request) in names:
        return names.index(normalize_name(request))
    if request.isdecimal() and 1 <= int(request) <= column_count:
        return int(request) - 1
    return None


def create_unknown_column_error(
    option: str, request: str, file_name: str, header: Row
) -> UserError:
    """Return the error for an `option` whose value `request` is not in a file's `header`."""
    names = format_list(header, 2 * _MAX_LISTED_COLUMNS) or "it has no header"
    return UserError(
        f"{option} {request!r} is not a column of {file_name} ({names}). "
        "Pass a column's name, or its number from 1."
    )


def _parse_indicator(cell: str) -> bool | None:
    """Return whether a cell is 1 rather than 0 or empty, or None if it is anything else."""
    try:
        value = float(cell or 0)
    except ValueError:
        return None
    return value == 1 if value in (0, 1) else None


def _is_json_collection(cell: str) -> bool:
    """Return whether a cell is a list of labels or regions, as annotation tools export them."""
    return bool(re.fullmatch(r'\{".*\}|\[\{".*\]|\[("[^"]*"|\d+)(, ?("[^"]*"|\d+))+\]', cell))
