"""Printing results as text, JSON or CSV, and errors, with untrusted names escaped."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from reptile.errors import RunError, UserError, escape_control_characters

_RUN_ERROR_STATUS = 1
_USER_ERROR_STATUS = 2
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MAX_OUTLINE_VALUE_LENGTH = 64  # characters; fits a SHA-256 digest


class OutputFormat(Enum):
    """The format in which `predict` prints its rows."""

    TEXT = auto()
    JSON = auto()
    CSV = auto()

    @classmethod
    def from_flags(cls, *, as_json: bool, as_csv: bool) -> OutputFormat:
        """Return the format that `--json` and `--csv` select.

        Raises:
            UserError: If both are set.
        """
        if as_json and as_csv:
            raise UserError("--json and --csv are mutually exclusive.")
        if as_json:
            return cls.JSON
        return cls.CSV if as_csv else cls.TEXT


def print_result(summary: object, text: str, *, as_json: bool) -> None:
    """Print a command's result.

    Args:
        summary: The result as a JSON-serializable value.
        text: The result as one or more lines of text.
        as_json: Whether to print `summary` instead of `text`.
    """
    print(json.dumps(summary, indent=2) if as_json else escape_lines(text.split("\n")))


def escape_lines(lines: Iterable[str]) -> str:
    """Join `lines` with newlines, escaping control characters within each line."""
    return "\n".join(map(escape_control_characters, lines))


def format_outline(summary: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """Format a nested mapping as indented text.

    Args:
        summary: The mapping. Each innermost mapping in it is written on one line.
        indent: Prefix of each line.

    Yields:
        Lines of the form `key: value`.
    """
    for key, value in summary.items():
        if not isinstance(value, Mapping):
            yield f"{indent}{key}: {value}"
        elif any(isinstance(child, Mapping) for child in value.values()):
            yield f"{indent}{key}:"
            yield from format_outline(value, indent + "  ")
        else:
            entries = (
                f"{name} {child!s:.{_MAX_OUTLINE_VALUE_LENGTH}}"
                for name, child in value.items()
                if child is not None
            )
            yield f"{indent}{key}: {', '.join(entries)}"


def print_json_array(records: Iterable[Mapping[str, Any]]) -> None:
    """Stream `records` as one JSON array, which is closed even if the iterator raises."""
    print("[", end="")
    try:
        for index, record in enumerate(records):
            print(",\n " if index else "\n ", json.dumps(record), end="")
    finally:
        print("\n]")


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream UTF-8 CSV.

    Args:
        header: Column names.
        rows: Cell values. Text that a spreadsheet would run as a formula gets a leading quote.
    """
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    for row in rows:
        writer.writerow(map(_escape_cell, row))


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an expected error without a traceback, and exit with its status."""
    try:
        yield
    except (UserError, RunError, OSError) as error:
        print("Error:", escape_lines(str(error).split("\n")), file=sys.stderr)
        sys.exit(_RUN_ERROR_STATUS if isinstance(error, RunError) else _USER_ERROR_STATUS)


def _escape_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(_FORMULA_PREFIXES)
    return escape_control_characters(f"'{cell}" if is_formula else cell)
