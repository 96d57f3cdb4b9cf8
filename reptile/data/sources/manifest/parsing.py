"""Identification of a manifest's header and path column."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reptile.data.sources.base import ManifestColumns
from reptile.data.sources.file_listing import SourceFile, has_image_suffix
from reptile.data.sources.manifest.columns import (
    LABEL_COLUMN_NAMES,
    Manifest,
    create_unknown_column_error,
    find_requested_column,
    is_path_column_name,
    normalize_name,
)
from reptile.data.sources.manifest.formats import Row
from reptile.data.sources.manifest.paths import PathResolver
from reptile.errors import UserError

_SAMPLE_ROW_COUNT = 200  # rows that are resolved to find the path column
_MIN_RESOLVED_CELLS = 3
_MAX_HEADER_ROW = 20


class _ColumnSample(NamedTuple):
    """The first cells of a column, and the images to which each may refer."""

    column: int
    cells: list[str]  # the first may be the column's name
    images: list[Sequence[SourceFile]]

    @property
    def resolved_cells(self) -> list[str]:
        return [cell for cell, images in zip(self.cells, self.images, strict=True) if images]

    @property
    def has_file_names(self) -> bool:
        return sum(map(has_image_suffix, self.cells)) >= len(self.cells) / 2

    @property
    def may_be_paths(self) -> bool:
        has_enough_images = len(self.resolved_cells) >= min(
            _MIN_RESOLVED_CELLS, len(self.cells) / 2
        )
        return has_enough_images and normalize_name(self.cells[0]) not in LABEL_COLUMN_NAMES

    def describe(self) -> str:
        return f"{self.column + 1} ({self.cells[0]!r}, with values such as {self.cells[-1]!r})"


# Applied in order. Each narrows the candidates for the path column, unless none satisfies it.
_PATH_COLUMN_CRITERIA: tuple[Callable[[_ColumnSample], bool], ...] = (
    lambda sample: any(map(has_image_suffix, sample.resolved_cells)),
    lambda sample: is_path_column_name(sample.cells[0]),
    # Numeric labels may equal the names of numbered files, but they repeat.
    lambda sample: len(set(sample.resolved_cells)) > len(sample.resolved_cells) / 2,
    lambda sample: bool(sample.cells[0]),  # a data frame's index has no name
)


def parse_manifest(
    file: SourceFile, rows: list[Row], resolver: PathResolver, columns: ManifestColumns
) -> Manifest | None:
    """Interpret a table as a manifest.

    Args:
        file: The table's file.
        rows: Its rows, including any title and header.
        resolver: The images to which it may refer.
        columns: The user's choice of columns.

    Returns:
        The manifest, or None if no column refers to the images.

    Raises:
        UserError: If the path column is ambiguous, or the requested one does not exist.
    """
    rows = _drop_title_rows(rows)
    if not rows:
        return None
    if columns.path_column is None:
        path_column = _infer_path_column(file, rows, resolver)
    else:
        path_column = _find_requested_path_column(file, rows, columns.path_column)
    if path_column is None:
        return None
    first_row = _find_first_data_row(file, rows, path_column, resolver)
    if first_row == len(rows):
        return None
    header = _select_header(rows[:first_row], path_column)
    return Manifest(file, header, rows[first_row:], path_column, columns.label_column)


def _drop_title_rows(rows: list[Row]) -> list[Row]:
    for index, row in enumerate(rows):
        if sum(map(bool, row)) > 1:
            return rows[index:]
    return []


def _find_first_data_row(
    file: SourceFile, rows: list[Row], path_column: int, resolver: PathResolver
) -> int:
    for index, row in enumerate(rows):
        if has_image_suffix(row[path_column]):
            return index
    # The names have no suffix. A first row whose image is missing is not a header if another
    # row repeats one of its values.
    shares_value = any(
        cell and cell == other_cell
        for row in rows[1:]
        for cell, other_cell in zip(rows[0], row, strict=True)
    )
    return 0 if shares_value or resolver.find_candidates(rows[0][path_column], file) else 1


def _select_header(leading_rows: list[Row], path_column: int) -> Row:
    """Titles may precede the header, and a row of units or descriptions may follow it."""

    def score_row(row: Row) -> tuple[bool, bool, int]:
        has_label_name = any(normalize_name(cell) in LABEL_COLUMN_NAMES for cell in row)
        return is_path_column_name(row[path_column]), has_label_name, len(set(row) - {""})

    return max(reversed(leading_rows), key=score_row, default=[])


def _find_requested_path_column(file: SourceFile, rows: list[Row], request: str) -> int:
    for row in rows[:_MAX_HEADER_ROW]:
        if (column := find_requested_column(request, row, len(row))) is not None:
            return column
    raise create_unknown_column_error("--path-column", request, file.input.name, rows[0])


def _infer_path_column(file: SourceFile, rows: list[Row], resolver: PathResolver) -> int | None:
    samples = []
    for column in range(len(rows[0])):
        cells = [row[column] for row in rows[:_SAMPLE_ROW_COUNT]]
        images = [resolver.find_candidates(cell, file) for cell in cells]
        samples.append(_ColumnSample(column, cells, images))
    candidates = [sample for sample in samples if sample.may_be_paths]
    if not candidates:
        return None
    for criterion in _PATH_COLUMN_CRITERIA:
        candidates = list(filter(criterion, candidates)) or candidates
    best = max(candidates, key=lambda sample: len(sample.resolved_cells))
    alternatives = [sample for sample in candidates if _have_different_images(best, sample)]
    if all(map(str.isdigit, best.resolved_cells)):
        # Row IDs match numbered files by coincidence, so the column of file names may be the
        # right one although its files were not found.
        alternatives += [sample for sample in samples if sample.has_file_names]
    if alternatives:
        raise UserError(
            f"Columns {best.describe()} and {alternatives[0].describe()} of {file.input.name} "
            "could both name the images.\nSelect one with --path-column, and the labels with "
            "--label-column if necessary."
        )
    return best.column


def _have_different_images(sample: _ColumnSample, other_sample: _ColumnSample) -> bool:
    """A path and its file name, for example, do not: in each row they have an image in common."""
    return any(
        images and other_images and not any(image in other_images for image in images)
        for images, other_images in zip(sample.images, other_sample.images, strict=True)
    )
