"""The guard under every writer: no output replaces its input, or a file of another kind."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from reptile.errors import UserError
from reptile.system.files import AnyPath, PathLike, resolve_path, translate_write_errors
from reptile.system.hdf5 import read_file_kind
from reptile.system.locking import LockHeldError, lock_directory, lock_file

REPORT_MARKER = b'<meta name="generator" content="reptile">'
_DIRECTORY_KINDS_BY_FILE = {"saved_model.pb": "SavedModel", "ink.py": "preprocessing package"}

_reserved_paths: ContextVar[tuple[str, ...]] = ContextVar("reserved_paths", default=())


def check_output_path(
    path: AnyPath, kind: str, *, overwrite: bool, inputs: Iterable[PathLike] = ()
) -> None:
    """Check that an output can be written without losing anything.

    Args:
        path: Where the output will be written.
        kind: The kind of output, such as "store", "classifier" or "report".
        overwrite: Whether an existing output of the same kind may be replaced.
        inputs: The command's inputs.

    Raises:
        UserError: If `path` is or contains an input, holds another kind of file, or exists
            and `overwrite` is false.
    """
    if not path.exists():
        return
    if any(_is_within(resolve_path(input_path), path) for input_path in inputs):
        raise UserError(f"The output {path} is an input, or contains one. Choose another path.")
    existing_kind = _detect_kind(path)
    if existing_kind not in (kind, "corrupt", "empty"):
        raise UserError(
            f"{path} is {_add_article(existing_kind)}, not {_add_article(kind)}. "
            "Choose another output path."
        )
    if not overwrite:
        raise UserError(f"{path} exists. Use --force to replace it.")


@contextmanager
def reserve_output_path(
    path: AnyPath, kind: str, *, overwrite: bool, inputs: Iterable[PathLike] = ()
) -> Iterator[None]:
    """Lock an output for the block, and check it as `check_output_path` does.

    The lock is re-entrant, so a command can reserve the output that a method then saves.

    Raises:
        UserError: If another process or thread has reserved `path`, or the check fails.
    """
    key = str(path.resolve())
    with ExitStack() as stack:
        if key not in _reserved_paths.get():
            try:
                _acquire_output_lock(path, stack)
            except LockHeldError:
                raise UserError(
                    f"Another process is writing {path}. Wait for it, or choose another output."
                ) from None
            stack.enter_context(_reserved_paths.set((*_reserved_paths.get(), key)))
        check_output_path(path, kind, overwrite=overwrite, inputs=inputs)
        yield


def _acquire_output_lock(path: AnyPath, stack: ExitStack) -> None:
    """Lock a hidden sibling of `path`. Closing `stack` releases and deletes it."""
    lock_path = path.parent / f".{path.name}.lock"
    if isinstance(lock_path, Path):
        with translate_write_errors(path):
            stack.enter_context(lock_file(lock_path))
        stack.callback(_delete_lock, lock_path)  # while held, so that no waiter takes it meanwhile
    else:
        after_release = stack.enter_context(ExitStack())  # the release rewrites the lease
        stack.enter_context(lock_directory(lock_path))
        after_release.callback(_delete_lock, lock_path)


def _delete_lock(lock_path: AnyPath) -> None:
    with suppress(OSError):  # a leftover lock that nobody holds does no harm
        if isinstance(lock_path, Path):
            lock_path.unlink()
        else:
            lock_path.fs.rm(lock_path.path, recursive=True)


def _is_within(path: AnyPath, ancestor: AnyPath) -> bool:
    return f"{path.resolve()}/".startswith(f"{ancestor.resolve()}/")


def _detect_kind(path: AnyPath) -> str:
    if path.is_dir():
        kinds = (kind for name, kind in _DIRECTORY_KINDS_BY_FILE.items() if (path / name).exists())
        return next(kinds, "directory")
    with path.open("rb") as file:
        signature = file.read(8)
        if signature.startswith(b"PK") and zipfile.is_zipfile(file):
            is_keras = "model.weights.h5" in zipfile.ZipFile(file).namelist()
            return "Keras model" if is_keras else "zip archive"
    if signature.startswith(b"\x89HDF"):
        return read_file_kind(path)
    if signature.startswith(b"\x89PNG"):
        return "PNG image"
    if signature[4:] == b"TFL3":
        return "LiteRT model"
    if signature == b"<!doctyp" and REPORT_MARKER in path.read_bytes()[:300]:
        return "report"
    return "file of another kind" if signature else "empty"


def _add_article(kind: str) -> str:
    return "a file of saved episodes" if kind == "episodes" else f"a {kind}"
