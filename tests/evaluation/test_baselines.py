import numpy as np
import pytest

from reptile.data.class_index import ClassIndex
from reptile.evaluation.baselines import fit_pooled_model, predict_baselines


@pytest.fixture(scope="module")
def offset_tasks():
    """Return the first task's inputs and targets, and a pooled model of the 19 other tasks."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 2))
    task_ids = np.arange(400) // 20
    targets = 2 * inputs[:, 0] + abs(inputs[:, 1]) + rng.normal(0, 5, 20)[task_ids]
    task_index = ClassIndex.from_labels(task_ids[20:])
    return inputs[:20], targets[:20], fit_pooled_model(inputs[20:], targets[20:], task_index)


def test_pooled_baseline_is_accurate_when_tasks_differ_by_offset(offset_tasks):
    inputs, targets, coefficients = offset_tasks
    predictions = predict_baselines(coefficients, inputs[:3], targets[:3], inputs[3:])
    assert predictions["pooled_with_offset"] == pytest.approx(targets[3:], abs=0.05)


def test_task_mean_baseline_predicts_support_mean(offset_tasks):
    inputs, targets, coefficients = offset_tasks
    predictions = predict_baselines(coefficients, inputs[:3], targets[:3], inputs[3:])
    assert predictions["task_mean"] == pytest.approx(targets[:3].mean())


def test_task_mean_baseline_predicts_zero_without_support(offset_tasks):
    inputs, targets, coefficients = offset_tasks
    predictions = predict_baselines(coefficients, inputs[:0], targets[:0], inputs)
    assert predictions["task_mean"].tolist() == [0] * 20
