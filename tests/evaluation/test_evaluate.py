import json
import shlex
from dataclasses import replace

import keras
import numpy as np
import pytest

import reptile
from reptile import EpisodeLoader, Learner, Model, UserError
from reptile.data import parallel_reader
from reptile.data.fingerprints import compute_fingerprints
from reptile.data.imaging import transforms
from reptile.evaluation.episode_predictor import EpisodePredictor
from reptile.evaluation.evaluate import compare_models
from tests.support.commands import run_reptile
from tests.support.datasets import make_feature_dataset, write_table
from tests.support.images import write_drawings
from tests.support.page_images import PAGE_STYLES, draw_symbol, photograph_drawing

EPISODE_COUNT = 50
T_QUANTILE = 2.0096  # Student's t at 97.5% with 49 degrees of freedom


def override_recipe(model, overrides):
    return replace(model, recipe=model.recipe.with_overrides(overrides))


@pytest.fixture(scope="module")
def model():
    return override_recipe(Model.load(), {"evaluation.views": 1})


@pytest.fixture(scope="module")
def noisy_model(model):
    weights = model.parameters.weights
    noise = np.random.default_rng(0).normal(0, 2 * weights.std(), len(weights))
    noisy_weights = (weights + noise).astype(np.float32)
    return model.with_parameters(model.parameters._replace(weights=noisy_weights))


@pytest.fixture(scope="module")
def score(model, drawing_directory):
    return reptile.evaluate(model, drawing_directory, episodes=EPISODE_COUNT)


@pytest.fixture(scope="module")
def noisy_score(noisy_model, drawing_directory):
    return reptile.evaluate(noisy_model, drawing_directory, episodes=EPISODE_COUNT)


@pytest.fixture(scope="module")
def split_store(drawing_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("split") / "store.h5"
    return reptile.build(drawing_directory, path, size=48, split="20/10/10")


@pytest.fixture
def forbid_scoring(monkeypatch):
    def fail(*arguments, **options):
        pytest.fail("a model was scored")

    monkeypatch.setattr(EpisodePredictor, "predict_episodes", fail)


def compute_expected_difference(score, baseline_score):
    differences = np.subtract(score.per_episode, baseline_score.per_episode)
    ci95 = T_QUANTILE * differences.std(ddof=1) / np.sqrt(EPISODE_COUNT)
    return pytest.approx({"mean": differences.mean(), "ci95": ci95}, rel=1e-4)


def test_evaluate_scores_all_classes_of_new_unsplit_source(drawing_directory):
    score = reptile.evaluate("handwriting", drawing_directory, ways=40, episodes=2)
    assert (score.split, score.ways) == ("all", 40)


def test_evaluate_reports_classes_outside_test_split(model, split_store, capsys):
    assert reptile.evaluate(model, split_store, episodes=2).split == "test"
    assert "Skipped 30 of 40 classes" in capsys.readouterr().err


def test_evaluate_suggests_all_split_when_test_split_is_too_small(model, split_store):
    with pytest.raises(UserError, match=r"10 of the 40.*--split all"):
        reptile.evaluate(model, split_store, ways=20)
    assert reptile.evaluate(model, split_store, ways=20, episodes=2, split="all").ways == 20


def test_evaluate_gives_working_build_options_for_mismatched_store(
    model, store, drawing_directory, tmp_path
):
    with pytest.raises(UserError, match="rebuild the store with") as error:
        reptile.evaluate(model, store)
    options = shlex.split(str(error.value).rpartition(" with ")[2].rstrip("."))
    run_reptile("build", drawing_directory, "-o", tmp_path / "rebuilt.h5", *options)
    assert reptile.evaluate(model, tmp_path / "rebuilt.h5", episodes=2).episodes == 2


@pytest.mark.slow
def test_evaluate_excludes_training_classes_after_preprocessing_changes(
    model, build_store, monkeypatch, capsys
):
    labels = np.arange(8) // 2
    pages = [
        photograph_drawing(draw_symbol(label), seed, **PAGE_STYLES["squared, pencil"])
        for seed, label in enumerate(labels)
    ]
    with monkeypatch.context() as first_release:
        first_release.setattr(transforms, "segment_page", lambda image: None)
        first_release.setattr(parallel_reader, "get_cpu_count", lambda: 1)  # keeps it in-process
        old_inputs = build_store((pages, labels), size=48, kind="ink").inputs.copy()
    model = replace(model, fingerprints=compute_fingerprints(old_inputs[:4]))  # as in version 1
    store = build_store((pages, labels), size=48, kind="ink")
    assert not np.isin(compute_fingerprints(store.inputs), compute_fingerprints(old_inputs)).any()
    assert reptile.evaluate(model, store, split="all", episodes=2).ways == 2
    assert "Skipped 2 of 4 classes, which the model was trained on" in capsys.readouterr().err


def test_evaluate_disables_dropout_when_transductive():
    backbone = keras.Sequential([keras.layers.Dense(16), keras.layers.Dropout(0.8)])
    loader = EpisodeLoader(*make_feature_dataset(), queries=5, seed=0)
    learner = Learner(backbone=backbone)
    learner.step(loader.batch(2))
    inductive_score = reptile.evaluate(learner.model, loader.take(9))
    transductive_score = reptile.evaluate(learner.model, loader.take(9), transductive=True)
    assert transductive_score.per_episode == inductive_score.per_episode


def test_evaluate_accuracy_is_mean_of_episodes(score):
    assert len(score.per_episode) == EPISODE_COUNT
    assert score.accuracy == pytest.approx(np.mean(score.per_episode))


def test_evaluate_reads_named_manifest_columns(model, tmp_path):
    root = write_drawings(tmp_path / "images", character_count=4, drawing_count=3)
    paths = sorted(root.glob("*/*.png"))
    columns = {
        "path": [str(paths[0].relative_to(tmp_path))] * len(paths),
        "label": ["first", "second"] * 6,
        "scan": [str(path.relative_to(tmp_path)) for path in paths],
        "glyph": [path.parent.name for path in paths],
    }
    manifest = write_table(tmp_path / "labels.csv", columns)
    score = reptile.evaluate(model, manifest, episodes=2, path_column="scan", label_column="glyph")
    assert (score.ways, score.queries) == (4, 2)


@pytest.mark.parametrize("options", [{"ways": 3}, {"seed": 1}, {"label_column": "glyph"}])
def test_evaluate_rejects_sampling_options_with_saved_episodes(model, split_store, options):
    episodes = EpisodeLoader.from_store(split_store, "test", shots=1, queries=1).take(2)
    with pytest.raises(UserError, match="Saved episodes are scored as they are"):
        reptile.evaluate(model, episodes, **options)


def test_score_subtraction_pairs_episodes(score, noisy_score):
    difference = score - noisy_score
    assert difference.to_dict() == compute_expected_difference(score, noisy_score)
    assert difference.mean > max(0.08, 3 * difference.ci95)


def test_score_subtraction_rejects_different_episodes(score, model, drawing_directory):
    other_score = reptile.evaluate(model, drawing_directory, episodes=EPISODE_COUNT, seed=1)
    with pytest.raises(UserError, match="same episodes"):
        score - other_score


def test_compare_models_uses_first_recipe_when_episodes_and_queries_differ(
    model, noisy_model, score, noisy_score, drawing_directory
):
    model = override_recipe(model, {"evaluation.episodes": EPISODE_COUNT})
    baseline = override_recipe(noisy_model, {"evaluation.episodes": 7, "evaluation.queries": 2})
    compared_score, difference = compare_models(model, baseline, drawing_directory)
    assert compared_score.per_episode == score.per_episode
    assert difference.to_dict() == compute_expected_difference(score, noisy_score)


def test_compare_models_pairs_saved_episodes(model, noisy_model, split_store):
    episodes = EpisodeLoader.from_store(split_store, "test", shots=1, queries=2, seed=0)
    episodes = episodes.take(EPISODE_COUNT)
    score, difference = compare_models(model, noisy_model, episodes)
    noisy_score = reptile.evaluate(noisy_model, episodes)
    assert difference.to_dict() == compute_expected_difference(score, noisy_score)


@pytest.mark.usefixtures("forbid_scoring")
def test_compare_models_rejects_baseline_trained_on_scored_classes(model, split_store, tmp_path):
    test_rows = split_store.get_class_index("test").all_rows
    baseline = replace(model, fingerprints=split_store.fingerprints[test_rows[:1]])
    with pytest.raises(UserError, match=r"baseline model.*trained on 1 of the 10 classes"):
        compare_models(model, baseline, split_store, save_episodes=tmp_path / "episodes.h5")
    assert not (tmp_path / "episodes.h5").exists()


@pytest.mark.usefixtures("forbid_scoring")
def test_compare_models_rejects_baseline_with_too_few_outputs(model, split_store):
    linear_head = {"network.head": "linear", "task.ways": 3, "evaluation.inner_steps": 5}
    with pytest.raises(UserError, match=r"baseline model.*3 outputs"):
        compare_models(model, override_recipe(model, linear_head), split_store)


@pytest.mark.usefixtures("forbid_scoring")
def test_compare_models_rejects_baseline_that_cannot_read_store(model, store, split_store):
    baseline = replace(model, preprocessing=store.preprocessing)
    with pytest.raises(UserError, match=r"baseline model.*rebuild the store"):
        compare_models(model, baseline, split_store)


@pytest.mark.usefixtures("forbid_scoring")
def test_compare_models_rejects_missing_baseline(model, split_store, tmp_path):
    with pytest.raises(UserError, match=r"missing\.h5"):
        compare_models(model, tmp_path / "missing.h5", split_store)


def test_compare_models_uses_first_models_split_when_preprocessing_differs(
    model, noisy_model, store, drawing_directory
):
    uncropped_spec = model.preprocessing.model_copy(update={"crop": False})
    baseline = replace(noisy_model, preprocessing=uncropped_spec)
    model = override_recipe(model, {"data.split": "20/10/10"})
    model = replace(model, provenance=replace(model.provenance, source=store.source))
    score, difference = compare_models(model, baseline, drawing_directory, episodes=EPISODE_COUNT)
    assert score.split == "test"
    baseline = replace(baseline, recipe=model.recipe, provenance=model.provenance)
    baseline_score = reptile.evaluate(baseline, drawing_directory, episodes=EPISODE_COUNT)
    assert difference.to_dict() == compute_expected_difference(score, baseline_score)


@pytest.fixture(scope="module")
def command_result(model, noisy_model, drawing_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    override_recipe(model, {"evaluation.episodes": EPISODE_COUNT}).save(directory / "first.h5")
    noisy_model.save(directory / "baseline.h5")
    options = ["--ways=3-9", "--shots=1-4", "--per-episode", "--against=baseline.h5"]
    process = run_reptile("evaluate", "first.h5", drawing_directory, *options, cwd=directory)
    return json.loads(process.stdout)


@pytest.mark.slow
def test_evaluate_command_accepts_ranges(command_result):
    assert (command_result["ways"], command_result["shots"]) == ([3, 9], [1, 4])
    assert command_result["accuracy"] > 0.7


@pytest.mark.slow
def test_evaluate_command_reports_difference_of_per_episode_scores(
    command_result, noisy_model, drawing_directory
):
    options = {"ways": (3, 9), "shots": (1, 4), "episodes": EPISODE_COUNT}
    baseline_score = reptile.evaluate(noisy_model, drawing_directory, **options)
    score = replace(baseline_score, per_episode=command_result["per_episode"])
    assert command_result["difference"] == compute_expected_difference(score, baseline_score)
    assert command_result["difference"]["mean"] > 0.08
