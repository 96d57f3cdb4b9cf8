"""Progress on standard error: a bar on a terminal, and log messages anywhere else."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from reptile.system.log import is_quiet

logger = logging.getLogger(__name__)

FIRST_MESSAGE_SECONDS = 3.0
MESSAGE_INTERVAL_SECONDS = 10.0
BAR_INTERVAL_SECONDS = 0.1


class ProgressCallback(Protocol):
    """Receives the progress of a stage."""

    def __call__(self, completed_count: int, detail: str = "") -> None:
        """Report that `completed_count` items are complete, with a `detail` to show beside it."""


def ignore_progress(completed_count: int, detail: str = "") -> None:
    """Discard a progress update."""


@contextmanager
def report_phase(description: str) -> Iterator[None]:
    """Log `description` and the elapsed time at intervals, for work of unknown length."""
    finished = threading.Event()
    start_time = time.monotonic()

    def log_until_finished() -> None:
        interval = FIRST_MESSAGE_SECONDS
        while not finished.wait(interval):
            logger.info("%s, %.0f s elapsed", description, time.monotonic() - start_time)
            interval = MESSAGE_INTERVAL_SECONDS

    if not is_quiet():
        threading.Thread(target=log_until_finished, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextmanager
def report_progress(
    description: str, total: int, *, start: int = 0, interleaved_with_stdout: bool = False
) -> Iterator[ProgressCallback]:
    """Show the count, rate and remaining time of a stage.

    Args:
        description: Name of the stage.
        total: Number of items in the stage.
        start: Number of items that were complete before it began.
        interleaved_with_stdout: Whether results are printed meanwhile. On a terminal they
            would overwrite a bar, and they show the progress themselves.

    Yields:
        The function to call as items complete.
    """
    if is_quiet() or (interleaved_with_stdout and sys.stdout.isatty()):
        yield ignore_progress
        return
    console = Console(stderr=True)
    bar = Progress(
        TextColumn(description, markup=False),
        BarColumn(None),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_interactive,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    bar_task = bar.add_task("", total=total, completed=start)
    if console.is_interactive:
        estimator = _RateEstimator(total, BAR_INTERVAL_SECONDS, BAR_INTERVAL_SECONDS)
    else:
        estimator = _RateEstimator(total, FIRST_MESSAGE_SECONDS, MESSAGE_INTERVAL_SECONDS)

    with bar, ExitStack() as start_up:
        if not console.is_interactive:  # the first item may compile, with no count to show yet
            start_up.enter_context(report_phase(description))

        def update_progress(completed_count: int, detail: str = "") -> None:
            start_up.close()
            status = estimator.format_status_if_due(completed_count, detail)
            if status and console.is_interactive:
                bar.update(bar_task, completed=completed_count, description=status)
            elif status:
                logger.info("%s %s", description, status)

        yield update_progress


class _RateEstimator:
    """Measures from the first update on, because the time before it is mostly start-up."""

    def __init__(self, total: int, first_delay_seconds: float, interval_seconds: float) -> None:
        self._total = total
        self._first_delay_seconds = first_delay_seconds
        self._interval_seconds = interval_seconds
        self._first_time: float | None = None
        self._first_count = 0
        self._due_time = 0.0

    def format_status_if_due(self, completed_count: int, detail: str) -> str | None:
        now = time.monotonic()
        if self._first_time is None:
            self._first_time = now
            self._first_count = completed_count
            self._due_time = now + self._first_delay_seconds
        if now < self._due_time:
            return None
        self._due_time = now + self._interval_seconds
        rate = max(completed_count - self._first_count, 1) / (now - self._first_time)
        remaining = timedelta(seconds=round((self._total - completed_count) / rate))
        counts = f"{completed_count:,}/{self._total:,}"
        return f"{counts}  {rate:,.1f}/s  {remaining} left  {detail}".rstrip()
