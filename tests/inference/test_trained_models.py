"""How trained models behave at test time, across `train`, `evaluate` and the predictor."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import normalize

import reptile
from reptile import EpisodeLoader, EpisodeSet, Model, UserError
from reptile.backend.predictor import create_predictor
from reptile.modeling.predictor import EpisodeInputs
from reptile.training.checkpoint import Checkpoint
from tests.support.commands import run_reptile_json
from tests.support.images import write_labeled_photos


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["prototype", "paper-5way"])
def test_evaluate_is_transductive_only_on_request(models, drawing_directory, model_name):
    options = {"episodes": 6, "queries": 8}
    inductive = reptile.evaluate(models[model_name], drawing_directory, **options)
    transductive = reptile.evaluate(
        models[model_name], drawing_directory, transductive=True, **options
    )
    assert not inductive.transductive
    assert transductive.transductive
    differences = np.subtract(transductive.per_episode, inductive.per_episode)
    assert abs(differences).max() > 0.02  # at least one of an episode's 40 queries


@pytest.mark.slow
def test_predict_episodes_depends_on_other_queries_when_transductive(models, store):
    model = models["paper-5way"]
    support_inputs = store.inputs[:60:12]
    episodes = [
        EpisodeInputs(support_inputs, np.arange(5), store.inputs[indices], transductive=True)
        for indices in ([1, 2, 3, 4], [1, 100, 200, 300])
    ]
    first_logits, second_logits = create_predictor(model).predict_episodes(model, episodes)
    assert abs(first_logits[0] - second_logits[0]).max() > 0.1


def test_compute_outputs_concatenates_mirrored_views(store):
    model = Model.load()
    predictor = create_predictor(model)
    images = np.pad(store.inputs[:3], [(0, 0), (10, 10), (10, 10), (0, 0)])
    views = np.split(predictor.compute_outputs(model.with_view_count(2), images), 2, axis=1)
    for view, view_images in zip(views, (images, images[:, :, ::-1]), strict=True):
        expected = predictor.compute_outputs(model, view_images)
        np.testing.assert_allclose(normalize(view), expected, atol=1e-5)


@pytest.fixture(scope="module")
def saved_evaluation(reference_run, store, tmp_path_factory):
    """The JSON score of `reptile evaluate`, and the path of its saved episodes."""
    path = tmp_path_factory.mktemp("episodes") / "episodes.h5"
    score = run_reptile_json("evaluate", reference_run["run"], store.path, "--save-episodes", path)
    return score, path


def test_evaluate_reproduces_held_out_score(reference_run, saved_evaluation):
    score, _ = saved_evaluation
    assert score == pytest.approx(reference_run["held_out"][0])
    assert (score["split"], score["transductive"], score["episodes"]) == ("test", False, 20)


def test_evaluate_reproduces_accuracy_from_saved_episodes(reference_run, saved_evaluation):
    score, path = saved_evaluation
    assert reptile.evaluate(reference_run["run"], path).accuracy == score["accuracy"]


def test_evaluate_samples_only_test_classes(saved_evaluation, store):
    _, path = saved_evaluation
    assert set(EpisodeSet.load(path).classes.ravel()) <= set(store.get_class_index("test").names)


def test_evaluate_samples_other_episodes_with_other_seed(
    reference_run, store, saved_evaluation, tmp_path
):
    _, path = saved_evaluation
    reptile.evaluate(reference_run["run"], store, seed=1, save_episodes=tmp_path / "other.h5")
    other_classes = EpisodeSet.load(tmp_path / "other.h5").classes
    assert np.mean(other_classes != EpisodeSet.load(path).classes) > 0.5


def test_evaluate_leaves_model_unchanged(reference_run, store):
    model = Model.load(reference_run["run"])
    expected = model.serialize()
    reptile.evaluate(model, store)
    assert model.serialize() == expected
    assert Model.load(reference_run["run"]).serialize() == expected


@pytest.fixture(scope="module")
def all_test_store(drawing_directory, tmp_path_factory):
    """The classes of `store`, all in the test split."""
    path = tmp_path_factory.mktemp("all_test") / "store.h5"
    return reptile.build(drawing_directory, path, split="0/0/1")


def test_evaluate_excludes_training_classes_under_other_split(
    reference_run, store, all_test_store, tmp_path
):
    path = tmp_path / "episodes.h5"
    reptile.evaluate(reference_run["run"], all_test_store, episodes=60, save_episodes=path)
    assert set(EpisodeSet.load(path).classes.ravel()) == set(store.names[store.splits != "train"])


def test_evaluate_rejects_given_episodes_of_training_classes(reference_run, all_test_store):
    episodes = EpisodeLoader.from_store(all_test_store, "test", queries=7).take(50)
    with pytest.raises(UserError, match="trained on"):
        reptile.evaluate(reference_run["run"], episodes)


def test_regression_weights_are_independent_of_worker_count(
    regression_run, regression_train_arguments, tmp_path
):
    arguments = [*regression_train_arguments, "--workers=1", "--out", tmp_path]
    result = run_reptile_json("train", *arguments)
    assert result["weights_sha256"] == regression_run["weights_sha256"]


@pytest.fixture(scope="module")
def photo_store(encoder, tmp_path_factory):
    root = tmp_path_factory.mktemp("photo_store")
    source = write_labeled_photos(root / "photos", range(10), range(4))
    return reptile.build(source, root / "store.h5")


def test_build_stores_pixels_and_tokens_of_photos(photo_store):
    assert photo_store.inputs.shape[1:] == (32, 32, 3)
    assert photo_store.tokens.shape[1:] == (257, 384)


def test_build_reports_disk_usage_of_tokens(encoder, tmp_path, capsys):
    source = write_labeled_photos(tmp_path / "photos", range(3), range(2))
    reptile.build(source, tmp_path / "store.h5")
    assert "Encoding 6 photographs requires 1 MB of disk" in capsys.readouterr().err


@pytest.fixture(scope="module")
def encoder_results(photo_store, tmp_path_factory):
    """The results of one run on one worker, and on two."""
    evaluation = {"episodes": 4, "validations": 1}
    overrides = {"evaluation": evaluation, "meta.batch_size": 3, "cluster.threads": 1}
    with reptile.local_ray():
        return [
            reptile.train(
                photo_store,
                out=tmp_path_factory.mktemp("run"),
                steps=2,
                workers=worker_count,
                settings=overrides,
            )
            for worker_count in (1, 2)
        ]


@pytest.mark.ray
def test_encoder_weights_are_independent_of_worker_count(encoder_results):
    assert encoder_results[0].weights_sha256 == encoder_results[1].weights_sha256


@pytest.mark.ray
def test_train_starts_from_photographs_model(encoder_results):
    initial_weights = Model.load("photographs").parameters.weights
    weights = Model.load(encoder_results[0].model).parameters.weights
    assert 0 < abs(weights - initial_weights).max() < 0.01


@pytest.mark.ray
def test_checkpoint_omits_frozen_blocks(encoder_results):
    path = max(Path(encoder_results[0].run, "checkpoints").iterdir())
    parameters = Checkpoint.load(path).model.parameters
    assert len(parameters.weights) + len(parameters.statistics) < 5.4e6  # 3 of the 12 blocks


@pytest.mark.ray
def test_evaluate_reproduces_held_out_accuracy_of_encoder(encoder_results, photo_store):
    score = reptile.evaluate(encoder_results[0].model, photo_store, episodes=4)
    assert score.accuracy == encoder_results[0].held_out[0].accuracy
