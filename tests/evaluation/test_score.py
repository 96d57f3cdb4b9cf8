import json
from dataclasses import replace

import pytest

from reptile import UserError
from reptile.evaluation.registry import load_score
from reptile.evaluation.score import format_estimate

CLASSIFICATION_JSON = {
    "accuracy": 0.9125,
    "ci95": 0.011,
    "ways": [3, 9],
    "shots": 1,
    "queries": 5,
    "episodes": 2000,
    "split": "test",
    "transductive": False,
    "within_group": True,
}
REGRESSION_JSON = {
    "mse": 1272.4,
    "ci95": 931.2,
    "coverage": 0.986,
    "baselines": {
        "task_mean": {"mse": 13572.0, "ci95": 9412.0, "beaten": True},
        "pooled_with_offset": {"mse": 1400.0, "ci95": 900.0, "beaten": False},
    },
    "shots": 5,
    "tasks": 12,
    "episodes": 300,
    "split": "test",
    "ordered": True,
    "by_shots": [{"shots": 0, "mse": 32600.0}, {"shots": 1, "mse": 20.8}],
}


@pytest.mark.parametrize("saved", [CLASSIFICATION_JSON, REGRESSION_JSON])
def test_load_score_round_trips_released_json(saved):
    assert json.dumps(load_score(saved).to_dict()) == json.dumps(saved)


def test_classification_score_text_states_protocol():
    assert str(load_score(CLASSIFICATION_JSON)) == (
        "3-to-9-way 1-shot: 91.25% ± 1.10% "
        "(test classes, within one group, 2,000 episodes, not transductive)"
    )


def test_regression_score_text_uses_one_number_format():
    assert str(load_score(REGRESSION_JSON)).splitlines() == [
        "Mean squared error from 5 earlier rows: 1,272 ± 931 (12 test tasks, 300 episodes)",
        "  MSE of the task mean: 13,572 ± 9,412",
        "  MSE of the pooled model with a task offset: 1,400 ± 900",
        "  90% prediction interval coverage: 98.6%",
        "  MSE by support size: 0: 32,600; 1: 20.80",
        "Meta-learning does not significantly outperform the pooled model with a task offset.",
    ]


def test_regression_conclusion_is_unqualified_when_baseline_has_lower_error():
    score = replace(load_score(REGRESSION_JSON), mse=2000.0)
    assert "does not outperform the pooled model" in score.format_conclusion()


@pytest.mark.parametrize(
    ("mean", "ci95", "expected"),
    [
        (1.35712e7, 9.4e5, "13,571,200 ± 940,000"),
        (14.7123, 0.9, "14.71 ± 0.90"),
        (0.00001234, 0.000002, "0.00001234 ± 0.00000200"),
        (-0.001, 2.5, "-0.001 ± 2.500"),
        (0, 0, "0 ± 0"),
    ],
)
def test_format_estimate_aligns_decimals_without_exponent(mean, ci95, expected):
    assert format_estimate(mean, ci95) == expected


def test_score_subtraction_clusters_regression_episodes_by_task():
    score = replace(load_score(REGRESSION_JSON), episode_tasks=("a", "a", "b", "b"))
    difference = replace(score, per_episode=(2, 2, 5, 5)) - replace(score, per_episode=(1, 1, 2, 2))
    # The two tasks' differences are 1 and 3, so the standard error is 1.
    assert difference.to_dict() == pytest.approx({"mean": 2, "ci95": 12.706}, abs=1e-3)
    assert str(difference) == "+2.00 ± 12.71 MSE, paired by episode"


def test_score_subtraction_rejects_scores_loaded_from_json():
    with pytest.raises(UserError, match="same episodes"):
        load_score(CLASSIFICATION_JSON) - load_score(CLASSIFICATION_JSON)
