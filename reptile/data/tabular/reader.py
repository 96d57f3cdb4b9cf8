"""Reading the cells of a CSV, Parquet or Excel file as text, so that 007 is not 7."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import batched, zip_longest
from typing import Any, NamedTuple

import numpy as np

from reptile.errors import UserError
from reptile.system.arrays import AnyArray, StringArray

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx")
TEXT_DTYPE = np.dtypes.StringDType()

_DELIMITERS = "\t;|,"  # the comma loses ties, because it may also be a decimal separator
_TITLE_LINES = re.compile(r"(?:[^,;\t|\n]*\n){0,19}(?=[^\n]*[,;\t|])")  # lines with no delimiter
_DELIMITER_SAMPLE_LINES = 200
_ROWS_PER_BATCH = 20_000
_NULL_TEXTS = ("None", "nan", "<NA>", "NaT")  # `str` of the nulls of Python, NumPy and pandas

type _RowIterator = Iterator[Sequence[str]]


class RawTable(NamedTuple):
    """The stripped cells of a file, including its header and empty rows.

    Attributes:
        columns: Arrays of `TEXT_DTYPE`, all of one length.
        delimiter: The delimiter of a text file; "" for other formats.
        float_column_indices: The columns in which the file stores fractions as numbers, so that
            their decimal separator is known to be ".".
    """

    columns: list[StringArray]
    delimiter: str = ""
    float_column_indices: tuple[int, ...] = ()


def read_raw_table(name: str, content: bytes) -> RawTable:
    """Read a table by columns, which takes a quarter of the memory of lists of rows.

    Args:
        name: The file's name. Its suffix selects the format; any other suffix means CSV.
        content: The file's bytes. Of an Excel workbook, the first sheet is read.

    Returns:
        The table's cells.

    Raises:
        UserError: If `content` is not valid in that format.
    """
    if name.lower().endswith(".parquet"):
        return _read_parquet(name, content)
    if name.lower().endswith(".xlsx"):
        return _read_excel(name, content)
    rows, delimiter = _read_text_rows(name, content)
    return RawTable(_transpose_rows(rows), delimiter)


def read_table_rows(name: str, content: bytes) -> list[list[str]]:
    """Return the non-empty rows of `read_raw_table(name, content)`, including the header."""
    columns = [column.tolist() for column in read_raw_table(name, content).columns]
    return [list(row) for row in zip(*columns, strict=True) if any(row)]


def convert_cells(cells: AnyArray) -> AnyArray:
    """Return `cells` as numbers if they are numbers or durations (in seconds), else as text."""
    if cells.dtype.kind == "m":
        return np.asarray(cells / np.timedelta64(1, "s"))
    if cells.dtype.kind in "iuf":
        return cells
    return np.strings.strip(np.array([_format_cell(cell) for cell in cells], TEXT_DTYPE))


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    text = str(cell.total_seconds() if isinstance(cell, timedelta) else cell)
    if text in _NULL_TEXTS:
        return ""
    # Excel stores integers, such as labels and file numbers, as floats.
    return text.removesuffix(".0") if isinstance(cell, float) else text


def _transpose_rows(rows: _RowIterator) -> list[StringArray]:
    """Convert rows to columns, padding short rows with empty cells."""
    batches = []
    for row_batch in batched(rows, _ROWS_PER_BATCH, strict=False):
        cells_by_column = zip_longest(*row_batch, fillvalue="")
        columns = [np.strings.strip(np.array(cells, TEXT_DTYPE)) for cells in cells_by_column]
        batches.append((columns, len(row_batch)))
    column_count = max((len(columns) for columns, _ in batches), default=0)
    for columns, row_count in batches:
        columns += [np.zeros(row_count, TEXT_DTYPE)] * (column_count - len(columns))
    return [
        np.concatenate([columns[index] for columns, _ in batches]) for index in range(column_count)
    ]


def _read_text_rows(name: str, content: bytes) -> tuple[_RowIterator, str]:
    """Return the rows and their delimiter. The text is freed once the rows are consumed."""
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    titles = _TITLE_LINES.match(text)
    table_start = titles.end() if titles else 0
    lines = text[table_start:].removesuffix("\n").split("\n")
    delimiter = _detect_delimiter(lines[:_DELIMITER_SAMPLE_LINES])
    return _parse_csv_lines(name, lines, delimiter), delimiter


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most lines into an equal number of cells."""
    unquoted_lines = re.sub(r'"[^"]*"', "", "\n".join(lines)).split("\n")

    def count_regular_lines(delimiter: str) -> int:
        widths = Counter(line.count(delimiter) for line in unquoted_lines if delimiter in line)
        return max(widths.values(), default=0)

    return max(_DELIMITERS, key=count_regular_lines)


def _parse_csv_lines(name: str, lines: list[str], delimiter: str) -> _RowIterator:
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        raise UserError(
            f"Cannot read the table {name}: {error}, at line {reader.line_num:,}. Check its quotes."
        ) from None


def _read_parquet(name: str, content: bytes) -> RawTable:
    # pandas restores its own types, such as periods, so a file equals the data frame that wrote it.
    import pandas as pd
    from pyarrow import ArrowException

    # An index stays a column, and integers beside nulls stay integers.
    options = {"ignore_metadata": True, "integer_object_nulls": True}
    try:
        frame = pd.read_parquet(io.BytesIO(content), to_pandas_kwargs=options)
    except (ArrowException, OSError) as error:
        reason = str(error).replace("<Buffer>", name).splitlines()[0]
        raise UserError(f"Cannot read the table {name}: {reason}") from error
    columns = []
    float_column_indices = []
    for index, (column_name, column) in enumerate(frame.items()):
        cells = convert_cells(np.asarray(column))
        texts = cells.astype(TEXT_DTYPE)
        if cells.dtype.kind == "f":
            texts[np.isnan(cells)] = ""
            float_column_indices.append(index)
        columns.append(np.concatenate([np.array([column_name.strip()], TEXT_DTYPE), texts]))
    return RawTable(columns, float_column_indices=tuple(float_column_indices))


def _read_excel(name: str, content: bytes) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        is_visible = [info.visible == SheetVisibleEnum.Visible for info in workbook.sheets_metadata]
        sheet = workbook.get_sheet_by_index(int(np.argmax(is_visible)), load_merged_cells=True)
        rows = np.array(sheet.to_python(), object)
    except CalamineError as error:
        raise UserError(f"Cannot read the table {name}: {error}. Save it again as .xlsx.") from None
    # A value in vertically merged cells, such as a task ID, belongs to each of their rows.
    for first_cell, last_cell in sheet.merged_cell_ranges:
        first_row, column = np.subtract(first_cell, sheet.start or 0)
        last_row = first_row + last_cell[0] - first_cell[0]
        if 0 <= first_row < len(rows) and 0 <= column < rows.shape[1]:
            rows[first_row : last_row + 1, column] = rows[first_row, column]
    columns = []
    float_column_indices = []
    for index, cells in enumerate(rows.T):
        columns.append(convert_cells(cells))
        if any(isinstance(cell, float) and not cell.is_integer() for cell in cells):
            float_column_indices.append(index)
    return RawTable(columns, float_column_indices=tuple(float_column_indices))
