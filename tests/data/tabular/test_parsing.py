import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile.data.tabular.parsing import parse_numbers
from reptile.data.tabular.reader import TEXT_DTYPE


def parse_cell(cell, decimal_separator="."):
    return parse_numbers(np.array([cell], TEXT_DTYPE), decimal_separator)[0]


@given(
    st.integers(-(10**11), 10**11),
    st.sampled_from(["{:.2f}", "{:,.2f}", "${:,.2f}", "R$ {:.2f}", "₹{:,.2f}", "{:e}"]),
)
def test_parse_numbers_reads_any_format_with_either_separator(cents, template):
    cell = template.format(cents / 100)
    assert parse_cell(cell) == pytest.approx(cents / 100)
    assert parse_cell(cell.translate(str.maketrans(".,", ",.")), ",") == pytest.approx(cents / 100)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1 234 567.5", 1234567.5),
        ("-1\u202f234 €", -1234),
        ("12'345", 12345),
        ("($ 1 234.50)", -1234.5),
        ("'12", 12),
        ("− 5 %", -5),
        ("$.5", 0.5),
    ],
)
def test_parse_numbers_ignores_units_and_thousands_separators(cell, expected):
    assert parse_cell(cell) == expected


@pytest.mark.parametrize(
    "cell", ["1_12", "1_000", "6 0", "12 3456", "1234 567", "0 123", "1. 5", "1€50", "1%2"]
)
@pytest.mark.parametrize("decimal_separator", ".,")
def test_parse_numbers_does_not_join_separate_digits(cell, decimal_separator):
    assert np.isnan(parse_cell(cell, decimal_separator))
