"""Local paths and object-store URIs behind one interface, with atomic writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import platformdirs

from reptile.errors import RunError, UserError

if TYPE_CHECKING:
    from upath import UPath

type AnyPath = Path | UPath
type PathLike = str | Path | UPath


def is_uri(path: object) -> bool:
    """Return whether `path` is a URI such as s3://bucket/key, as opposed to a local path."""
    return "://" in str(path)


def resolve_path(path: PathLike) -> AnyPath:
    """Convert `path` to a `Path` if it is local, or to an fsspec-backed `UPath` if it is a URI.

    Raises:
        UserError: If the object store cannot be reached.
    """
    if not is_uri(path):
        return Path(str(path)).expanduser()
    from upath import UPath

    with translate_remote_errors(path):
        # Another process may write there at any time, so listings must not be cached.
        remote_path = UPath(str(path), use_listings_cache=False)
        remote_path.exists()  # fails early if there are no credentials or no network
    return Path(remote_path.path) if remote_path.protocol == "file" else remote_path


def get_cache_path(name: str) -> Path:
    """Return the path of the cache directory `name`, which may be missing or read-only."""
    return Path(os.environ.get("REPTILE_CACHE") or platformdirs.user_cache_dir("reptile"), name)


def get_cache_directory(name: str) -> Path:
    """Return the cache directory `name`, creating it if necessary.

    Raises:
        UserError: If it is not writable.
    """
    directory = get_cache_path(name)
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise UserError(
            f"Cannot write to the cache {directory}. Set REPTILE_CACHE to a writable directory."
        )
    return directory


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file beside `path`, and rename it to `path` if the block succeeds.

    Raises:
        UserError: If the file cannot be written.
    """
    temporary_path = path.parent / f".{path.name}.{secrets.token_hex(4)}.partial"
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_file(path: AnyPath, content: bytes) -> None:
    """Write `content` to `path` atomically.

    Raises:
        UserError: If the file cannot be written.
    """
    if isinstance(path, Path):
        with open_atomic(path) as file:
            file.write(content)
    else:
        with translate_remote_errors(path):  # object stores publish only complete uploads
            path.write_bytes(content)


def append_missing_bytes(path: AnyPath, content: bytes) -> None:
    """Extend `path`, which holds a prefix of `content`, without disturbing a reader of it.

    Raises:
        UserError: If the file cannot be written.
    """
    if isinstance(path, Path):
        with translate_write_errors(path), path.open("ab") as file:
            file.write(content[file.tell() :])
    else:
        write_file(path, content)


@contextmanager
def translate_write_errors(path: AnyPath) -> Iterator[None]:
    """Turn an OSError in the block, such as a full disk, into a UserError that names `path`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"Cannot write {path}: {reason}. Nothing was overwritten.") from error


@contextmanager
def translate_remote_errors(path: PathLike) -> Iterator[None]:
    """Turn a failure to reach an object store into a UserError that names `path`."""
    try:
        yield
    except UserError, RunError:
        raise
    except ImportError as error:
        raise UserError(f'{path} needs the "cloud" extra: pip install ".[cloud]"') from error
    except Exception as error:  # each cloud's client has its own errors for keys and networks
        raise UserError(f"Cannot reach {path}: {error}") from error
