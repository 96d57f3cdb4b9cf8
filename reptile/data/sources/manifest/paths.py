"""Resolution of a manifest's cells to image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from urllib.parse import unquote

from reptile.data.sources.base import find_split_in_name
from reptile.data.sources.file_listing import SourceFile, has_image_suffix

type PathParts = tuple[str, ...]

# Label Studio renames an uploaded file, and serves a local file through a query parameter.
_UPLOAD_PATTERN = re.compile(r"(?:^|/)upload/\d+/(?P<stored_name>[0-9a-f]{8}-(?P<name>[^/]+))$")
_LOCAL_FILE_PATTERN = re.compile(r"/data/local-files/\?d=(?P<path>.+)")


class PathResolver:
    """An index of images by the ways in which a manifest may refer to them.

    A cell may be a path relative to the manifest, the end of a path, an absolute path from
    another machine, a URL, or a path that Label Studio exports. The suffix is optional.
    """

    def __init__(self, images: Iterable[SourceFile]) -> None:
        """Index `images`, whose directories are relative to the source's root."""
        self._by_path: dict[PathParts, list[SourceFile]] = defaultdict(list)
        self._by_path_end: dict[PathParts, list[SourceFile]] = defaultdict(list)
        self._images = list(images)
        for image in self._images:
            *directories, file_name = split_path("/".join((*image.directories, image.name)))
            for name in (file_name, os.path.splitext(file_name)[0]):
                self._by_path[(*directories, name)].append(image)
                for start in range(len(directories) + 1):
                    self._by_path_end[(*directories[start:], name)].append(image)

    def find_candidates(self, cell: str, manifest_file: SourceFile) -> Sequence[SourceFile]:
        """Find the images that a cell may refer to.

        Args:
            cell: The text of the cell.
            manifest_file: The manifest, to whose directory paths are relative.

        Returns:
            The images of the most specific match, or none.
        """
        if upload := _UPLOAD_PATTERN.search(cell):
            stored_images = self._by_path_end.get(split_path(upload["stored_name"]))
            return stored_images or self._find_uploaded_images(unquote(upload["name"]))
        if local_file := _LOCAL_FILE_PATTERN.search(cell):
            return self._find_by_path(unquote(local_file["path"]), manifest_file)
        images = self._find_by_path(cell, manifest_file)
        if not images and "://" in cell:
            return self._find_by_path(unquote(cell.partition("?")[0]), manifest_file)
        return images

    def resolve_row(
        self, row: Sequence[str], path_column: int, manifest_file: SourceFile
    ) -> Sequence[SourceFile]:
        """Find a row's image, using its other cells to choose among files of the same name.

        Args:
            row: The cells. One may name the image's directory.
            path_column: The index of the cell that refers to the image.
            manifest_file: The manifest. Its name may give the image's split.

        Returns:
            One image; none if it is missing; several if the row is ambiguous.
        """
        images = self.find_candidates(row[path_column], manifest_file)
        if len(images) > 1:
            path = split_path(row[path_column])
            for cell in row:
                images = self._by_path_end.get((*split_path(cell), *path)) or images
        if len(images) > 1 and (split := find_split_in_name(manifest_file.name)):
            images_in_split = [
                image for image in images if split in map(find_split_in_name, image.directories)
            ]
            return images_in_split or images
        return images

    def _find_by_path(self, text: str, manifest_file: SourceFile) -> Sequence[SourceFile]:
        path = split_path(text)
        directory = split_path("/".join(manifest_file.directories))
        if images := self._by_path.get((*directory, *path)) or self._by_path_end.get(path):
            return images
        for start in range(1, len(path)):
            if images := self._by_path.get((*directory, *path[start:])):
                return images
        return []

    def _find_uploaded_images(self, name: str) -> Sequence[SourceFile]:
        return self._by_upload_name.get(_sanitize_upload_name(name), [])

    @cached_property
    def _by_upload_name(self) -> dict[str, list[SourceFile]]:
        images_by_name = defaultdict(list)
        for image in self._images:
            images_by_name[_sanitize_upload_name(image.name)].append(image)
        return images_by_name


def split_path(path: str) -> PathParts:
    """Split a POSIX or Windows path, normalizing its Unicode and the case of an image suffix."""
    if has_image_suffix(path):
        stem, suffix = os.path.splitext(path)
        path = stem + suffix.lower()
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path))
    return tuple(part for part in parts if part not in ("", "."))


def _sanitize_upload_name(name: str) -> str:
    """Apply Django's `get_valid_filename`, as Label Studio does to an uploaded file."""
    return re.sub(r"[^-\w.]", "", "".join(split_path(name)).replace(" ", "_"))
