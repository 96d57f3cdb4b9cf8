"""Parquet files that contain the images themselves, as Hugging Face datasets are published."""

import glob
import json
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reptile.data.labels import reject_continuous_labels
from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.archives import read_archive_member
from reptile.data.sources.base import Example, ManifestColumns, find_split_in_name
from reptile.data.sources.file_listing import SourceFile
from reptile.data.sources.manifest.columns import (
    Manifest,
    create_unknown_column_error,
    find_requested_column,
    is_path_column_name,
)
from reptile.data.sources.manifest.formats import Row
from reptile.errors import UserError, format_list

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

_WITHHELD_LABEL = "-1"  # of a ClassLabel feature, as in the test split of a competition


class _Shard(NamedTuple):
    """A Parquet file whose images have been copied to an archive."""

    file: SourceFile
    header: Row
    rows: list[Row]  # the cells as text; those of image columns are empty
    image_column: int
    class_names: dict[str, list[str]]  # for each ClassLabel column
    images: list[LazyInput]


def is_parquet_file(file: SourceFile) -> bool:
    """Return whether a file's suffix is .parquet."""
    return file.name.lower().endswith(".parquet")


def has_embedded_images(path: Path) -> bool:
    """Return whether a file is Parquet with a column of encoded images, from its schema alone.

    Raises:
        UserError: If it has the suffix .parquet but is corrupt.
    """
    if path.suffix.lower() != ".parquet":
        return False
    with _connect_database(str(path)) as database:
        return bool(_find_image_columns(_open_table(database, path)))


def load_embedded_images(
    files: Sequence[SourceFile], temporary_directory: Path, columns: ManifestColumns
) -> tuple[list[Example], list[str]]:
    """List the labeled images in the Parquet files of one dataset.

    Args:
        files: The shards of all splits. Those with no column of images are skipped.
        temporary_directory: Receives an archive of the encoded images of each shard.
        columns: The user's choice of columns. `path_column` selects the column of images.

    Returns:
        The examples, which are empty if no file has images, and messages for the user.

    Raises:
        UserError: If the files are of several datasets, or the columns are ambiguous.
    """
    shards = []
    for index, file in enumerate(files):
        shard = _extract_shard(file, temporary_directory / f"shard{index}.zip", columns)
        if shard is not None and shard.rows:
            shards.append(shard)
    if not shards:
        return [], []
    _reject_mixed_datasets(shards)
    manifest = _merge_shards(shards, columns)
    label_column = manifest.select_label_column()
    label_name = manifest.header[label_column]
    examples = []
    for shard in shards:
        examples += _create_examples(shard, label_column, manifest)
    if not examples:
        raise UserError(f"All labels in {manifest.file.input.name} are withheld (−1).")
    reject_continuous_labels([example.label for example in examples])
    image_name = manifest.header[manifest.path_column]
    messages = [
        f"{manifest.file.input.name}: image column {image_name}, label column {label_name}."
    ]
    if withheld_count := len(manifest.rows) - len(examples):
        messages.append(f"Skipped {withheld_count:,} images whose labels are withheld (−1).")
    return examples, messages


@contextmanager
def _connect_database(file_name: str) -> Iterator[DuckDBPyConnection]:
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": "false"}) as database:
        try:
            yield database
        except duckdb.Error as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"Cannot read the table {file_name}: {reason}") from error


def _open_table(database: DuckDBPyConnection, path: Path) -> DuckDBPyRelation:
    return database.read_parquet(glob.escape(str(path)), hive_partitioning=False)


def _find_image_columns(table: DuckDBPyRelation) -> dict[int, str]:
    """Return the SQL expression for the encoded image in each image column, by column index."""
    expressions = {}
    for index, (name, column_type) in enumerate(zip(table.columns, table.types, strict=True)):
        if column_type.id == "struct" and "bytes" in dict(column_type.children):
            expressions[index] = f"struct_extract(#{index + 1}, 'bytes')"
        elif column_type.id == "blob" and is_path_column_name(name):
            expressions[index] = f"#{index + 1}"
    return expressions


def _extract_shard(file: SourceFile, archive_path: Path, columns: ManifestColumns) -> _Shard | None:
    name = file.input.name
    if isinstance(file.input.content, str):
        path = Path(file.input.content)
    else:  # DuckDB cannot read a member of an archive
        path = archive_path.with_suffix(".parquet")
        path.write_bytes(file.read_bytes())
    with _connect_database(name) as database:
        table = _open_table(database, path)
        image_columns = _find_image_columns(table)
        if not image_columns:
            return None
        header = table.columns
        image_column = _select_image_column(name, header, list(image_columns), columns)
        cell_expressions = [
            "''" if index in image_columns else f"coalesce(#{index + 1}::varchar, '')"
            for index in range(len(header))
        ]
        records = table.project(", ".join([image_columns[image_column], *cell_expressions]))
        rows: list[Row] = []
        images = []
        with zipfile.ZipFile(archive_path, "w") as archive:
            for index, (content, *cells) in enumerate(records.iter_rows()):
                image_name = f"{name}/{header[image_column]}[{index}]"
                if content is None:
                    raise UserError(f"{image_name} has no image bytes. Fix or remove that row.")
                archive.writestr(str(index), content)
                read_member = partial(read_archive_member, archive_path, 0, str(index))
                images.append(LazyInput(image_name, read_member))
                rows.append(cells)
        return _Shard(file, header, rows, image_column, _read_class_names(database, path), images)


def _select_image_column(
    file_name: str, header: Row, image_columns: list[int], columns: ManifestColumns
) -> int:
    names = [header[column] for column in image_columns]
    if columns.path_column is None:
        if len(image_columns) > 1:
            raise UserError(
                f"{file_name} has several columns of images ({format_list(names)}). "
                "Select one with --path-column."
            )
        return image_columns[0]
    column = find_requested_column(columns.path_column, header, len(header))
    if column is None:
        raise create_unknown_column_error("--path-column", columns.path_column, file_name, header)
    if column not in image_columns:
        raise UserError(
            f"--path-column {columns.path_column!r} is not a column of images in {file_name}. "
            f"Pass {format_list(names)}."
        )
    return column


def _read_class_names(database: DuckDBPyConnection, path: Path) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel feature in the Hugging Face metadata."""
    query = "select value from parquet_kv_metadata(?) where key = 'huggingface'::blob"
    record = database.execute(query, [glob.escape(str(path))]).fetchone()
    features = json.loads(record[0]).get("info", {}).get("features", {}) if record else {}
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _reject_mixed_datasets(shards: list[_Shard]) -> None:
    """A repository may have several configurations, each in a directory of its own."""
    file_by_layout = {}
    for shard in shards:
        directories = [name for name in shard.file.directories if not find_split_in_name(name)]
        file_by_layout[tuple(directories), tuple(shard.header)] = shard.file.input.name
    if len(file_by_layout) > 1:
        raise UserError(
            f"{format_list(list(file_by_layout.values()))} differ in their directories or columns, "
            "so they may be different datasets. Pass one file, or one dataset's directory."
        )


def _merge_shards(shards: list[_Shard], columns: ManifestColumns) -> Manifest:
    """Columns are inferred from all rows, because a shard may have only one class."""
    first = shards[0]
    rows = [row for shard in shards for row in shard.rows]
    label_column = columns.label_column
    if label_column is None and len(first.class_names) == 1:
        [label_column] = first.class_names
    return Manifest(first.file, first.header, rows, first.image_column, label_column)


def _create_examples(shard: _Shard, label_column: int, manifest: Manifest) -> list[Example]:
    class_names = shard.class_names.get(shard.header[label_column], [])
    name_by_index = {str(index): name for index, name in enumerate(class_names)}
    path_splits = map(find_split_in_name, (shard.file.name, *reversed(shard.file.directories)))
    shard_split = next(filter(None, path_splits), "")
    examples = []
    for image, row in zip(shard.images, shard.rows, strict=True):
        cell = row[label_column]
        if class_names and cell == _WITHHELD_LABEL:
            continue
        if not cell:
            raise UserError(f"{image.name} has no label. Fix or remove that row.")
        label = unicodedata.normalize("NFC", name_by_index.get(cell, cell))
        examples.append(Example(image, label, split=manifest.get_row_split(row) or shard_split))
    return examples
