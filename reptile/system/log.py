"""The `reptile` logger, which writes to standard error unless the caller asked for quiet."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from reptile.errors import escape_control_characters

# A context variable, so that a quiet object in one thread does not silence another thread.
_is_quiet = ContextVar("is_quiet", default=False)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not is_quiet():
            print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


def install_log_handler() -> None:
    """Send messages of level INFO and above from the `reptile` logger to standard error."""
    logger = logging.getLogger("reptile")
    logger.addHandler(_StderrHandler())
    logger.propagate = False  # a handler on the root logger would repeat each message
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


@contextmanager
def suppress_messages(*, enabled: bool = True) -> Iterator[None]:
    """Hide messages and progress within the block, if `enabled` or already hidden."""
    with _is_quiet.set(enabled or is_quiet()):
        yield


def is_quiet() -> bool:
    """Return whether the caller is inside `suppress_messages`."""
    return _is_quiet.get()
