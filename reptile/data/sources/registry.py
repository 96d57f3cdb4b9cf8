"""Selection of the loader for a data source, and the identity of a source for caching."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reptile.data.imaging.decoding import IMAGE_SUFFIXES
from reptile.data.remote_files import list_remote_files
from reptile.data.sources.archives import close_cached_archives
from reptile.data.sources.arrays import load_arrays, load_npz, unmap_arrays
from reptile.data.sources.base import INFERRED_COLUMNS, DataSource, ManifestColumns, Source
from reptile.data.sources.file_listing import SourceFile, walk_directory
from reptile.data.sources.image_directory import load_image_directory
from reptile.data.sources.manifest.embedded_images import has_embedded_images, load_embedded_images
from reptile.data.sources.manifest.formats import MANIFEST_SUFFIXES
from reptile.data.sources.manifest.loading import load_manifest
from reptile.data.sources.synthetic import SCRIBBLES_NAME, SINES_NAME, load_scribbles
from reptile.data.sources.tfds import assign_omniglot_validation_split, load_tfds
from reptile.errors import UserError
from reptile.system.files import is_uri

SOURCE_FILE_SUFFIXES = (".zip", ".npz", *MANIFEST_SUFFIXES)

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_BUILTIN_NAMES = {"omniglot": "omniglot", "scribbles": SCRIBBLES_NAME, "sines": SINES_NAME}


def open_source(
    source: DataSource, temporary_directory: Path, columns: ManifestColumns = INFERRED_COLUMNS
) -> Source:
    """List the labeled examples of a classification source.

    Args:
        source: A directory, zip archive, manifest, .npz file, object-store prefix, dataset name
            or (inputs, labels).
        temporary_directory: Receives files that must be extracted; see `create_source_directory`.
        columns: The user's choice of a manifest's columns.

    Returns:
        A source that is readable while `temporary_directory` exists.

    Raises:
        UserError: If the source does not exist, or its labels are missing or ambiguous.
    """
    if isinstance(source, tuple | list):
        return load_arrays(source)
    assert isinstance(source, str | Path)
    if source == "scribbles":
        return load_scribbles()
    if is_named_source(source):
        dataset = load_tfds(get_source_name(source), temporary_directory)
        return assign_omniglot_validation_split(dataset)
    if is_uri(source):
        directory = load_image_directory(
            str(parse_source_path(source)), temporary_directory, columns
        )
        return assign_omniglot_validation_split(directory)
    path = _resolve_existing_path(source)
    if path.suffix.lower() == ".npz":
        return load_npz(path, temporary_directory)
    if _is_manifest_file(path):
        return load_manifest(path, columns)
    if path.suffix.lower() == ".parquet" and path.is_file():
        file = SourceFile.from_path(path)
        examples, messages = load_embedded_images([file], temporary_directory, columns)
        return Source(path.name, examples, f"{path.parent}{os.sep}", messages=tuple(messages))
    directory = load_image_directory(path, temporary_directory, columns)
    return assign_omniglot_validation_split(directory)


@contextmanager
def create_source_directory(parent: Path | None = None) -> Iterator[Path]:
    """Create a temporary directory for `open_source`, and delete it on exit.

    Args:
        parent: Where to create it. None means the system's temporary directory.

    Yields:
        The directory.
    """
    with tempfile.TemporaryDirectory(prefix=".reptile-", dir=parent) as directory:
        try:
            yield Path(directory)
        finally:
            close_source_files()


def close_source_files() -> None:
    """Release the cached archives and memory maps, because Windows cannot delete open files.

    A source that is still in use, such as by another thread, opens its files again.
    """
    close_cached_archives()
    unmap_arrays()


def parse_source_path(path: str | Path) -> str | Path:
    """Return a URI without its trailing slash, or else a `Path`, which is never a dataset name."""
    return str(path).rstrip("/") if is_uri(path) else Path(path)


def is_named_source(source: str | Path) -> bool:
    """Return whether `source` is a dataset name. A `Path` never is."""
    return isinstance(source, str) and (source in _BUILTIN_NAMES or source.startswith("tfds:"))


def get_source_name(source: str | Path) -> str:
    """Return the name that the store of `source` records."""
    if is_named_source(source):
        return _BUILTIN_NAMES.get(str(source), str(source).removeprefix("tfds:"))
    path = parse_source_path(source)
    return path.rpartition("/")[2] if isinstance(path, str) else path.resolve().name


def get_source_id(source: str | Path) -> str:
    """Return a string that is the same for all paths to `source`.

    Raises:
        UserError: If the source does not exist.
    """
    if is_named_source(source):
        return f"{get_source_name(source)} {os.environ.get('TFDS_DATA_DIR', '')}"
    if is_uri(source):
        return str(parse_source_path(source))
    return str(_resolve_existing_path(source).resolve())


def compute_source_stamp(
    source: str | Path, *, is_image_source: bool, columns: ManifestColumns = INFERRED_COLUMNS
) -> str:
    """Hash the sizes and timestamps of a source's files, to detect changes without reading them.

    Args:
        source: A path, an object-store prefix or a dataset name.
        is_image_source: Whether a table is a manifest, whose images are included.
        columns: The user's choice of a manifest's columns.

    Returns:
        A hexadecimal digest, or "" for a dataset name.

    Raises:
        UserError: If the source does not exist, or is an invalid manifest.
    """
    if is_named_source(source):
        return ""
    if is_uri(source):
        files = list_remote_files(get_source_id(source))
        return hashlib.sha256(ascii(files).encode()).hexdigest()
    root = _resolve_existing_path(source).resolve()
    paths = list(walk_directory(root)) if root.is_dir() else [str(root)]
    if is_image_source and _is_manifest_file(root):
        paths += [example.input.name for example in load_manifest(root, columns).examples]
    suffixes = (*SOURCE_FILE_SUFFIXES, *IMAGE_SUFFIXES)
    digest = hashlib.sha256()
    for path in paths:
        if path == str(root) or path.lower().endswith(suffixes):
            with suppress(OSError):  # a broken link, which the build reports
                status = os.stat(path)
                metadata = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                digest.update(ascii(metadata).encode())
    return digest.hexdigest()


def compute_code_stamp() -> str:
    """Hash the whole library: a build also runs its configuration, HDF5 and encoder code."""
    module_paths = sorted(_PACKAGE_DIRECTORY.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in module_paths)).hexdigest()


def _is_manifest_file(path: Path) -> bool:
    """Return whether `path` is a table that refers to image files."""
    is_table = path.suffix.lower() in MANIFEST_SUFFIXES and path.is_file()
    return is_table and not has_embedded_images(path)


def _resolve_existing_path(source: str | Path) -> Path:
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise UserError(
            f"{source} does not exist. Pass a directory, a zip archive, a table, an .npz file, "
            "omniglot, scribbles, sines or tfds:NAME."
        )
    return path
