"""Reading of a manifest file as rows of text."""

import json
from typing import Any

from reptile.data.sources.file_listing import SourceFile, has_image_suffix
from reptile.data.tabular.reader import TABLE_SUFFIXES, read_table_rows
from reptile.errors import UserError

MANIFEST_SUFFIXES = (*TABLE_SUFFIXES, ".jsonl")

type Row = list[str]


def read_manifest_rows(file: SourceFile) -> list[Row]:
    """Read the non-empty rows of a manifest, including any title and header.

    Args:
        file: A file with one of `MANIFEST_SUFFIXES`.

    Returns:
        Rows of equal length.

    Raises:
        UserError: If the file is unreadable or malformed.
    """
    if file.name.lower().endswith(".jsonl"):
        return _read_json_lines(file)
    rows = read_table_rows(file.input.name, file.read_bytes())
    if all(len(row) == 1 for row in rows):
        return _split_on_whitespace([row[0] for row in rows])
    return rows


def _read_json_lines(file: SourceFile) -> list[Row]:
    """Return the keys of all objects as a header, and a row for each object."""
    records = []
    for line_number, line in enumerate(file.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        location = f"Line {line_number:,} of {file.input.name}"
        try:
            record = json.loads(line)
        except ValueError as error:
            raise UserError(f"{location} is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(record, dict):
            raise UserError(f"{location} is not a JSON object. Write one object for each image.")
        records.append(record)
    header = list(dict.fromkeys(key for record in records for key in record))
    return [
        header,
        *([_format_json_value(record.get(key)) for key in header] for record in records),
    ]


def _format_json_value(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:  # a multi-label format, with a single label
        value = value[0] if value else None
    if value is None:
        return ""
    if isinstance(value, str):
        return value.strip()
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _split_on_whitespace(lines: list[str]) -> list[Row]:
    """Split lines such as "path label". Both may contain spaces, unless the labels are numbers."""
    rows = [line.split() for line in lines]
    if not rows:
        return rows
    has_numeric_labels = all(has_image_suffix(word) or word.isdigit() for word in rows[-1])
    if has_numeric_labels and len({len(row) for row in rows}) == 1:
        return rows
    return [_split_after_path(words) for words in rows]


def _split_after_path(words: list[str]) -> Row:
    path_ends = (index + 1 for index, word in enumerate(words[:-1]) if has_image_suffix(word))
    path_end = next(path_ends, 1)
    return [" ".join(words[:path_end]), " ".join(words[path_end:])]
