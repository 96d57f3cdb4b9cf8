"""A message channel between the driver and a worker on the same machine."""

import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, Self

IS_FILE_CHANNEL_SUPPORTED = sys.platform == "linux"  # The worker opens it through /proc.


class FileChannel:
    """An unlinked temporary file that holds one pickled message at a time.

    The two processes alternate between writing and reading. The file stays in the page cache,
    which is faster than Ray's object store (see docs/speed.md). Only the current user can open
    it, and it is freed when both processes exit.
    """

    def __init__(self, file: BinaryIO) -> None:
        """Wrap `file`, which is open for reading and writing."""
        self._file = file

    @classmethod
    def create(cls) -> Self:
        """Create an empty channel."""
        return cls(tempfile.TemporaryFile())

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the channel that another process created, given its `path`."""
        return cls(path.open("r+b"))

    @property
    def path(self) -> Path:
        """The path by which another process can open this channel."""
        return Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def write_message(self, message: object) -> None:
        """Replace the current message with `message`."""
        with self._open_stream("wb") as stream:
            pickle.dump(message, stream, protocol=5)

    def read_message(self) -> Any:
        """Return the current message."""
        with self._open_stream("rb") as stream:
            return pickle.load(stream)

    def close(self) -> None:
        """Close this process's end of the channel."""
        self._file.close()

    def _open_stream(self, mode: str) -> Any:
        # A new stream for each message, because a kept read buffer would return stale bytes.
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), mode, closefd=False)
