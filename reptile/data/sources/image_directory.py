"""Directories and zip archives of images, labeled by subdirectories or by a manifest."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.base import (
    INFERRED_COLUMNS,
    Example,
    ManifestColumns,
    Source,
    find_split_in_name,
    parse_split_name,
)
from reptile.data.sources.class_names import index_by_shortened_path
from reptile.data.sources.class_scope import resolve_class_scope
from reptile.data.sources.file_listing import (
    FileListing,
    SourceFile,
    scan_files,
    validate_has_images,
)
from reptile.data.sources.manifest.embedded_images import is_parquet_file, load_embedded_images
from reptile.data.sources.manifest.loading import (
    load_listed_manifests,
    reject_conflicting_manifests,
)
from reptile.errors import UserError, format_list

_OMNIGLOT_SPLIT_DIRECTORIES = ("images_background", "images_evaluation")
_GENERIC_DIRECTORY_NAMES = ("images", "imgs", "data")


def load_image_directory(
    root: Path, temporary_directory: Path, columns: ManifestColumns = INFERRED_COLUMNS
) -> Source:
    """List the labeled images in a directory or zip archive.

    Args:
        root: Has the layout [prefix/][split/][groups/]class/image, or images and a manifest,
            or Parquet files that contain the images.
        temporary_directory: Receives the images of Parquet files.
        columns: The manifest's columns. If one is set, subdirectories are not classes.

    Returns:
        The source.

    Raises:
        UserError: If the class of an image is missing or ambiguous.
    """
    listing = scan_files(root)
    name = root.resolve().name
    path_prefix = f"{root}{os.sep}"
    common_prefix, images = _strip_common_prefix(_drop_omniglot_subsets(listing.images))
    if any(columns) or _lacks_class_directories(images):
        examples, messages = _label_by_tables(root, listing, temporary_directory, columns)
        if examples:
            return Source(name, examples, path_prefix, messages=tuple(messages))
    examples, messages = _label_by_directories(root, images)
    reject_conflicting_manifests(listing, examples)
    messages = listing.format_messages() + messages
    return Source(
        name, examples, path_prefix, messages=tuple(messages), common_prefix=common_prefix
    )


def infer_class_names(paths: Sequence[str]) -> dict[str, str]:
    """Infer the classes that `load_image_directory` would assign, without reading any file.

    Args:
        paths: Relative paths of images, separated by "/". Each starts with the root directory.

    Returns:
        The class name for each path that is not skipped.

    Raises:
        UserError: If the class of an image is missing or ambiguous.
    """
    images = [SourceFile(tuple(path.split("/")[:-1]), LazyInput(path, path)) for path in paths]
    root = Path(paths[0].partition("/")[0])
    _, images = _strip_common_prefix(images)
    examples, _ = _label_by_directories(root, images)
    return {example.input.name: example.label for example in resolve_class_scope(examples, None)}


def _label_by_tables(
    root: Path, listing: FileListing, temporary_directory: Path, columns: ManifestColumns
) -> tuple[list[Example], list[str]]:
    parquet_files = list(filter(is_parquet_file, listing.other_files))
    examples, messages = load_embedded_images(parquet_files, temporary_directory, columns)
    if examples:
        return examples, messages
    validate_has_images(root, listing)
    return load_listed_manifests(listing, columns)


def _drop_omniglot_subsets(images: list[SourceFile]) -> list[SourceFile]:
    """Omniglot's download has subsets that duplicate its two splits."""
    top_directories = {_get_top_directory(image) for image in images}
    if not top_directories.issuperset(_OMNIGLOT_SPLIT_DIRECTORIES):
        return images
    return [image for image in images if _get_top_directory(image) in _OMNIGLOT_SPLIT_DIRECTORIES]


def _get_top_directory(file: SourceFile) -> str:
    return file.directories[0] if file.directories else ""


def _strip_top_directory(file: SourceFile) -> SourceFile:
    return SourceFile(file.directories[1:], file.input)


def _strip_common_prefix(images: list[SourceFile]) -> tuple[tuple[str, ...], list[SourceFile]]:
    """Return the directories that contain every class, and the images relative to them."""
    prefix = []
    while _have_common_parent(images):
        prefix.append(unicodedata.normalize("NFC", _get_top_directory(images[0])))
        images = [_strip_top_directory(image) for image in images]
    return tuple(prefix), images


def _have_common_parent(images: list[SourceFile]) -> bool:
    top_directories = {_get_top_directory(image) for image in images}
    return len(top_directories) == 1 and all(len(image.directories) > 1 for image in images)


def _lacks_class_directories(images: list[SourceFile]) -> bool:
    """Return whether all images have the same directory, apart from split directories."""
    split_directories = _find_split_directories({_get_top_directory(image) for image in images})
    class_paths = {
        tuple(name for name in path if name not in split_directories and not parse_split_name(name))
        for path in {image.directories for image in images}
    }
    return len(class_paths) <= 1


def _find_split_directories(names: set[str]) -> set[str]:
    """Select the split names, and names that differ only by one, such as seg_train and seg_test."""
    names_by_other_words = defaultdict(set)
    for name in filter(find_split_in_name, names):
        words = re.findall(r"[A-Z]?[a-z]+|\d+", name)
        other_words = tuple(word for word in words if not parse_split_name(word))
        names_by_other_words[other_words].add(name)
    split_directories = set(filter(parse_split_name, names))
    for similar_names in names_by_other_words.values():
        if len(set(map(find_split_in_name, similar_names))) > 1:
            split_directories |= similar_names
    return split_directories


def _label_by_directories(root: Path, images: list[SourceFile]) -> tuple[list[Example], list[str]]:
    images_by_split, messages = _group_by_split(root, images)
    examples = []
    for split_directory, split_images in images_by_split.items():
        examples += _create_examples(split_directory, split_images)
    examples = _unify_class_paths(examples)
    _validate_layout(root, examples)
    return examples, messages


def _group_by_split(
    root: Path, images: list[SourceFile]
) -> tuple[dict[str, list[SourceFile]], list[str]]:
    """Return the images of each split directory, or all images under "", and messages."""
    images_by_directory: dict[str, list[SourceFile]] = defaultdict(list)
    for image in images:
        images_by_directory[_get_top_directory(image)].append(_strip_top_directory(image))
    split_directories = _find_split_directories(set(images_by_directory))
    labeled_splits = sorted(
        directory
        for directory in split_directories
        if _has_class_directories(directory, images_by_directory[directory])
    )
    other_entries = [
        directory or images_by_directory[directory][0].name
        for directory in sorted(images_by_directory)
        if directory not in labeled_splits
    ]
    if labeled_splits and (len(split_directories) > 1 or not other_entries):
        message = f"Skipped entries outside the labeled splits: {format_list(other_entries)}."
        images_by_split = {split: images_by_directory[split] for split in labeled_splits}
        return images_by_split, [message] if other_entries else []
    if "train" in map(parse_split_name, labeled_splits):
        # If these were read as groups, the held-out classes would be trained on.
        raise UserError(
            f"{root} has a training split beside {format_list(other_entries)}. "
            "Name every split train, val or test, or move the other directories out."
        )
    message = (
        f"Interpreted {format_list(sorted(split_directories))} as a class or group, not a split."
    )
    return {"": images}, [message] if split_directories else []


def _has_class_directories(split_directory: str, images: list[SourceFile]) -> bool:
    """A directory named train that has only images, or only images/, is a class or unlabeled."""
    labels = {example.label for example in _create_examples(split_directory, images)}
    return bool(labels.difference(("", *_GENERIC_DIRECTORY_NAMES)))


def _create_examples(split_directory: str, images: list[SourceFile]) -> list[Example]:
    # Unzipping train.zip often gives train/train.
    is_nested = all(_get_top_directory(image) in ("", split_directory) for image in images)
    split = find_split_in_name(split_directory)
    examples = []
    for directories, lazy_input in images:
        class_path = "/".join(directories[1:] if is_nested else directories)
        examples.append(Example(lazy_input, unicodedata.normalize("NFC", class_path), split=split))
    return examples


def _unify_class_paths(examples: list[Example]) -> list[Example]:
    """Set the groups, and merge a class that is a/c in one split and a/b/c in another."""
    splits_by_label = defaultdict(set)
    for example in examples:
        splits_by_label[example.label].add(example.split)
    longer_labels = index_by_shortened_path(splits_by_label)
    full_labels = {}
    for label, splits in splits_by_label.items():
        match list(longer_labels[label]):
            case [longer_label] if splits.isdisjoint(splits_by_label[longer_label]):
                full_labels[label] = longer_label
            case _:
                full_labels[label] = label
    unified_examples = []
    for example in examples:
        label = full_labels[example.label]
        unified_examples.append(example._replace(label=label, group=label.rpartition("/")[0]))
    return unified_examples


def _validate_layout(root: Path, examples: list[Example]) -> None:
    path_by_label = {example.label: example.input.name for example in examples}
    if "" in path_by_label:
        raise UserError(
            f"{path_by_label['']} is in no class directory. Put each class's images in a "
            f"subdirectory of {root}, or add a manifest of paths and labels."
        )
    _reject_splits_as_classes(root, list(path_by_label))
    for label, path in path_by_label.items():
        parent = label
        while parent := parent.rpartition("/")[0]:
            if parent in path_by_label:
                raise UserError(
                    f"The directory {parent} contains both directories and images, such as "
                    f"{path_by_label[parent]}, so the class of {path} is ambiguous. "
                    "Keep images only in the innermost directories."
                )


def _reject_splits_as_classes(root: Path, labels: list[str]) -> None:
    """Sibling directories that name different splits are neither classes nor groups."""
    children_by_parent = defaultdict(set)
    for label in labels:
        parts = label.split("/")
        for level, name in enumerate(parts):
            children_by_parent["/".join(parts[:level])].add(name)
    for parent, children in children_by_parent.items():
        are_all_splits = all(map(find_split_in_name, children))  # such as train and public_test
        split_directories = sorted(
            children if are_all_splits else _find_split_directories(children)
        )
        if len(set(map(find_split_in_name, split_directories))) < 2:
            continue
        if parent:
            raise UserError(
                f"The directory {parent} contains splits, and other images are outside it. "
                "Pass that directory alone, or use the layout split/class/image."
            )
        raise UserError(
            f"In {root}, {format_list(split_directories)} are names of splits, not of classes. "
            "Use the layout split/class/image, or add a manifest of paths and labels."
        )
