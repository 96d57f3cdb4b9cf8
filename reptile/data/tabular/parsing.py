"""Parsing text cells as numbers or dates, in the formats that spreadsheets write."""

import re
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from reptile.system.arrays import BoolArray, Float64Array, StringArray

_MISSING_WORDS = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
_MISSING_VALUES = frozenset(
    {"", "-", "--", "?", ".", "NaN", "NaT", "\\N"}
    | {
        convert_case(word)
        for word in _MISSING_WORDS
        for convert_case in (str, str.upper, str.title)
    }
)
# Fewer than for numbers, because Nat, Na or None may be an ID.
_MISSING_IDS = frozenset(
    {"", "-", "?", ".", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
)

_INTEGER = re.compile(r"(-?\d+)(\.0)?")
_CURRENCY = r"[A-Z]{0,2}\$|[¢£¥฿\u20a0-\u20cf]"  # the range includes € and ₹
_AFFIX_FORMATTING = re.compile(_CURRENCY + r"|[\s%]|^'")
_DIGIT_SPAN = re.compile(r"\d(.*\d)?", re.DOTALL)  # from the first digit to the last
_SPACE_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([\s'\u2019]\d{3})+(?!\d)")
# By decimal separator. The other character may separate thousands.
_NUMBER_PATTERNS = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(?<=[\d.])([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(?<=[\d,])([eE][+-]?\d+)?"),
}

_DATE_PATTERNS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%b %d, %Y", "%B %d, %Y", "%Y-%m"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
)
_TIME_PATTERNS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_QUARTER = re.compile(r"(\d{4})Q([1-4])")
_WEEK = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")
_LAST_UNAMBIGUOUS_YEAR = 2039  # Python parses '55 as 2055, but it may be a year of birth
_DATE_PROBE_COUNT = 5  # cells tried before a format is applied to the whole column
_SECONDS_PER_DAY = 86_400


class _DateFormat(NamedTuple):
    pattern: str | None  # for `strptime`; None means ISO 8601
    assumes_past: bool = False  # whether a late two-digit year is in the previous century


_DATETIME_PATTERNS = [date + time for date in _DATE_PATTERNS for time in _TIME_PATTERNS]
_DATE_FORMATS = [
    _DateFormat(None),
    *(_DateFormat(pattern) for pattern in _DATETIME_PATTERNS),
    *(_DateFormat(pattern, assumes_past=True) for pattern in _DATETIME_PATTERNS if "%y" in pattern),
]


def find_missing_cells(cells: StringArray) -> BoolArray:
    """Return whether each of `cells` is empty or a missing-value marker such as N/A."""
    return np.asarray(np.logical_or.reduce([cells == marker for marker in _MISSING_VALUES]))


def get_missing_id_markers(ids: Collection[str]) -> frozenset[str]:
    """Return the values that denote a missing ID in a column with the distinct values `ids`.

    R writes NA for a missing value. Beside other uppercase IDs, such as US or EU, NA is an ID.
    """
    other_ids = set(ids) - _MISSING_IDS - {"NA"}
    is_na_an_id = not other_ids or any(name.isalpha() and name.isupper() for name in other_ids)
    return _MISSING_IDS if is_na_an_id else _MISSING_IDS | {"NA"}


def normalize_integer_spellings(texts: Sequence[str], known_values: Collection[str]) -> list[str]:
    """Spell 3.0 as 3, since a column of integers is often saved as floats.

    Args:
        texts: The distinct cells of a column.
        known_values: Spellings to keep.

    Returns:
        `texts`, respelled. If some are not integers, the column holds codes, so no two are merged.
    """
    matches = [_INTEGER.fullmatch(text) for text in texts]
    has_codes = any(
        match is None and text not in _MISSING_VALUES
        for text, match in zip(texts, matches, strict=True)
    )
    reserved_spellings = set(texts) if has_codes else set()
    return [
        match[1]
        if match and match[1] not in reserved_spellings and text not in known_values
        else text
        for text, match in zip(texts, matches, strict=True)
    ]


def find_decimal_separators(cells: Iterable[str]) -> set[str]:
    """Return the decimal separators that some cell requires: "," for 1,5 but none for 1,234."""
    required_separators = set()
    for cell in cells:
        if cell in _MISSING_VALUES:
            continue
        number = _strip_formatting(cell)
        separators = [key for key, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(number)]
        if len(separators) == 1:
            required_separators.add(separators[0])
    return required_separators


def parse_numbers(cells: StringArray, decimal_separator: str) -> Float64Array:
    """Parse numbers, ignoring currency symbols, percent signs and thousands separators.

    Args:
        cells: Text, shape (rows,).
        decimal_separator: "." or ",".

    Returns:
        The values, shape (rows,). NaN where a cell is missing or not a finite number.
    """
    is_present = ~find_missing_cells(cells)
    present_cells = cells[is_present]
    numbers = np.full(len(cells), np.nan)
    try:
        numbers[is_present] = _cast_unformatted_numbers(present_cells, decimal_separator)
    except ValueError:
        distinct_cells, indices = np.unique(present_cells, return_inverse=True)
        parsed = [_parse_number(cell, decimal_separator) for cell in distinct_cells.tolist()]
        numbers[is_present] = np.array(parsed)[indices]
    return np.where(np.isfinite(numbers), numbers, np.nan)


def parse_dates(cells: StringArray) -> list[Float64Array]:
    """Parse dates in each of the formats that match the most cells.

    Args:
        cells: Text, shape (rows,).

    Returns:
        Each distinct interpretation, as days since 1970 with NaN for other cells, shape (rows,).
        01/02/2024 has two interpretations, and text without dates has none.
    """
    is_present = ~find_missing_cells(cells)
    distinct_cells, indices = np.unique(cells[is_present], return_inverse=True)
    texts = distinct_cells.tolist()
    probes = texts[:: 1 + len(texts) // _DATE_PROBE_COUNT]
    candidates = []
    for date_format in _DATE_FORMATS:
        if any(np.isfinite(_parse_date(text, date_format)) for text in probes):
            days = np.full(len(cells), np.nan)
            days[is_present] = np.array([_parse_date(text, date_format) for text in texts])[indices]
            candidates.append(days)
    max_count = max((np.isfinite(days).sum() for days in candidates), default=0)
    best = {days.tobytes(): days for days in candidates if np.isfinite(days).sum() == max_count}
    return list(best.values())


def _cast_unformatted_numbers(cells: StringArray, decimal_separator: str) -> Float64Array:
    """Convert the common case with NumPy; raise ValueError if a cell needs `_parse_number`."""
    if (np.strings.find(cells, "_") >= 0).any():
        raise ValueError("the cast would read a code such as 1_12 as a Python literal")
    if decimal_separator == ",":
        if (np.strings.find(cells, ".") >= 0).any():
            raise ValueError("thousands separators must be validated")
        cells = np.strings.replace(cells, ",", ".")
    return cells.astype(float)


def _strip_formatting(cell: str) -> str:
    """Remove units around the digits, and spaces or apostrophes between groups of thousands."""
    span = _DIGIT_SPAN.search(cell)
    if span is None:
        return cell
    prefix = _AFFIX_FORMATTING.sub("", cell[: span.start()])
    suffix = _AFFIX_FORMATTING.sub("", cell[span.end() :])
    digits = span[0]
    if grouped_integer := _SPACE_GROUPED_INTEGER.match(digits):
        digits = re.sub(r"\D", "", grouped_integer[0]) + digits[grouped_integer.end() :]
    number = f"{prefix}{digits}{suffix}".replace("−", "-")
    is_accounting_negative = number.startswith("(") and number.endswith(")")
    return f"-{number[1:-1]}" if is_accounting_negative else number


def _parse_number(cell: str, decimal_separator: str) -> float:
    number = _strip_formatting(cell)
    if not _NUMBER_PATTERNS[decimal_separator].fullmatch(number):
        return np.nan
    thousands_separator = "," if decimal_separator == "." else "."
    try:
        return float(number.replace(thousands_separator, "").replace(",", "."))
    except ValueError:
        return np.nan


def _get_period_start(text: str) -> str:
    """Return the first day of a quarter or week as pandas prints it; other text is unchanged."""
    if quarter := _QUARTER.fullmatch(text):
        return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}-01"
    week = _WEEK.fullmatch(text)
    return week[1] if week else text


def _parse_date(text: str, date_format: _DateFormat) -> float:
    text = text.removesuffix(" UTC")
    try:
        if date_format.pattern is None:
            moment = datetime.fromisoformat(_get_period_start(text))
        else:
            moment = datetime.strptime(text, date_format.pattern)
    except ValueError:
        return np.nan
    if date_format.assumes_past and moment.year > _LAST_UNAMBIGUOUS_YEAR:
        moment = moment.replace(year=moment.year - 100)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_PER_DAY
