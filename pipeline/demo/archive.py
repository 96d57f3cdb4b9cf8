"""The demo's examples.zip, from which `--support` reads the exact class names."""

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.sorting import assign_directory_names, generate_file_names, reserve_unused_name
from reptile.data.sources.base import find_split_in_name

_ROOT_DIRECTORY = "examples"
_MANIFEST_FILE = "labels.csv"
# Excludes the names that a directory listing skips, such as __MACOSX, @eaDir and Thumbs.db.
_PLAIN_NAME = re.compile(r"[^_@.][^.]*")


class ArchiveEntry(NamedTuple):
    """An image's label, its original file name, and the path of its content."""

    label: str
    file_name: str
    content_path: Path


def create_example_archive(entries: Sequence[ArchiveEntry]) -> bytes:
    """Zip labeled images.

    Args:
        entries: The images. File names are made portable and unique.

    Returns:
        A zip with one directory per class. If some label cannot be a directory's name, all images
        are instead in one directory with a manifest, since class directories take precedence.
    """
    entries = sorted(entries)  # the order in which `predict` reads class directories
    uses_manifest = not _are_valid_directory_names(sorted({entry.label for entry in entries}))
    used_names_by_directory: dict[str, set[str]] = defaultdict(set)
    manifest_rows = [("path", "label")]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for label, file_name, content_path in entries:
            directory = _ROOT_DIRECTORY if uses_manifest else f"{_ROOT_DIRECTORY}/{label}"
            used_names = used_names_by_directory[directory]
            unique_name = reserve_unused_name(generate_file_names(file_name), used_names)
            archive.write(content_path, f"{directory}/{unique_name}")
            manifest_rows.append((unique_name, label))
        if uses_manifest:
            archive.writestr(f"{_ROOT_DIRECTORY}/{_MANIFEST_FILE}", _format_csv(manifest_rows))
    return buffer.getvalue()


def _are_valid_directory_names(labels: Sequence[str]) -> bool:
    """Return whether every label is portable, and would be read as a class if a directory."""
    directory_names = assign_directory_names(labels)
    return all(
        directory_names[label] == label
        and not find_split_in_name(label)
        and _PLAIN_NAME.fullmatch(label)
        for label in labels
    )


def _format_csv(rows: Sequence[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()
