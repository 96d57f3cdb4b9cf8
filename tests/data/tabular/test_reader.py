import io
from datetime import date, timedelta

import openpyxl
import pandas as pd
import pytest

from reptile import UserError
from reptile.data.tabular.reader import read_table_rows


def read_workbook_rows(workbook):
    buffer = io.BytesIO()
    workbook.save(buffer)
    return read_table_rows("a.XLSX", buffer.getvalue())


def test_read_table_rows_pads_short_rows_and_skips_empty_ones():
    rows = read_table_rows("a.csv", b"file,label\n007, cat\n\n008\n009,dog\n")
    assert rows == [["file", "label"], ["007", "cat"], ["008", ""], ["009", "dog"]]


def test_read_table_rows_formats_excel_cells_as_text():
    workbook = openpyxl.Workbook()
    workbook.active.append(["007", 7, 1.5, None, date(2024, 1, 31), timedelta(hours=25)])
    expected = [["007", "7", "1.5", "", "2024-01-31", "90000.0"]]
    assert read_workbook_rows(workbook) == expected


def test_read_table_rows_skips_hidden_sheet():
    workbook = openpyxl.Workbook()
    workbook.active.append(["lookup", "list"])
    workbook.active.sheet_state = "hidden"
    workbook.active = workbook.create_sheet()
    workbook.active.append(["site", "score"])
    assert read_workbook_rows(workbook) == [["site", "score"]]


def test_read_table_rows_repeats_vertically_merged_cell():
    workbook = openpyxl.Workbook()
    for cell, value in {"B3": "site", "C3": 1, "C4": 2, "C5": 3}.items():
        workbook.active[cell] = value
    for cell_range in ("A1:A2", "B3:B4", "F8:G9"):
        workbook.active.merge_cells(cell_range)
    assert read_workbook_rows(workbook) == [["site", "1"], ["site", "2"], ["", "3"]]


def test_read_table_rows_reads_empty_sheet():
    assert read_workbook_rows(openpyxl.Workbook()) == []


def test_read_table_rows_keeps_index_and_nullable_integers_of_parquet():
    columns = {"file": ["a", "b"], "label": pd.array([2**60 + 1, None], "Int64")}
    content = pd.DataFrame(columns).set_index("file").to_parquet()
    expected = [["label", "file"], [str(2**60 + 1), "a"], ["", "b"]]
    assert read_table_rows("a.parquet", content) == expected


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
@pytest.mark.parametrize("content", [b"", b"task,y\n1,2\n", b"PK\x03\x04 truncated"])
def test_read_table_rows_names_corrupt_file(name, content):
    with pytest.raises(UserError, match=f"Cannot read the table {name}"):
        read_table_rows(name, content)
