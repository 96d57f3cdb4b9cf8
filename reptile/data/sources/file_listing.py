"""Listing of the files in a directory, a zip archive or an object-store prefix."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from reptile.data.imaging.decoding import IMAGE_SUFFIXES, ImageInput
from reptile.data.parallel_reader import LazyInput
from reptile.data.remote_files import list_remote_files
from reptile.data.sources.archives import open_cached_archive, read_archive_member
from reptile.data.sources.base import parse_split_name
from reptile.errors import UserError, format_list

_MAX_IMAGE_BYTES = 1 << 30
_MAX_PATHS_PER_DIRECTORY = 1000  # links without a cycle can still give exponentially many
# Entries that operating systems and tools add. They are skipped without a message.
_IGNORED_NAME_PATTERN = re.compile(
    r"__macosx|thumbs\.db|desktop\.ini|@eadir|~\$.*|\._.*|\.reptile-.*"
    r"|\.(git|svn|venv|cache|appledouble|ipynb_checkpoints|thumbnails|trash.*)",
    re.IGNORECASE,
)
_HIDDEN_NAME_PATTERN = re.compile(r"\.(?!\d)")  # a name such as .22 is a number


class SourceFile(NamedTuple):
    """A file in a directory or archive.

    Attributes:
        directories: The directories from the source's root down to the file.
        input: The file's full path and its content.
    """

    directories: tuple[str, ...]
    input: LazyInput

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the file at `path`, as an entry of the source's root."""
        return cls((), LazyInput(str(path), str(path)))

    @property
    def name(self) -> str:
        """The file name, without directories."""
        return self.input.name.replace("\\", "/").rpartition("/")[2]

    @property
    def is_image(self) -> bool:
        """Whether the suffix is that of an image format."""
        return has_image_suffix(self.input.name)

    def read_bytes(self) -> bytes:
        """Return the file's content."""
        return read_input_bytes(self.input)


class FileListing(NamedTuple):
    """The contents of a directory or archive.

    Attributes:
        images: The image files, in a deterministic order.
        other_files: The remaining files.
        empty_directories: The names of the top-level directories that have no images.
        hidden_images: The paths of hidden images, and of hidden directories that contain images.
    """

    images: list[SourceFile]
    other_files: list[SourceFile]
    empty_directories: list[str]
    hidden_images: list[str]

    def format_messages(self) -> list[str]:
        """Return a message for each kind of entry that was skipped."""
        skipped = {
            "files that are not images": [file.input.name for file in self.other_files],
            "directories with no images": self.empty_directories,
            "images under names that start with a dot": self.hidden_images,
        }
        return [
            f"Skipped {description}: {format_list(names)}."
            for description, names in skipped.items()
            if names
        ]


def has_image_suffix(name: str) -> bool:
    """Return whether a file name or path ends with the suffix of an image format."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def read_input_bytes(lazy_input: LazyInput) -> bytes:
    """Return the undecoded content of an input that is a file or an archive member.

    Raises:
        UserError: If it is unreadable.
    """
    return lazy_input.load(_read_content)


def list_files(root: Path | str, *, exclude: Iterable[Path] = ()) -> FileListing:
    """List a directory or zip archive that must contain images.

    Args:
        root: The directory, which is listed recursively, or the archive. A string is the
            URI of a prefix, with no trailing slash.
        exclude: Directories under `root` that are not entered.

    Returns:
        The files that are not hidden.

    Raises:
        UserError: If `root` does not exist, is unreadable or has no images.
    """
    listing = scan_files(root, exclude=exclude)
    validate_has_images(root, listing)
    return listing


def scan_files(root: Path | str, *, exclude: Iterable[Path] = ()) -> FileListing:
    """Return the same listing as `list_files`, even if it has no images."""
    if isinstance(root, str):
        return _scan_prefix(root)
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    excluded = {Path(os.path.realpath(directory)) for directory in exclude}
    hidden_images: list[str] = []
    if root.is_dir():
        files = _list_directory(root, excluded, hidden_images)
    else:
        files = list(_list_archive(root, hidden_images))
    images = [file for file in files if file.is_image]
    used_directories = _get_top_directories(images)
    empty_directories = sorted(
        path.name
        for path in root.glob("*/")
        if path.name not in used_directories
        and _is_visible(path.name)
        and path.resolve() not in excluded
    )
    other_files = [file for file in files if not file.is_image]
    return FileListing(images, other_files, empty_directories, sorted(set(hidden_images)))


def validate_has_images(root: Path | str, listing: FileListing) -> None:
    """Raise UserError if the listing of `root` has no images."""
    if listing.images:
        return
    if listing.hidden_images:
        raise UserError(
            f"The only images in {root} are hidden: {format_list(listing.hidden_images)}. "
            "Remove the leading dot from those names."
        )
    raise UserError(f"There are no images in {root}.")


def walk_directory(
    root: Path, excluded: Collection[Path] = (), hidden_paths: list[str] | None = None
) -> Iterator[str]:
    """Walk a directory in sorted order, following symbolic links.

    Args:
        root: The directory.
        excluded: Resolved paths of directories that are not entered.
        hidden_paths: If given, receives the paths of the hidden files and directories.

    Yields:
        The path of each visible file.

    Raises:
        UserError: If a directory is unreadable, or links form a cycle.
    """
    # For each pending directory, the resolved paths of the directories that lead to it and its own.
    resolved_chains: dict[str, tuple[Path, ...]] = {str(root): (root.resolve(),)}
    visit_counts: Counter[Path] = Counter()
    for directory, children, names in os.walk(root, onerror=_raise_read_error, followlinks=True):
        chain = resolved_chains.pop(directory)
        visit_counts[chain[-1]] += 1
        if visit_counts[chain[-1]] > _MAX_PATHS_PER_DIRECTORY:
            raise UserError(
                f"Links under {root} lead to {chain[-1]} by more than "
                f"{_MAX_PATHS_PER_DIRECTORY:,} paths. Remove the links."
            )
        if hidden_paths is not None:
            hidden_names = filter(_is_hidden, (*children, *names))
            hidden_paths.extend(os.path.join(directory, name) for name in hidden_names)
        entered_children = []
        for name in sorted(filter(_is_visible, children)):
            path = os.path.join(directory, name)
            target = Path(path).resolve()
            if target in excluded and target != chain[0]:
                continue
            if any(ancestor.is_relative_to(target) for ancestor in chain):
                raise UserError(f"{path} links to {target}, which leads to it. Remove the link.")
            resolved_chains[path] = (*chain, target)
            entered_children.append(name)
        children[:] = entered_children
        yield from (os.path.join(directory, name) for name in sorted(filter(_is_visible, names)))


def _list_directory(root: Path, excluded: set[Path], hidden_images: list[str]) -> list[SourceFile]:
    """List the files under `root`, and the members of the archives directly in it."""
    prefix_length = len(os.path.join(root, ""))
    hidden_paths: list[str] = []
    files = [
        SourceFile(tuple(path[prefix_length:].split(os.sep)[:-1]), LazyInput(path, path))
        for path in walk_directory(root, excluded, hidden_paths)
    ]
    hidden_images.extend(
        path
        for path in hidden_paths
        if _contains_images(path) and Path(path).resolve() not in excluded
    )
    has_unpacked_images = any(file.is_image for file in files)
    for archive in sorted(root.glob("[!.]*.[zZ][iI][pP]")):
        # Beside unpacked images, an archive is probably their backup, unless it is a whole split.
        is_backup = has_unpacked_images and not parse_split_name(archive.stem)
        if is_backup or (root / archive.stem).is_dir():
            continue
        files = [file for file in files if file.input.name != str(archive)]
        for directories, lazy_input in _list_archive(archive, hidden_images):
            if directories[:1] != (archive.stem,):
                directories = (archive.stem, *directories)
            files.append(SourceFile(directories, lazy_input))
    return files


def _list_archive(path: Path, hidden_images: list[str]) -> Iterator[SourceFile]:
    change_time_ns = path.stat().st_ctime_ns
    members = open_cached_archive(path, change_time_ns).infolist()
    for member in sorted(members, key=lambda member: member.filename):
        parts = [part for part in member.filename.replace("\\", "/").split("/") if part != "."]
        *directories, name = parts
        if not name or not _is_entry_visible(str(path), parts, hidden_images):
            continue
        read_member = partial(read_archive_member, path, change_time_ns, member.filename)
        file = SourceFile(tuple(directories), LazyInput(f"{path}/{member.filename}", read_member))
        if file.is_image and member.file_size > _MAX_IMAGE_BYTES:
            raise UserError(f"{file.input.name} unpacks to more than the limit of 1 GiB per image.")
        yield file


def _scan_prefix(prefix: str) -> FileListing:
    """List a prefix as `scan_files` lists a local copy of it, except that it opens no archive."""
    hidden_images: list[str] = []
    files = []
    for path, remote_file in list_remote_files(prefix).items():
        parts = [part for part in path.split("/") if part]
        if _is_entry_visible(prefix, parts, hidden_images):
            files.append(SourceFile(tuple(parts[:-1]), LazyInput(remote_file.uri, remote_file)))
    images = [file for file in files if file.is_image]
    other_files = [file for file in files if not file.is_image]
    empty_directories = sorted(_get_top_directories(other_files) - _get_top_directories(images))
    return FileListing(images, other_files, empty_directories, sorted(set(hidden_images)))


def _get_top_directories(files: Iterable[SourceFile]) -> set[str]:
    return {file.directories[0] for file in files if file.directories}


def _is_entry_visible(root: str, parts: list[str], hidden_images: list[str]) -> bool:
    """Test the components of a path under `root`, and record it if it is a hidden image."""
    if any(map(_is_ignored, parts)):
        return False
    hidden_levels = [level for level, part in enumerate(parts) if _is_hidden(part)]
    if hidden_levels and has_image_suffix(parts[-1]):
        hidden_images.append("/".join([root, *parts[: hidden_levels[0] + 1]]))
    return not hidden_levels


def _contains_images(path: str) -> bool:
    """Return whether `path` is an image, or a directory with one. Links are not followed."""
    names = (name for _, _, names in os.walk(path) for name in names)
    return has_image_suffix(path) or any(map(has_image_suffix, names))


def _read_content(content: ImageInput) -> bytes:
    try:
        return content if isinstance(content, bytes) else Path(str(content)).read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from error


def _raise_read_error(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_ignored(name: str) -> bool:
    return bool(_IGNORED_NAME_PATTERN.fullmatch(name))


def _is_hidden(name: str) -> bool:
    return bool(_HIDDEN_NAME_PATTERN.match(name)) and not _is_ignored(name)


def _is_visible(name: str) -> bool:
    return not _HIDDEN_NAME_PATTERN.match(name) and not _is_ignored(name)
