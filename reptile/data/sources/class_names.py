"""Alignment of a source's class names with those of an earlier source.

A class is named by its path without the prefix that all classes share. One class can therefore
have different names in two sources.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from reptile.data.sources.base import Source, find_split_in_name
from reptile.errors import UserError, format_list

type _NameMatches = list[tuple[str, str]]  # (a new path, a known name that it may denote)


class MergedClassNames(NamedTuple):
    """The class names of a classifier after a source is added to it.

    Attributes:
        source: The added source, relabeled.
        renamed_classes: The new name of each known class whose name changes.
        common_prefix: The directories that are still omitted from all class names.
    """

    source: Source
    renamed_classes: dict[str, str]
    common_prefix: tuple[str, ...]


def get_group_prefix(source: Source) -> tuple[str, ...]:
    """Return the directories of `source.common_prefix` that may name a group of classes.

    An archive's own directory and a split's directory do not.
    """
    archive_stem = Path(source.name).stem
    return tuple(
        directory
        for directory in source.common_prefix or ()
        if directory != archive_stem and not find_split_in_name(directory)
    )


def merge_class_names(
    source: Source, known_names: Iterable[object], known_prefix: Sequence[str]
) -> MergedClassNames:
    """Name the classes of a source that is added to a classifier.

    If the known classes were in Tomato/ and the new ones are in Potato/, both directories become
    part of the names, as they would in a single source. Otherwise the known names do not change.

    Args:
        source: The source to add.
        known_names: The classifier's classes.
        known_prefix: The result of `get_group_prefix` for the classifier's source, or the
            `common_prefix` of the previous merge.

    Returns:
        The relabeled source, and the changes to the known classes.

    Raises:
        UserError: If it is ambiguous whether a new class is a known one.
    """
    names = {str(name) for name in known_names}
    known_prefix = tuple(known_prefix)
    if source.common_prefix is None:
        return MergedClassNames(source, {}, known_prefix)
    prefix = get_group_prefix(source)
    paths = {example.label: (*prefix, *example.label.split("/")) for example in source.examples}
    known_level = _find_known_level(list(paths.values()), prefix, names, known_prefix)
    # Restore the prefixes from the outermost level at which the two sources differ.
    for restored_count in range(min(len(known_prefix), known_level), 0, -1):
        level = known_level - restored_count
        directories = {path[level] for path in paths.values()}
        if directories != {known_prefix[-restored_count]}:
            start = min(level, len(prefix))
            new_names = {label: "/".join(path[start:]) for label, path in paths.items()}
            return _restore_prefix(source, new_names, names, known_prefix, restored_count)
    return MergedClassNames(align_class_names(source, names), {}, known_prefix)


def align_class_names(source: Source, known_names: Iterable[object]) -> Source:
    """Relabel a source so that classes that are already known have their known names.

    Args:
        source: The source. It is unchanged unless its labels are paths.
        known_names: The classes of the earlier source.

    Returns:
        The relabeled source, with messages that describe the changes.

    Raises:
        UserError: If it is ambiguous whether a new class is a known one.
    """
    names = {str(name) for name in known_names}
    if source.common_prefix is None or not names:
        return source
    labels = {example.label for example in source.examples}
    groups, messages = _select_groups(source, labels, names)
    paths = {label: "/".join([*groups, label]) for label in labels}
    matches = _match_across_one_level(set(paths.values()), names)
    if not _is_one_to_one(matches):
        raise _create_ambiguity_error(source, matches)
    if matches:
        descriptions = [f"{path} as {name}" for path, name in matches]
        messages.append(f"Interpreted {format_list(descriptions)}.")
    matched_names = dict(matches)
    new_names = {label: matched_names.get(path, path) for label, path in paths.items()}
    return _relabel_source(source, new_names, messages)


def index_by_shortened_path(paths: Iterable[str]) -> dict[str, set[str]]:
    """Index class paths by each path that omits one of their groups, such as a/b/c by a/c.

    Args:
        paths: Class names, with "/" between directories.

    Returns:
        The full paths for each shortened path. A missing key gives an empty set.
    """
    full_paths = defaultdict(set)
    for path in paths:
        parts = path.split("/")
        for level in range(len(parts) - 1):
            full_paths["/".join(parts[:level] + parts[level + 1 :])].add(path)
    return full_paths


def _find_known_level(
    paths: list[tuple[str, ...]],
    prefix: tuple[str, ...],
    known_names: set[str],
    known_prefix: tuple[str, ...],
) -> int:
    """Return the index in the new `paths` that corresponds to the start of the known names."""
    if known_prefix and known_prefix[-1] in prefix:
        return prefix.index(known_prefix[-1]) + 1
    known_groups = _get_top_groups(known_names)
    min_length = min(map(len, paths))
    for level in range(min_length - 1):
        if any(path[level] in known_groups for path in paths):
            return level
    return min_length - min(name.count("/") + 1 for name in known_names)


def _restore_prefix(
    source: Source,
    new_names: Mapping[str, str],
    known_names: set[str],
    known_prefix: tuple[str, ...],
    restored_count: int,
) -> MergedClassNames:
    """Prepend the innermost `restored_count` directories of `known_prefix` to the known names."""
    group = "/".join(known_prefix[-restored_count:])
    renamed_classes = {name: f"{group}/{name}" for name in sorted(known_names)}
    message = (
        f"Renamed the existing classes to {format_list(list(renamed_classes.values()))}, because "
        f"{source.name} has classes outside {group}. To merge classes of equal names instead, "
        "pass the directory that directly contains them."
    )
    source = _relabel_source(source, new_names, [message])
    return MergedClassNames(source, renamed_classes, known_prefix[:-restored_count])


def _relabel_source(source: Source, new_names: Mapping[str, str], messages: list[str]) -> Source:
    examples = [example._replace(label=new_names[example.label]) for example in source.examples]
    return replace(source, examples=examples, messages=(*source.messages, *messages))


def _get_top_groups(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _select_groups(
    source: Source, labels: set[str], known_names: set[str]
) -> tuple[list[str], list[str]]:
    """Return the directories of the common prefix that belong in the names, and messages."""
    known_groups = _get_top_groups(known_names)
    prefix = source.common_prefix or ()
    if groups := list(dropwhile(lambda directory: directory not in known_groups, prefix)):
        return groups, []
    candidates = list(get_group_prefix(source))
    if not candidates:
        return [], []
    matches = _match_across_one_level(labels, known_names)
    if matches and _is_one_to_one(matches):  # Juice/Apple, or photos/Apple, beside Fruit/Apple
        raise _create_ambiguity_error(source, matches)
    known_depth = min(name.count("/") for name in known_names)
    missing_levels = known_depth - min(label.count("/") for label in labels)
    innermost = candidates[-1]
    if missing_levels > 0:
        message = f"Interpreted the directory {innermost} as a new group of classes."
        return candidates[-missing_levels:], [message]
    return [], [f"The directory {innermost} contains every class, so class names omit it."]


def _match_across_one_level(paths: set[str], known_names: set[str]) -> _NameMatches:
    """Match new paths to absent known names that differ from them by one group."""
    new_paths = paths - known_names
    absent_names = known_names - paths
    longer_names = index_by_shortened_path(absent_names)
    longer_paths = index_by_shortened_path(new_paths)
    matches = [(path, name) for path in new_paths for name in longer_names[path]]
    matches += [(path, name) for name in absent_names for path in longer_paths[name]]
    return sorted(matches)


def _is_one_to_one(matches: _NameMatches) -> bool:
    return all(len(set(side)) == len(matches) for side in zip(*matches, strict=True))


def _create_ambiguity_error(source: Source, matches: _NameMatches) -> UserError:
    descriptions = [f"{path} may be {name}" for path, name in matches]
    return UserError(
        f"In {source.name}, {format_list(descriptions)}. "
        "Move each existing class to the path of its existing name, and rename each new class."
    )
