"""A table of named columns, from a file or from memory."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from reptile.data.input_spec import ColumnKind
from reptile.data.tabular.parsing import (
    find_decimal_separators,
    find_missing_cells,
    get_missing_id_markers,
    normalize_integer_spellings,
    parse_dates,
    parse_numbers,
)
from reptile.data.tabular.reader import TABLE_SUFFIXES, TEXT_DTYPE, convert_cells, read_raw_table
from reptile.errors import UserError, format_list
from reptile.system.arrays import AnyArray, BoolArray, Float64Array, IndexArray, StringArray

logger = logging.getLogger(__name__)

MAX_LISTED_COLUMNS = 30  # in a message
_SAMPLE_SIZE = 300  # cells from which a column's type is inferred
_HEADER_SEARCH_ROWS = 20
_MAX_DAY_MONTH_SWAP_DAYS = 366


@dataclass(frozen=True)
class ColumnTable:
    """A table whose cells are parsed on request. Column names match in any case and spacing.

    Attributes:
        name: What messages call the table.
        columns: Arrays of `TEXT_DTYPE`, or of numbers if given as such, each shape (rows,).
        row_numbers: Each row's number below the header, from 1, shape (rows,).
        delimiter: The delimiter of its text file, or "".
        float_columns: Text columns that the file stored as numbers, so "." separates decimals.
    """

    name: str
    columns: dict[str, AnyArray]
    row_numbers: IndexArray
    delimiter: str = ""
    float_columns: frozenset[str] = frozenset()

    @classmethod
    def from_source(cls, table: Any, column_names: Sequence[str] = ()) -> Self:
        """Read a table from a file or from memory.

        Args:
            table: A path, a data frame, a mapping of columns, or rows of shape (rows, columns).
            column_names: The names of the columns, if `table` is rows.

        Returns:
            The table.

        Raises:
            UserError: If `table` is unreadable, or its columns have the wrong shapes.
        """
        if isinstance(table, str | Path):
            return cls.from_file(Path(table).expanduser())
        source_columns = _get_columns(table, column_names)
        columns = {str(name): _convert_column(column) for name, column in source_columns.items()}
        lengths = sorted({len(column) for column in columns.values()})
        if len(lengths) != 1:
            raise UserError(f"A table needs columns of one length; got lengths {lengths}.")
        return cls("the table", columns, np.arange(lengths[0]) + 1)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the table at `path`, without title rows, empty rows and unnamed columns.

        Raises:
            UserError: If the file is missing or unreadable, or has no valid header or no rows.
        """
        if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
            raise UserError(
                f"There is no table at {path}. Pass a .csv, .tsv, .xlsx or .parquet file."
            )
        raw_columns, delimiter, float_column_indices = read_raw_table(path.name, path.read_bytes())
        cell_counts = sum((column != "" for column in raw_columns), np.zeros(1, int))  # by row
        # Title rows fill fewer cells than the header does.
        max_cell_count = np.max(cell_counts[:_HEADER_SEARCH_ROWS], initial=0)
        header_index = int(np.argmax(cell_counts > max_cell_count / 2))
        names = _read_header(path.name, [column[header_index:] for column in raw_columns])
        # An unnamed column is a row index that the writing program added.
        columns = {
            name: column[header_index + 1 :]
            for name, column in zip(names, raw_columns, strict=True)
            if name
        }
        has_cells = cell_counts[header_index + 1 :] > 0
        if not columns or not has_cells.any():
            raise UserError(f"{path.name} has no rows below its header.")
        float_columns = frozenset(names[index] for index in float_column_indices)
        table = cls(path.name, columns, np.arange(len(has_cells)) + 1, delimiter, float_columns)
        return table.select_rows(has_cells)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in self._names_by_normalized_name

    def select_rows(self, mask: BoolArray) -> Self:
        """Return the table of the rows for which `mask`, shape (rows,), is true."""
        if mask.all():
            return self
        columns = {name: column[mask] for name, column in self.columns.items()}
        return replace(self, columns=columns, row_numbers=self.row_numbers[mask])

    def find_complete_rows(
        self, missing_masks: Mapping[str, BoolArray], log: Callable[[str], None] = logger.warning
    ) -> BoolArray:
        """Find the rows that lack no required value, and report the others.

        Args:
            missing_masks: For each required column, which cells are missing, shape (rows,).
            log: Receives one message for each column with missing cells.

        Returns:
            Whether each row is complete, shape (rows,).
        """
        for name, is_missing in missing_masks.items():
            if is_missing.any():
                row_numbers = format_list(self.row_numbers[is_missing].tolist())
                log(f"Skipped rows of {self.name} with no {name}: {row_numbers}.")
        return np.asarray(~np.logical_or.reduce(list(missing_masks.values())))

    def resolve_column_name(self, name: str) -> str:
        """Return the table's own spelling of the column `name`.

        Raises:
            UserError: If no column matches, or several match and none exactly.
        """
        if name in self.columns:
            return name
        matches = self._names_by_normalized_name.get(normalize_column_name(name), [])
        if len(matches) == 1:
            return matches[0]
        close_matches = get_close_matches(name, self.columns, 1)
        if close_matches:
            hint = f"Did you mean {close_matches[0]}?"
        else:
            hint = f"It has {format_list(list(self.columns), MAX_LISTED_COLUMNS)}."
        if self.name.lower().endswith(".xlsx"):
            hint += " Only the first sheet is read."
        raise UserError(f"There is no column {name!r} in {self.name}. {hint}")

    def infer_column_kind(self, name: str) -> ColumnKind:
        """Return the type of the majority of the cells in the column `name`."""
        column = self._get_column(name)
        if column.dtype != TEXT_DTYPE:
            return "number"
        sample = _sample_cells(column[~find_missing_cells(column)])
        if any(_is_mostly_finite(parse_numbers(sample, separator)) for separator in ".,"):
            return "number"
        return "date" if any(map(_is_mostly_finite, parse_dates(sample))) else "text"

    def get_text(self, name: str, known_values: Collection[str] = ()) -> StringArray:
        """Return a column as text, with whitespace normalized and 3.0 spelled 3.

        Codes such as 1 and 1.0 beside 1.10 stay distinct.

        Args:
            name: The column.
            known_values: Results for another table, such as the training categories. A cell
                that equals one keeps its spelling.

        Returns:
            Shape (rows,).
        """
        texts, indices = np.unique(self.get_literal_text(name), return_inverse=True)
        spellings = normalize_integer_spellings(texts.tolist(), known_values)
        return np.array(spellings, TEXT_DTYPE)[indices]

    def get_literal_text(self, name: str) -> StringArray:
        """Return the column `name` as text, with only whitespace and Unicode normalized."""
        column = self._get_column(name).astype(TEXT_DTYPE)
        distinct_cells, indices = np.unique(column, return_inverse=True)
        texts = [" ".join(normalize("NFC", cell).split()) for cell in distinct_cells.tolist()]
        return np.array(texts, TEXT_DTYPE)[indices]

    def get_task_ids(self, name: str) -> StringArray:
        """Return `get_text(name)`, with "" for each missing ID."""
        ids = self.get_text(name)
        markers = get_missing_id_markers(np.unique(ids).tolist())
        return np.where(np.logical_or.reduce([ids == marker for marker in markers]), "", ids)

    def get_numbers(self, name: str, kind: ColumnKind = "number") -> Float64Array:
        """Parse a column of numbers or dates.

        Args:
            name: The column.
            kind: "number", or "date" for days since 1970.

        Returns:
            The values, with NaN for missing cells, shape (rows,).

        Raises:
            UserError: If a cell is of another type, or its value is ambiguous.
        """
        column = self._get_column(name)
        if column.dtype != TEXT_DTYPE:
            return np.where(np.isfinite(column), column, np.nan).astype(float)
        if kind == "date":
            numbers = self._parse_unambiguous_dates(name)
        else:
            numbers = parse_numbers(column, self._detect_decimal_separator(name))
        unparsed_indices = np.flatnonzero(np.isnan(numbers))
        invalid_indices = unparsed_indices[~find_missing_cells(column[unparsed_indices])]
        if len(invalid_indices):
            cell = self._describe_cell(name, invalid_indices[0])
            raise UserError(f"{cell}, which is not a {kind}. Fix or empty that cell.")
        return numbers

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(normalize_column_name(name), []).append(name)
        return names

    def _get_column(self, name: str) -> AnyArray:
        return self.columns[self.resolve_column_name(name)]

    def _parse_unambiguous_dates(self, name: str) -> Float64Array:
        candidates = parse_dates(self._get_column(name))
        if len(candidates) < 2:
            return candidates[0] if candidates else np.full(len(self), np.nan)
        differences = abs(candidates[0] - candidates[1])
        index = int(np.argmax(differences > 0))
        if differences[index] > _MAX_DAY_MONTH_SWAP_DAYS:
            reason = "its century is ambiguous"
        else:
            reason = "the day or the month may come first"
        raise UserError(
            f"{self._describe_cell(name, index)}: {reason}. Write the dates as 2024-01-31."
        )

    def _detect_decimal_separator(self, name: str) -> str:
        """Decide from the column, else from the table, else from the cells with a separator."""
        if self.resolve_column_name(name) in self.float_columns:
            return "."
        column = self._get_column(name)
        separators = find_decimal_separators(_sample_cells(column).tolist())
        separators = separators or self._table_decimal_separators
        ambiguous_characters = ",." if self._may_use_thousands_dots(column) else ","
        for character in ambiguous_characters:
            if len(separators) == 1:
                break
            indices = np.flatnonzero(np.strings.find(column, character) >= 0)
            separators = find_decimal_separators(_sample_cells(column[indices]).tolist())
            if len(separators) != 1 and len(indices):
                raise UserError(
                    f"{self._describe_cell(name, indices[0])}: its {character!r} may separate "
                    "decimals or thousands. Write the numbers as 1234.0."
                )
        return "," if separators == {","} else "."

    def _may_use_thousands_dots(self, column: StringArray) -> bool:
        """Locales with decimal commas delimit by ";". With tabs, 850 beside 1.234 suggests one."""
        sample = _sample_cells(column)
        has_integers = bool(np.strings.isdigit(sample[sample != "0"]).any())
        return self.delimiter == ";" or (self.delimiter == "\t" and has_integers)

    @cached_property
    def _table_decimal_separators(self) -> set[str]:
        text_columns = (column for column in self.columns.values() if column.dtype == TEXT_DTYPE)
        return find_decimal_separators(
            cell for column in text_columns for cell in _sample_cells(column).tolist()
        )

    def _describe_cell(self, name: str, index: int | np.integer) -> str:
        cell = str(self._get_column(name)[index])
        return f"In row {self.row_numbers[index]:,} of {self.name}, {name} is {cell!r:.40}"


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with each run of whitespace and underscores as one space."""
    return re.sub(r"[\s_]+", " ", normalize("NFC", name)).strip().casefold()


def _read_header(table_name: str, columns: Sequence[StringArray]) -> list[str]:
    """Return the validated first cells of `columns`."""
    names = [str(column[0]) for column in columns]
    duplicate_names = sorted(name for name, count in Counter(names).items() if name and count > 1)
    if duplicate_names:
        raise UserError(
            f"{table_name} has two columns named {format_list(duplicate_names)}. Rename one."
        )
    if names and not names[-1]:
        overlong_rows = np.flatnonzero(columns[-1] != "")
        if len(overlong_rows):
            raise UserError(
                f"Row {overlong_rows[0]:,} of {table_name} has more cells than the header has "
                "names. Name the last column, or quote any cell that contains the delimiter."
            )
    return names


def _get_columns(table: Any, column_names: Sequence[str]) -> Mapping[Any, Any]:
    if isinstance(table, Mapping):
        return table
    if hasattr(table, "columns"):
        return {name: table[name] for name in table.columns}
    rows = np.asarray(table, None if isinstance(table, np.ndarray) else object)
    if rows.ndim != 2 or rows.shape[1] != len(column_names):
        raise UserError(
            f"Pass a data frame, or rows of these {len(column_names)} columns: "
            f"{format_list(column_names, MAX_LISTED_COLUMNS)}. Got shape {rows.shape}."
        )
    return dict(zip(column_names, rows.T, strict=True))


def _convert_column(column: Any) -> AnyArray:
    array = np.asarray(column)
    if array.ndim != 1:
        raise UserError(f"A column must be one-dimensional; got shape {array.shape}.")
    return convert_cells(array)


def _sample_cells(column: StringArray) -> StringArray:
    return column[:: 1 + len(column) // _SAMPLE_SIZE]


def _is_mostly_finite(values: Float64Array) -> bool:
    return bool(2 * np.isfinite(values).sum() > len(values))
