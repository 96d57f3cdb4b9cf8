import json
from pathlib import Path

import pytest

from reptile.evaluation.classification_score import ClassificationScore
from reptile.reporting.history import (
    MetricsRecord,
    MetricsRecorder,
    TrainingHistory,
    is_scheduled_step,
)
from reptile.system.hdf5 import open_hdf5

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
RELEASED_METRICS = (
    b'{"step":1,"time":1700000000.5,"seconds":0.25,"loss":0.00001,"step_ms":250.0,"workers":2}\n'
    b'{"step":2,"time":1700000001.0,"seconds":0.5,"loss":1.5,"step_ms":250.0,"workers":2,'
    b'"validation_accuracy":0.75,"validation_ci95":0.01}\n'
)


def make_history(metric_name, values):
    common_fields = {"timestamp": 0.0, "seconds": 0.0, "loss": 1.0, "step_ms": 1.0}
    records = [
        MetricsRecord(
            step=step, worker_count=1, validation_ci95=0.1, **common_fields, **{metric_name: value}
        )
        for step, value in enumerate(values, 1)
    ]
    return TrainingHistory(tuple(records))


def record_step(recorder, step, loss=1.0, validation=None):
    recorder.start_step()
    recorder.finish_step(loss)
    recorder.record_step(step, 1, validation)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_history_loads_released_checkpoint(version):
    with open_hdf5(FORMATS_DIRECTORY / version / "checkpoint.h5", "checkpoint") as file:
        history = TrainingHistory.from_dict(file.header["history"])
        assert history.records[-1].step == file.header["step"]
    assert TrainingHistory.from_dict(json.loads(json.dumps(history.to_dict()))) == history


def test_history_reproduces_released_metrics_file():
    lines = RELEASED_METRICS.splitlines()
    records = tuple(MetricsRecord.from_dict(json.loads(line)) for line in lines)
    assert TrainingHistory(records).to_json_lines() == RELEASED_METRICS


def test_tensorboard_events_only_append_as_history_grows():
    short_events = make_history("validation_accuracy", [0.5]).to_tensorboard_events()
    long_events = make_history("validation_accuracy", [0.5, 0.6]).to_tensorboard_events()
    assert long_events.startswith(short_events)
    assert long_events.count(b"validation/accuracy") == 2


@pytest.mark.parametrize(
    ("metric_name", "values", "expected_step"),
    [("validation_accuracy", [0.7, 0.5, 0.7, 0.6], 3), ("validation_mse", [2.0, 0.0, 1.0], 2)],
)
def test_best_record_is_latest_with_best_metric(metric_name, values, expected_step):
    history = make_history(metric_name, values)
    assert history.best_record.step == expected_step
    assert [step for step in range(1, 5) if history.is_best_step(step)] == [expected_step]


@pytest.mark.parametrize(("patience", "expected"), [(0, False), (2, True), (3, False), (9, False)])
def test_has_stalled_counts_validations_since_best(patience, expected):
    history = make_history("validation_accuracy", [0.5, 0.8, 0.7, 0.6])
    assert history.has_stalled(patience) is expected


def test_history_has_no_best_step_when_validation_is_due_before_first_record():
    recorder = MetricsRecorder(TrainingHistory(), total_steps=1000)
    assert is_scheduled_step(2, 1000, 500)
    record_step(recorder, 1)
    record_step(recorder, 2, validation=None)  # there is no validation split
    assert recorder.history.records == ()
    assert not recorder.history.is_best_step(2)
    assert not recorder.history.has_stalled(1)


def test_recorder_averages_loss_since_previous_record():
    recorder = MetricsRecorder(TrainingHistory(), total_steps=400)
    for step in range(1, 5):
        record_step(recorder, step, loss=step)
    records = recorder.history.records
    assert [(record.step, record.loss) for record in records] == [(2, 1.5), (4, 3.5)]


def test_recorder_adds_record_for_unscheduled_validation():
    protocol = {"ways": 5, "shots": 1, "queries": 5, "episodes": 20, "split": "validation"}
    score = ClassificationScore(
        accuracy=0.75, ci95=0.01, transductive=False, within_group=False, **protocol
    )
    recorder = MetricsRecorder(TrainingHistory(), total_steps=1000)
    record_step(recorder, 1, validation=score)
    assert recorder.history.best_record.validation_accuracy == 0.75
    assert recorder.status == "validation 75.0% (5-way 1-shot)"
