from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import reptile
from reptile import Model, UserError
from reptile.evaluation.evaluate import compare_models
from tests.support.commands import run_reptile_json


@pytest.fixture(scope="module")
def table_path(regression_train_arguments):
    return regression_train_arguments[0]


@pytest.fixture(scope="module")
def model(regression_run):
    return Model.load(regression_run["run"])


@pytest.fixture(scope="module")
def command_result(regression_run, table_path):
    return run_reptile_json("evaluate", regression_run["run"], table_path)


def test_held_out_error_is_far_below_baselines(regression_run):
    [score] = regression_run["held_out"]
    assert score["mse"] < min(baseline["mse"] for baseline in score["baselines"].values()) / 4
    assert all(baseline["beaten"] for baseline in score["baselines"].values())


def test_held_out_intervals_have_nominal_coverage(regression_run):
    assert 0.8 < regression_run["held_out"][0]["coverage"] < 0.97


def test_evaluate_command_reproduces_held_out_error(regression_run, command_result):
    assert command_result["mse"] == pytest.approx(regression_run["held_out"][0]["mse"], rel=1e-4)


def test_learning_curve_falls_with_support_size(command_result):
    errors = [point["mse"] for point in command_result["by_shots"]]
    assert errors[0] > 10 * errors[-1]


def test_learning_curve_reuses_main_score_at_its_support_size(model, table_path):
    score = reptile.evaluate(model, table_path, episodes=20, seed=1)
    errors_by_shots = {point["shots"]: point["mse"] for point in score.by_shots}
    assert errors_by_shots[score.shots] == score.mse


def test_evaluate_reproduces_error_from_saved_episodes(model, table_path, tmp_path):
    path = tmp_path / "episodes.h5"
    score = reptile.evaluate(model, table_path, episodes=60, save_episodes=path)
    assert reptile.evaluate(model, path).mse == pytest.approx(score.mse)


def test_evaluate_rejects_classification_options(model, table_path):
    with pytest.raises(UserError, match="Omit --ways"):
        reptile.evaluate(model, table_path, ways=5)


def test_evaluate_rejects_uncalibrated_checkpoint(regression_run, table_path):
    checkpoint = max(Path(regression_run["run"], "checkpoints").iterdir())
    with pytest.raises(UserError, match="Finish the run"):
        reptile.evaluate(checkpoint, table_path)


def test_compare_models_uses_first_recipe_when_queries_differ(model, table_path):
    weights = model.parameters.weights / 4
    baseline = model.with_parameters(model.parameters._replace(weights=weights))
    baseline_score = reptile.evaluate(baseline, table_path, episodes=60)
    baseline = replace(baseline, recipe=baseline.recipe.with_overrides({"evaluation.queries": 2}))
    score, difference = compare_models(model, baseline, table_path, episodes=60)
    differences = np.subtract(score.per_episode, baseline_score.per_episode)
    assert difference.mean == pytest.approx(differences.mean(), rel=1e-4)
    assert difference.mean < -score.mse


def test_compare_models_rejects_classification_baseline(model, table_path):
    with pytest.raises(UserError, match=r"regression of 'score'.*for classification"):
        compare_models(model, "handwriting", table_path)


def test_compare_models_rejects_baseline_for_another_target(model, table_path):
    schema = model.preprocessing.table
    target = schema.target.model_copy(update={"name": "day"})
    other_schema = schema.model_copy(update={"target": target})
    input_spec = model.preprocessing.model_copy(update={"table": other_schema})
    with pytest.raises(UserError, match=r"regression of 'score'.*regression of 'day'"):
        compare_models(model, replace(model, preprocessing=input_spec), table_path)
