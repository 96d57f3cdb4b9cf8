"""Listing of the examples in a manifest that is passed directly or found among images."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from reptile.data.labels import reject_continuous_labels
from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.base import (
    INFERRED_COLUMNS,
    Example,
    ManifestColumns,
    NoManifestError,
    Source,
    find_split_in_name,
    parse_split_name,
)
from reptile.data.sources.file_listing import FileListing, SourceFile, has_image_suffix, list_files
from reptile.data.sources.manifest.columns import Manifest, normalize_name
from reptile.data.sources.manifest.formats import MANIFEST_SUFFIXES, Row, read_manifest_rows
from reptile.data.sources.manifest.parsing import parse_manifest
from reptile.data.sources.manifest.paths import PathResolver, split_path
from reptile.errors import UserError, format_list

_MAX_MANIFEST_COUNT = 16  # more tables are annotations of single images
_SPREADSHEET_PATTERN = re.compile(r"\.(.sv|xlsx?|jsonl)$", re.IGNORECASE)


def load_manifest(path: Path, columns: ManifestColumns = INFERRED_COLUMNS) -> Source:
    """List the examples of a manifest file.

    Args:
        path: The manifest. Its images are under its directory, or at the paths that it gives.
        columns: The user's choice of columns.

    Returns:
        The source.

    Raises:
        UserError: If the columns are ambiguous, or a row lacks its image or label.
    """
    file = SourceFile.from_path(path)
    rows = read_manifest_rows(file)
    resolver = PathResolver(_find_images_directly(path, rows) or list_files(path.parent).images)
    manifest = parse_manifest(file, rows, resolver, columns)
    if manifest is None:
        raise UserError(f"{path} has no rows that pair a label with an image under {path.parent}.")
    examples, messages = _read_examples([manifest], resolver)
    return Source(path.name, examples, f"{path.parent}{os.sep}", messages=tuple(messages))


def load_listed_manifests(
    listing: FileListing, columns: ManifestColumns
) -> tuple[list[Example], list[str]]:
    """List the examples of the manifest in a directory or archive, or of one for each split.

    Args:
        listing: The images, and the files among which to find manifests.
        columns: The user's choice of columns.

    Returns:
        The examples, which are empty if there is no manifest, and messages for the user.

    Raises:
        UserError: If the manifest or its columns are ambiguous, or a row is invalid.
    """
    files = _find_table_files(listing)
    resolver = PathResolver(listing.images if files else [])
    manifests = _select_labeled_manifests(_parse_manifests(files, resolver, columns))
    if not manifests:
        _reject_unusable_tables(listing, columns)
        return [], []
    manifest_names = [manifest.file.input.name for manifest in manifests]
    if len(manifests) > 1 and not all(_get_file_split(manifest.file) for manifest in manifests):
        raise UserError(
            f"Several manifests list these images: {format_list(manifest_names)}. "
            "Pass the one that has the labels, instead of the directory."
        )
    examples, messages = _read_examples(manifests, resolver)
    used_names = {example.input.name for example in examples}.union(manifest_names)
    unlisted = [image.input.name for image in listing.images if image.input.name not in used_names]
    if unlisted:
        messages.append(f"Skipped images that no manifest lists: {format_list(unlisted)}.")
    other_files = [file for file in listing.other_files if file.input.name not in used_names]
    return examples, listing._replace(other_files=other_files).format_messages() + messages


def reject_conflicting_manifests(listing: FileListing, examples: Sequence[Example]) -> None:
    """Check that no manifest contradicts the directories, which may be only batches of files.

    Args:
        listing: The images, and the files among which to find manifests.
        examples: The images, labeled by their directories.

    Raises:
        UserError: If a manifest gives several labels to the images of one directory.
    """
    directory_by_path = {example.input.name: example.label for example in examples}
    directory_stems = {re.sub(r"\d+", "", label) for label in set(directory_by_path.values())}
    are_directories_numbered = len(directory_stems) == 1
    files = _find_table_files(listing)
    resolver = PathResolver(listing.images if files else [])
    for file in files:
        try:
            manifest = parse_manifest(file, read_manifest_rows(file), resolver, INFERRED_COLUMNS)
        except UserError:  # the directories give the labels, so an invalid table is harmless
            continue
        if manifest is None:
            continue
        is_credible = are_directories_numbered or _has_explicit_labels(manifest)
        if is_credible and _contradicts_directories(manifest, resolver, directory_by_path):
            raise UserError(
                f"The directories and {file.input.name} give different classes. Pass that file "
                "instead of the directory to use its labels, or move it out to use the directories."
            )


def _contradicts_directories(
    manifest: Manifest, resolver: PathResolver, directory_by_path: dict[str, str]
) -> bool:
    """Return whether every possible label column varies within some directory."""
    directory_by_row = {}
    for index, row in enumerate(manifest.rows):
        images = resolver.resolve_row(row, manifest.path_column, manifest.file)
        if len(images) == 1 and (directory := directory_by_path.get(images[0].input.name)):
            directory_by_row[index] = directory
    pair_counts = [
        len({(directory, labels[index]) for index, directory in directory_by_row.items()})
        for labels in manifest.list_possible_labelings()
    ]
    return min(pair_counts, default=0) > len(set(directory_by_row.values()))


def _has_explicit_labels(manifest: Manifest) -> bool:
    is_roboflow_export = manifest.file.name == "_classes.csv"
    return bool(manifest.named_label_columns) or is_roboflow_export


def _find_table_files(listing: FileListing) -> list[SourceFile]:
    """Select the tables of the two highest directory levels that have any."""
    files = [file for file in listing.other_files if file.name.lower().endswith(MANIFEST_SUFFIXES)]
    # A workbook beside a text table of the same name is what that table was saved from.
    stems = Counter(os.path.splitext(file.input.name)[0] for file in files)
    files = [file for file in files if stems[file.input.name.removesuffix(".xlsx")] < 2]
    min_depth = min((len(file.directories) for file in files), default=0)
    files = [file for file in files if len(file.directories) <= min_depth + 1]
    if len(files) > _MAX_MANIFEST_COUNT:
        return [file for file in files if not _may_be_prose(file)][:_MAX_MANIFEST_COUNT]
    return files


def _may_be_prose(file: SourceFile) -> bool:
    return file.name.lower().endswith(".txt")


def _parse_manifests(
    files: list[SourceFile], resolver: PathResolver, columns: ManifestColumns
) -> list[Manifest]:
    manifests = []
    for file in files:
        try:
            manifest = parse_manifest(file, read_manifest_rows(file), resolver, columns)
        except UserError:
            if _may_be_prose(file):
                continue
            raise
        if manifest is not None:
            manifests.append(manifest)
    return manifests


def _select_labeled_manifests(manifests: list[Manifest]) -> list[Manifest]:
    """Prefer those with a named label column, because a test split's table often has no labels."""
    named = list(filter(_has_explicit_labels, manifests))
    return named or [
        manifest
        for manifest in manifests
        if manifest.requested_label_column is not None or manifest.list_possible_labelings()
    ]


def _reject_unusable_tables(listing: FileListing, columns: ManifestColumns) -> None:
    for file in listing.other_files:
        if _SPREADSHEET_PATTERN.search(file.name):
            raise UserError(
                f"{file.input.name} does not pair the images with labels. It needs a column of "
                "file names and one of labels, as CSV UTF-8, JSON Lines or the first sheet of an "
                ".xlsx file. --path-column and --label-column select the columns."
            )
    if any(columns):
        raise NoManifestError(
            "--path-column and --label-column apply to a manifest, but no table lists the images."
        )


def _find_images_directly(manifest_path: Path, rows: list[Row]) -> list[SourceFile]:
    """Return the listed images if all their paths exist, to avoid walking a large directory."""
    cells = sorted({cell for row in rows for cell in row if has_image_suffix(cell)})
    for root in manifest_path.parents[:2]:
        paths = [os.path.normpath(root / cell.replace("\\", "/")) for cell in cells]
        if all(map(os.path.isfile, paths)):
            return [
                SourceFile(split_path(cell)[:-1], LazyInput(path, path))
                for cell, path in zip(cells, paths, strict=True)
            ]
    return []


def _read_examples(
    manifests: Sequence[Manifest], resolver: PathResolver
) -> tuple[list[Example], list[str]]:
    """Return the examples of all manifests, and messages on how they were interpreted."""
    labelings = [manifest.read_labels() for manifest in manifests]
    if len({normalize_name(description) for description, _ in labelings}) > 1:
        file_names = format_list([manifest.file.input.name for manifest in manifests])
        raise UserError(f"{file_names} have different label columns. Name each of them label.")
    examples = []
    messages = []
    for manifest, (description, labels) in zip(manifests, labelings, strict=True):
        path_name = manifest.get_column_name(manifest.path_column)
        messages.append(f"{manifest.file.input.name}: path column {path_name}, {description}.")
        reject_continuous_labels([label for label in labels if label])
        for row, label in zip(manifest.rows, labels, strict=True):
            examples.append(_read_example(row, label, manifest, resolver))
        if unknown_splits := _find_unknown_splits(manifest):
            messages.append(
                f"Ignored the splits: {format_list(unknown_splits)} is not train, val or test."
            )
    if similar_labels := _find_similar_labels({example.label for example in examples}):
        messages.append(f"Similar labels are separate classes: {format_list(similar_labels)}.")
    return examples, messages


def _find_similar_labels(labels: set[str]) -> list[str]:
    """Describe labels that differ only in case, width, spaces or a final period, as typos do."""
    labels_by_key = defaultdict(list)
    for label in sorted(labels):
        key = "".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
        labels_by_key[key].append(repr(label))
    return [" and ".join(similar) for similar in labels_by_key.values() if len(similar) > 1]


def _find_unknown_splits(manifest: Manifest) -> list[str]:
    if manifest.split_column is None:
        return []
    names = {row[manifest.split_column] for row in manifest.rows}
    return sorted(name for name in names if not parse_split_name(name))


def _read_example(row: Row, label: str, manifest: Manifest, resolver: PathResolver) -> Example:
    cell = row[manifest.path_column]
    file_name = manifest.file.input.name
    if not cell:
        cells = format_list(list(filter(None, row)))
        raise UserError(f"{file_name} has a row with no image path ({cells}). Fix or remove it.")
    images = resolver.resolve_row(row, manifest.path_column, manifest.file)
    if len(images) != 1:
        candidates = format_list([image.input.name for image in images])
        problem = f"could be {candidates}" if images else "is missing"
        raise UserError(f"{file_name} lists {cell!r}, which {problem}. Fix or remove that row.")
    if not label:
        raise UserError(f"{file_name} gives {cell} no label. Fix or remove that row.")
    if "\n" in label:
        raise UserError(f"In {file_name}, the label of {cell} spans lines. Close its quotes.")
    image = images[0]
    if manifest.split_column is not None:
        split = manifest.get_row_split(row)
    else:
        directory_splits = (parse_split_name(name) for name in image.directories if name != label)
        split = _get_file_split(manifest.file) or next(filter(None, directory_splits), "")
    return Example(image.input, unicodedata.normalize("NFC", label), split=split)


def _get_file_split(file: SourceFile) -> str:
    """Return the split in a file's name or directory, as in train.csv or val/labels.csv."""
    parent = file.directories[-1] if file.directories else ""
    return find_split_in_name(file.name) or parse_split_name(parent)
