"""Saves checkpoints in the background, so that no meta-step waits for a disk or a bucket."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from reptile.training.checkpoint import Checkpoint
from reptile.training.run_directory import RunDirectory


class CheckpointWriter:
    """Writes one checkpoint at a time. Checkpoints are immutable, so none needs to be copied."""

    def __init__(self, run: RunDirectory, interval_seconds: float) -> None:
        """Save to `run`, at most once every `interval_seconds`."""
        self._run = run
        self._interval_seconds = interval_seconds
        self._thread_pool = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None
        self._last_save_time = time.monotonic()

    def save_if_due(self, checkpoint: Checkpoint) -> None:
        """Start saving `checkpoint` if the interval has passed and the last save has ended.

        Raises:
            UserError: If the last save could not write.
            RunError: If the last save found that another driver has taken over the run.
        """
        if self._pending_save:
            if not self._pending_save.done():
                return
            self._pending_save.result()
        if time.monotonic() - self._last_save_time >= self._interval_seconds:
            self._last_save_time = time.monotonic()
            self._pending_save = self._thread_pool.submit(self._run.save_checkpoint, checkpoint)

    def close(self, last_checkpoint: Checkpoint) -> None:
        """Wait for any save in progress, then save `last_checkpoint` unless it is of step 0."""
        self._thread_pool.shutdown()
        if last_checkpoint.model.step:
            self._run.save_checkpoint(last_checkpoint)
