"""Exclusive access to a directory: a file lock on a local disk, a lease on an object store."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from reptile.errors import RunError, UserError
from reptile.system.files import AnyPath, translate_remote_errors

LEASE_SECONDS = 60


class LockHeldError(UserError):
    """Another process holds the lock."""


def lock_directory(directory: AnyPath) -> AbstractContextManager[Callable[[], None]]:
    """Hold `directory` exclusively for the duration of a `with` block.

    Returns:
        A context manager. It yields a function to call before each write, which raises
        RunError if the lock has been lost.

    Raises:
        LockHeldError: On entry, if another process holds the directory.
    """
    if isinstance(directory, Path):
        return _hold_file_lock(directory)
    return _hold_lease(directory)


def is_directory_locked(directory: AnyPath) -> bool:
    """Return whether a process holds `directory` now."""
    if not isinstance(directory, Path):
        leases = _list_leases(directory)
        return bool(leases) and not _is_expired(leases[-1])
    if not directory.is_dir():
        return False
    try:
        with _hold_file_lock(directory):
            return False
    except LockHeldError:
        return True


def lock_file(path: Path) -> AbstractContextManager[object]:
    """Acquire the lock file at `path` without waiting, and return a context that releases it.

    Raises:
        LockHeldError: If another process holds it.
    """
    from filelock import FileLock, Timeout  # slow to import, and `predict` rarely locks

    try:
        return FileLock(path, blocking=False).acquire()
    except Timeout:
        raise LockHeldError(
            f"Another driver is writing {path.parent}. Stop it, or choose another --out."
        ) from None


@contextmanager
def _hold_file_lock(directory: Path) -> Iterator[Callable[[], None]]:
    with lock_file(directory / ".lock"):
        yield lambda: None  # a file lock lasts as long as its process


@contextmanager
def _hold_lease(directory: AnyPath) -> Iterator[Callable[[], None]]:
    """Object stores have no locks that end with their holder, so a lease must be renewed.

    Each holder creates a file numbered one past the last, and the highest number holds the
    directory. Only one process can create a given file, so only one can take over.
    """
    with translate_remote_errors(directory):
        lease = _acquire_lease(directory)
    released = threading.Event()

    def verify_lease() -> None:
        with translate_remote_errors(directory):
            is_current = _is_latest_lease(directory, lease)
        if not is_current:
            raise RunError(f"Another driver has taken over {directory}; this one has stopped.")

    def try_update_lease(renewal_time: float) -> None:
        # A lost connection may recover, and `verify_lease` reports one that does not.
        with suppress(UserError), translate_remote_errors(directory):
            _write_lease(lease, "wb", renewal_time)

    def renew_until_released() -> None:
        while not released.wait(LEASE_SECONDS / 4):
            try_update_lease(time.time())

    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        yield verify_lease
    finally:
        released.set()
        renewal_thread.join()
        try_update_lease(0)  # expired rather than deleted, so that the numbers never restart


def _acquire_lease(directory: AnyPath) -> AnyPath:
    held_error = LockHeldError(
        f"Another driver is writing {directory}. If it has died, retry in {LEASE_SECONDS} s."
    )
    old_leases = _list_leases(directory)
    if old_leases and not _is_expired(old_leases[-1]):
        raise held_error
    number = int(old_leases[-1].stem) + 1 if old_leases else 1
    lease = directory / "leases" / f"{number:09}.json"
    try:
        _write_lease(lease, "xb", time.time())
    except OSError as error:
        if _is_write_conflict(error):
            raise held_error from None
        raise
    # The number may have been free only because its lease was superseded and deleted.
    if not _is_latest_lease(directory, lease):
        raise held_error
    for old_lease in old_leases:
        old_lease.unlink(missing_ok=True)
    return lease


def _is_write_conflict(error: OSError) -> bool:
    """S3 answers a conditional write with 412 if the key exists, and 409 if it is being written."""
    response = getattr(error.__cause__, "response", None) or {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return isinstance(error, FileExistsError) or status == 409


def _write_lease(lease: AnyPath, mode: str, renewal_time: float) -> None:
    holder = {"host": _get_process_table_id(), "pid": os.getpid(), "renewed": renewal_time}
    with lease.open(mode) as file:
        file.write(json.dumps(holder).encode())


def _is_latest_lease(directory: AnyPath, lease: AnyPath) -> bool:
    # A listing, unlike a read, cannot collide with a renewal.
    return [latest.name for latest in _list_leases(directory)[-1:]] == [lease.name]


def _list_leases(directory: AnyPath) -> list[AnyPath]:
    return sorted((directory / "leases").glob("*.json"), key=lambda lease: lease.name)


def _is_expired(lease: Any) -> bool:
    try:
        holder = json.loads(lease.fs.cat_file(lease.path))  # one request, so never half renewed
    except FileNotFoundError:  # its successor has just deleted it
        return False
    is_visible = holder["host"] == _get_process_table_id()
    has_exited = is_visible and not psutil.pid_exists(holder["pid"])
    return bool(has_exited or time.time() - holder["renewed"] > LEASE_SECONDS)


def _get_process_table_id() -> str:
    """Containers can share a hostname but not process IDs, so Linux adds its PID namespace."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()
    return f"{socket.gethostname()} {boot_id} {namespace}"
