"""The metrics that a training run records, and their file formats."""

import io
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic_core import to_json

from reptile.evaluation.score import Score

EVENTS_FILE = "events.out.tfevents.0.reptile"

_SCHEDULED_RECORD_COUNT = 200  # per run; each validation adds a record too
_TENSORBOARD_TAGS = {
    "loss": "train/inner_loss",
    "validation_accuracy": "validation/accuracy",
    "validation_mse": "validation/mse",
    "step_ms": "speed/step_ms",
    "workers": "speed/workers",
}


@dataclass(frozen=True, kw_only=True)
class MetricsRecord:
    """A summary of the meta-steps since the previous record.

    Attributes:
        step: The last meta-step that it covers.
        timestamp: Unix time at which it was recorded.
        seconds: Cumulative time in meta-steps.
        loss: Mean inner-loop loss.
        step_ms: Median duration of a meta-step.
        worker_count: Number of workers at `step`.
        validation_accuracy: Set if a classification model was validated at `step`.
        validation_mse: Set if a regression model was validated at `step`.
        validation_ci95: Half-width of the 95% interval of either metric.
    """

    step: int
    timestamp: float
    seconds: float
    loss: float
    step_ms: float
    worker_count: int
    validation_accuracy: float | None = None
    validation_mse: float | None = None
    validation_ci95: float | None = None

    @property
    def selection_metric(self) -> float:
        """The validation score's `selection_metric`; 0 without a validation."""
        if self.validation_mse is not None:
            return -self.validation_mse
        return self.validation_accuracy or 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the record's JSON representation."""
        return {
            "step": self.step,
            "time": self.timestamp,
            "seconds": self.seconds,
            "loss": self.loss,
            "step_ms": self.step_ms,
            "workers": self.worker_count,
            "validation_accuracy": self.validation_accuracy,
            "validation_mse": self.validation_mse,
            "validation_ci95": self.validation_ci95,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore a record from the result of `to_dict`, or from a line of the metrics file."""
        return cls(
            step=saved["step"],
            timestamp=saved["time"],
            seconds=saved["seconds"],
            loss=saved["loss"],
            step_ms=saved["step_ms"],
            worker_count=saved["workers"],
            validation_accuracy=saved.get("validation_accuracy"),
            validation_mse=saved.get("validation_mse"),
            validation_ci95=saved.get("validation_ci95"),
        )


@dataclass(frozen=True)
class TrainingHistory:
    """A run's metrics records, in step order.

    Attributes:
        records: The records; empty until the first one is scheduled.
        seconds: Time in meta-steps, summed over all resumptions of the run.
    """

    records: tuple[MetricsRecord, ...] = ()
    seconds: float = 0.0

    @property
    def median_step_ms(self) -> float:
        """The median duration of a meta-step; 0 without records."""
        return statistics.median([record.step_ms for record in self.records] or [0.0])

    @cached_property
    def validation_records(self) -> list[MetricsRecord]:
        """The records that include a validation score."""
        return [record for record in self.records if record.validation_ci95 is not None]

    @property
    def best_record(self) -> MetricsRecord | None:
        """The record with the best validation score, the latest in a tie; None without any."""
        latest_first = reversed(self.validation_records)
        return max(latest_first, key=lambda record: record.selection_metric, default=None)

    def is_best_step(self, step: int) -> bool:
        """Return whether `step` has the best validation score; False if it has no score."""
        best_record = self.best_record
        return best_record is not None and best_record.step == step

    def has_stalled(self, patience: int) -> bool:
        """Test the early-stopping condition.

        Args:
            patience: Number of validations without improvement to allow; 0 disables stopping.

        Returns:
            Whether the last `patience` validation scores are all worse than an earlier one.
        """
        if not 0 < patience <= len(self.validation_records):
            return False
        return self.best_record not in self.validation_records[-patience:]

    def to_dict(self) -> dict[str, Any]:
        """Return the history as a checkpoint's header stores it."""
        return {"points": [record.to_dict() for record in self.records], "seconds": self.seconds}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore a history from the result of `to_dict`."""
        return cls(tuple(map(MetricsRecord.from_dict, saved["points"])), saved["seconds"])

    def to_json_lines(self) -> bytes:
        """Return the metrics file: one JSON object per record, without its unset fields."""
        lines = []
        for record in self.records:
            fields = {key: value for key, value in record.to_dict().items() if value is not None}
            lines.append(to_json(fields, inf_nan_mode="null") + b"\n")
        return b"".join(lines)

    def to_tensorboard_events(self) -> bytes:
        """Return the event file. Later records only append bytes, so TensorBoard can follow it."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        buffer = io.BytesIO()
        writer = RecordWriter(buffer)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for record in self.records:
            event = Event(step=record.step, wall_time=record.timestamp)
            fields = record.to_dict()
            for key, tag in _TENSORBOARD_TAGS.items():
                if fields[key] is not None:
                    event.summary.value.add(tag=tag, simple_value=fields[key])
            writer.write(event.SerializeToString())
        return buffer.getvalue()


class MetricsRecorder:
    """Times meta-steps and summarizes them into metrics records.

    Attributes:
        status: The latest validation score, formatted for the progress line.
    """

    def __init__(self, history: TrainingHistory, total_steps: int) -> None:
        """Continue a history.

        Args:
            history: The records so far; empty for a new run.
            total_steps: Length of the run, over which records are spaced evenly.
        """
        self.status = ""
        self._records = history.records
        self._seconds = history.seconds
        self._total_steps = total_steps
        self._losses: list[float] = []
        self._step_durations: list[float] = []
        self._step_start_time = time.perf_counter()

    @property
    def history(self) -> TrainingHistory:
        """An immutable snapshot of the history."""
        return TrainingHistory(self._records, self._seconds)

    def start_step(self) -> None:
        """Start timing a meta-step."""
        self._step_start_time = time.perf_counter()

    def finish_step(self, loss: float) -> None:
        """Stop timing the current meta-step, whose mean inner-loop loss was `loss`."""
        duration = time.perf_counter() - self._step_start_time
        self._seconds += duration
        self._step_durations.append(duration)
        self._losses.append(loss)

    def record_step(self, step: int, worker_count: int, validation: Score | None) -> None:
        """Append a record if `step` is scheduled for one or has a validation score.

        Args:
            step: The number of completed meta-steps.
            worker_count: The current number of workers.
            validation: The validation score at `step`, if there is one.
        """
        is_scheduled = is_scheduled_step(step, self._total_steps, _SCHEDULED_RECORD_COUNT)
        if validation is None and not is_scheduled:
            return
        validation_metrics = {}
        if validation is not None:
            validation_metrics = validation.to_metrics()
            self.status = f"validation {validation.format_brief()}"
        record = MetricsRecord(
            step=step,
            timestamp=round(time.time(), 3),
            seconds=round(self._seconds, 3),
            loss=statistics.fmean(self._losses),
            step_ms=round(1000 * statistics.median(self._step_durations), 3),
            worker_count=worker_count,
            **validation_metrics,
        )
        self._records += (record,)
        self._losses.clear()
        self._step_durations.clear()


def is_scheduled_step(step: int, total_steps: int, count: int) -> bool:
    """Test whether a step is one of several that are evenly spaced over a run.

    Args:
        step: A step from 1 to `total_steps`.
        total_steps: Length of the run.
        count: Number of scheduled steps. Unless it is 0, the last step is one of them.

    Returns:
        Whether `step` is scheduled.
    """
    return step * count // total_steps > (step - 1) * count // total_steps
