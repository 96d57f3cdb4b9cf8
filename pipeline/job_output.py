"""What a submitted stage and its client agree on: the job's directory and its output's encoding.

Ray merges a job's standard output and standard error in one log. In ENCODED_MODE the output is
therefore written as marked lines of Base64, which the client separates again.
"""

import base64
import io
import sys
from collections.abc import Buffer, Callable
from typing import override

UPLOAD_DIRECTORY = "uploads"  # in the job's working directory; relative paths start there
ENCODED_MODE = "encoded"
PLAIN_MODE = "plain"
_OUTPUT_MARKER = "reptile-stdout:"


class OutputDecoder:
    """Separates the log of a job in ENCODED_MODE into its standard output and standard error."""

    def __init__(
        self, write_output: Callable[[bytes], object], write_error: Callable[[str], object]
    ) -> None:
        """Send the job's standard output to `write_output`, and the rest to `write_error`."""
        self._write_output = write_output
        self._write_error = write_error
        self._incomplete_line = ""

    def decode_text(self, text: str) -> None:
        """Forward the complete lines of `text`, which is the next part of the log."""
        *lines, self._incomplete_line = (self._incomplete_line + text).split("\n")
        for line in lines:
            message, marker, encoded_output = line.partition(_OUTPUT_MARKER)
            if marker and not message:
                self._write_output(base64.b64decode(encoded_output))
            else:
                self._write_error(f"{line}\n")


class _OutputEncoder(io.RawIOBase):
    @override
    def writable(self) -> bool:
        return True

    @override
    def write(self, content: Buffer) -> int:
        # Ray streams each line in one message, whose size is limited.
        chunk = bytes(content)[: io.DEFAULT_BUFFER_SIZE]
        sys.stderr.write(f"{_OUTPUT_MARKER}{base64.b64encode(chunk).decode()}\n")
        return len(chunk)


def open_encoded_output() -> io.TextIOWrapper:
    """Return a replacement for `sys.stdout` that `OutputDecoder` can recover from the log."""
    return io.TextIOWrapper(io.BufferedWriter(_OutputEncoder()), encoding="utf-8")
