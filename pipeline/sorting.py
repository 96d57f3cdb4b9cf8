"""`predict --sort-into`: copying queries into one directory per class, under portable names."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.file_listing import SourceFile
from reptile.errors import UserError
from reptile.system.files import translate_write_errors, write_file

if TYPE_CHECKING:
    from reptile.inference.prediction import Prediction

REJECTED_DIRECTORY = "none of these"

_LOCK_FILE = ".reptile.lock"
_UNPORTABLE_CHARACTERS = re.compile(r"""[/\\:*?"<>|\x00-\x1f\x7f\ud800-\udfff]|^[. ]|[. ]$""")
# File systems allow 255 bytes in a name; the rest is for a counter and a temporary suffix.
_MAX_STEM_BYTES = 200
_MAX_SUFFIX_LENGTH = 19


class PredictionSorter:
    """Copies queries into class directories. It never overwrites a file or writes outside."""

    def __init__(self, output_directory: Path, classes: Sequence[object]) -> None:
        """Create the output directory.

        Args:
            output_directory: Parent of the class directories.
            classes: Every label that a prediction can have.

        Raises:
            UserError: If the directory cannot be created.
        """
        from filelock import FileLock  # slow to import, and `predict` rarely sorts

        with translate_write_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory = output_directory.resolve()
        # Keeps another process from taking a name between the existence check and the rename.
        self._lock = FileLock(self._output_directory / _LOCK_FILE)
        self._directory_names = assign_directory_names(classes)
        # Each search resumes where it stopped, so n queries with one name cost O(n), not O(n²).
        self._candidate_names: dict[Path, Iterator[str]] = {}

    def copy_query(self, query: LazyInput, prediction: Prediction) -> None:
        """Copy a query atomically, unless it or a copy of it is already in its class directory.

        Args:
            query: The image file.
            prediction: Selects the class directory, or `REJECTED_DIRECTORY` if it is no match.

        Raises:
            UserError: If the class directory is a symbolic link, or the copy cannot be written.
        """
        name = self._directory_names[prediction.label] if prediction.match else REJECTED_DIRECTORY
        directory = self._output_directory / name
        if directory.is_symlink():
            raise UserError(
                f"{directory} is a symbolic link, which may point outside "
                f"{self._output_directory}. Remove it."
            )
        if Path(query.name).parent.resolve() == directory:
            return
        file = SourceFile((), query)
        content = file.read_bytes()
        file_name = Path(file.name).name
        candidates = self._candidate_names.setdefault(
            directory / file_name, generate_file_names(file_name)
        )
        with translate_write_errors(directory), self._lock:
            directory.mkdir(exist_ok=True)
            for candidate in candidates:
                if _ensure_copy(directory / candidate, content):
                    return


def assign_directory_names(classes: Sequence[object]) -> dict[object, str]:
    """Map each class to a portable directory name that is unique, even ignoring case."""
    directory_names = {}
    used_names = {REJECTED_DIRECTORY}
    for label in classes:
        candidates = _generate_numbered_names(_sanitize_name(str(label)), "")
        directory_names[label] = reserve_unused_name(candidates, used_names)
    return directory_names


def reserve_unused_name(candidates: Iterator[str], used_names: set[str]) -> str:
    """Return the first candidate that is unused on a case-insensitive file system.

    Args:
        candidates: An endless sequence of names.
        used_names: Case-folded names. The result is added to it.
    """
    name = next(name for name in candidates if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name


def generate_file_names(file_name: str) -> Iterator[str]:
    """Yield a portable form of `file_name`, then `stem (2).suffix`, `stem (3).suffix`, etc."""
    path = Path(file_name)
    # The placeholder stem keeps the suffix's dot from being replaced as a leading dot.
    suffix = _sanitize_name(f"x{path.suffix}").removeprefix("x")[:_MAX_SUFFIX_LENGTH]
    return _generate_numbered_names(_sanitize_name(path.stem), suffix)


def _ensure_copy(path: Path, content: bytes) -> bool:
    """Write `content` if `path` does not exist, and return whether `path` now contains it."""
    if path.exists(follow_symlinks=False):
        return path.is_file() and path.read_bytes() == content
    write_file(path, content)
    return True


def _sanitize_name(name: str) -> str:
    encoded_name = _UNPORTABLE_CHARACTERS.sub("_", name).encode()
    return encoded_name[:_MAX_STEM_BYTES].decode(errors="ignore") or "_"


def _generate_numbered_names(stem: str, suffix: str) -> Iterator[str]:
    yield stem + suffix
    for number in count(2):
        yield f"{stem} ({number}){suffix}"
