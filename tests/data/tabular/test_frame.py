import numpy as np
import pandas as pd
import pytest

from reptile import UserError
from reptile.data.tabular.frame import ColumnTable


def read_second_amount(directory, delimiter, amount, other_cell):
    text = f"amount;other\n850;{other_cell}\n{amount};{other_cell}\n"
    (directory / "table.csv").write_text(text.replace(";", delimiter))
    return ColumnTable.from_source(directory / "table.csv").get_numbers("amount")[1]


def get_task_ids(cells):
    return ColumnTable.from_source({"task": cells}).get_task_ids("task").tolist()


@pytest.mark.parametrize("delimiter", ";\t")
@pytest.mark.parametrize(
    ("amount", "other_cell", "expected"),
    [("1.234", "0,5", 1234), ("1.234", "0.5", 1.234), ("0,125", "1.1", 0.125)],
)
def test_get_numbers_infers_decimal_separator(tmp_path, delimiter, amount, other_cell, expected):
    assert read_second_amount(tmp_path, delimiter, amount, other_cell) == expected


@pytest.mark.parametrize("delimiter", ";\t")
@pytest.mark.parametrize("other_cell", ["5", "."])
def test_get_numbers_rejects_ambiguous_separator(tmp_path, delimiter, other_cell):
    with pytest.raises(UserError, match=r"row 2 .*decimals or thousands"):
        read_second_amount(tmp_path, delimiter, "1.234", other_cell)


@pytest.mark.parametrize(("name", "method"), [("a.xlsx", "to_excel"), ("a.parquet", "to_parquet")])
def test_get_numbers_keeps_stored_float_beside_decimal_commas(tmp_path, name, method):
    data_frame = pd.DataFrame({"amount": [1.234, 2.345], "other": ["0,5", "1,5"]})
    getattr(data_frame, method)(tmp_path / name, index=False)
    assert ColumnTable.from_source(tmp_path / name).get_numbers("amount").tolist() == [1.234, 2.345]


@pytest.mark.parametrize(
    ("cells", "expected_days"),
    [
        (["30.01.24", "01.02.24"], 2),
        (["2024-01-31 06:00:00 UTC", "2024-01-31 18:00:00 UTC"], 0.5),
        (["2023Q4", "2024Q1"], 92),
        (["2024-01-01/2024-01-07", "2024-01-08/2024-01-14"], 7),
    ],
)
def test_get_numbers_reads_dates_as_days(cells, expected_days):
    table = ColumnTable.from_source({"time": cells})
    assert table.infer_column_kind("time") == "date"
    assert np.diff(table.get_numbers("time", "date")) == pytest.approx([expected_days])


def test_get_numbers_reads_durations_as_seconds():
    table = ColumnTable.from_source({"wait": np.array([2, 3], "timedelta64[m]")})
    assert table.get_numbers("wait").tolist() == [120, 180]


@pytest.mark.parametrize(("other_id", "expected"), [("P01", ""), ("none", ""), ("EU", "NA")])
def test_get_task_ids_keeps_na_only_beside_uppercase_ids(other_id, expected):
    assert get_task_ids([other_id, "NA", "#N/A", "null"]) == [other_id, expected, "", ""]


def test_get_task_ids_merges_spellings_of_integer_ids():
    assert get_task_ids(["1", "1.0", "2.0", "NaN"]) == ["1", "1", "2", ""]


def test_get_text_keeps_spelling_of_known_value():
    table = ColumnTable.from_source({"task": ["1.0", "2.0"]})
    assert table.get_text("task", known_values={"1", "1.0", "2"}).tolist() == ["1.0", "2"]


def test_get_text_distinguishes_null_from_text_none():
    table = ColumnTable.from_source({"therapy": ["None", None]})
    assert table.get_text("therapy").tolist() == ["None", ""]
