import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reptile
from reptile import Model
from reptile.config import load_recipe
from reptile.training.checkpoint import Checkpoint
from reptile.training.plan import make_plan
from reptile.training.trainer import Result
from tests.support.commands import REFERENCE_STEPS, TINY_SETTINGS, run_reptile, run_reptile_json
from tests.support.datasets import make_feature_dataset

BACKBONE_SETTINGS = {"evaluation.episodes": 30, "inner.rate": 0.01, "meta.batch_size": 2}


def read_metrics(run_directory):
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_losses(run_directory):
    return [record["loss"] for record in read_metrics(run_directory)]


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("[!.]*")}


@pytest.fixture
def finished_directory(reference_run):
    """The reference run's directory, which the test must leave unmodified."""
    directory = Path(reference_run["run"])
    expected_times = get_modification_times(directory)
    yield directory
    assert get_modification_times(directory) == expected_times


def train_custom_backbone(run_directory):
    import keras

    from tests.support.custom_layers import Double

    layers = [keras.layers.Dense(32), keras.layers.Dropout(0.05), Double(), keras.layers.Dense(8)]
    return reptile.train(
        make_feature_dataset(class_count=80),
        out=run_directory,
        workers=1,
        steps=150,
        settings=BACKBONE_SETTINGS,
        backbone=keras.Sequential(layers),
    )


@pytest.fixture(scope="module")
def custom_backbone_result(tmp_path_factory):
    return train_custom_backbone(tmp_path_factory.mktemp("custom"))


@pytest.fixture(scope="module")
def no_validation_result(train_locally, tmp_path_factory):
    # Validations are scheduled more often than metrics records, and none produces a score.
    evaluation = {"episodes": 20, "validations": 500, "patience": 2}
    settings = {"data.split": "24/0/6", "meta.batch_size": 1, "evaluation": evaluation}
    run_directory = tmp_path_factory.mktemp("no_validation")
    return train_locally(make_feature_dataset(), out=run_directory, steps=500, settings=settings)


@pytest.fixture(scope="module")
def early_stopped_run(train_locally, tmp_path_factory):
    """The result and last checkpoint of a run on labels that are independent of the features."""
    data = np.random.default_rng(0).normal(size=(360, 16)), np.arange(30).repeat(12)
    settings = {"evaluation": {"episodes": 20, "validations": 100, "patience": 2}}
    run_directory = tmp_path_factory.mktemp("early_stopped")
    result = train_locally(data, out=run_directory, steps=100, settings=settings)
    return result, Checkpoint.load(max((run_directory / "checkpoints").iterdir()))


def test_train_reduces_loss(reference_run):
    losses = read_losses(reference_run["run"])
    assert np.mean(losses[-20:]) < 0.7 * np.mean(losses[:5])


def test_train_beats_chance_on_test_split(reference_run):
    score = reference_run["held_out"][0]
    assert score["accuracy"] - score["ci95"] > 2.5 / score["ways"]


def test_train_records_steps_and_timing(reference_run):
    assert reference_run["steps"] == REFERENCE_STEPS
    assert read_metrics(reference_run["run"])[-1]["step"] == REFERENCE_STEPS
    assert 0 < reference_run["median_step_ms"] < 1000 * reference_run["seconds"]


def test_train_saves_resolved_recipe(finished_directory):
    assert load_recipe(finished_directory / "recipe.toml").meta.steps == REFERENCE_STEPS


def test_train_saves_model_of_result(reference_run):
    description = run_reptile_json("inspect", reference_run["run"])
    assert description["step"] == REFERENCE_STEPS
    assert description["weights_sha256"] == reference_run["weights_sha256"]


def test_train_writes_losses_for_tensorboard(finished_directory):
    events = EventAccumulator(str(finished_directory)).Reload().Scalars("train/inner_loss")
    assert [event.value for event in events] == pytest.approx(read_losses(finished_directory))


def test_result_round_trips_through_json(reference_run, finished_directory):
    result = Result.from_dict(reference_run, finished_directory)
    assert json.loads(json.dumps(result.to_dict())) == reference_run


def test_train_returns_result_of_finished_run(train_arguments, reference_run, finished_directory):
    assert run_reptile_json("train", *train_arguments, "--out", finished_directory) == reference_run


def test_train_rejects_run_with_other_seed(train_arguments, finished_directory):
    process = run_reptile(
        "train", *train_arguments, "--out", finished_directory, "--seed=7", expected_status=2
    )
    assert "seed was 0 and is now 7" in process.stderr


def test_train_rejects_run_with_other_store(
    train_arguments, finished_directory, drawing_directory, build_store
):
    arguments = [build_store(drawing_directory, size=20).path, *train_arguments[1:]]
    process = run_reptile("train", *arguments, "--out", finished_directory, expected_status=2)
    assert "the store was" in process.stderr


def test_saved_recipe_reproduces_run_from_source(finished_directory, drawing_directory):
    plan = make_plan(drawing_directory, finished_directory / "recipe.toml")
    assert plan.provenance == Model.load(finished_directory).provenance


def test_saved_recipe_is_accepted_with_init(finished_directory, drawing_directory):
    recipe_path = finished_directory / "recipe.toml"
    overrides = {"network.precision": "float32"}
    plan = make_plan(drawing_directory, recipe_path, overrides, init=finished_directory)
    assert plan.recipe == load_recipe(recipe_path, overrides)


@pytest.mark.ray
def test_train_rejects_more_workers_than_cpus(train_arguments, tmp_path):
    arguments = [*train_arguments, "--workers=999", "--out", tmp_path]
    process = run_reptile("train", *arguments, expected_status=2)
    assert re.search(r"999 workers.*maximum of \d+ CPUs", process.stderr)


@pytest.mark.ray
def test_train_learns_with_paper_recipe(store, tmp_path):
    evaluation = {"episodes": 20, "validations": 0, "queries": 4}
    settings = {"evaluation": evaluation, "cluster.threads": 1}
    result = reptile.train(
        store, "paper-5way", out=tmp_path, workers=1, steps=150, settings=settings
    )
    losses = read_losses(tmp_path)
    assert np.mean(losses[-20:]) < 0.8 * losses[0]
    assert result.held_out[1].accuracy > 0.6  # chance is 0.2


@pytest.mark.ray
def test_train_learns_with_custom_backbone(custom_backbone_result):
    assert custom_backbone_result.held_out[0].accuracy > 0.8


@pytest.mark.ray
def test_train_recognizes_finished_run_with_recreated_backbone(custom_backbone_result):
    assert train_custom_backbone(custom_backbone_result.run) == custom_backbone_result


@pytest.mark.ray
def test_train_continues_from_custom_backbone_model(custom_backbone_result, tmp_path):
    result = reptile.train(
        make_feature_dataset(class_count=80),
        out=tmp_path,
        workers=1,
        steps=1,
        settings=BACKBONE_SETTINGS,
        init=custom_backbone_result.model,
    )
    assert result.held_out[0].accuracy > 0.7
    provenance = Model.load(result.model).provenance
    assert provenance.initial_weights_sha256 == custom_backbone_result.weights_sha256


@pytest.mark.ray
def test_train_does_not_import_tensorflow_in_driver(store, tmp_path):
    script = f"""
import sys, reptile, pipeline.cli
assert not {{"ray", "tensorflow", "numpy"}} & set(sys.modules)
reptile.train({str(store.path)!r}, out="run", steps=1, settings={TINY_SETTINGS!r})
assert "tensorflow" not in sys.modules
"""
    # Workers must not import a user's module that shadows the package.
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a script of the user')")
    process = subprocess.run(
        [sys.executable, "-P", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.ray
def test_train_reports_accuracy_loss_against_initial_model(drawing_directory, tmp_path):
    destructive_settings = {
        "evaluation.episodes": 100,
        "evaluation.validations": 0,
        "evaluation.views": 1,
        "cluster.threads": 1,
        "inner.rate": 1,
    }
    result = reptile.train(
        drawing_directory,
        init="handwriting",
        out=tmp_path,
        workers=1,
        steps=2,
        settings=destructive_settings,
    )
    assert Model.load(result.model).provenance.initial_weights_sha256 == Model.load().weights_sha256
    report = (tmp_path / "report.html").read_text()
    initial_percent = int(re.search(r"initial model\s+scores (\d+)", report)[1])
    assert initial_percent > 80
    assert 100 * result.held_out[0].accuracy < initial_percent - 5


@pytest.mark.slow
def test_train_ignores_patience_without_validation_split(no_validation_result):
    assert no_validation_result.steps == 500
    assert no_validation_result.validation is None


@pytest.mark.slow
def test_train_calibrates_without_validation_split(no_validation_result):
    calibration = Model.load(no_validation_result.model).calibration
    assert calibration.mean_similarity < 1
    assert set(calibration.temperatures) == {1, 5}


@pytest.mark.slow
def test_train_stops_early_when_validation_stalls(early_stopped_run):
    result, last_checkpoint = early_stopped_run
    assert last_checkpoint.model.step == result.steps + 2 < 100


@pytest.mark.slow
def test_train_keeps_best_model_when_stopping_early(early_stopped_run):
    result, last_checkpoint = early_stopped_run
    accuracies = [record.validation_accuracy for record in last_checkpoint.history.records]
    assert result.validation.accuracy == max(accuracies)
    assert result.weights_sha256 == last_checkpoint.selected_model.weights_sha256
    assert result.weights_sha256 != last_checkpoint.model.weights_sha256
