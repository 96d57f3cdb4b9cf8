import io
from contextlib import redirect_stderr

import keras
import numpy as np
import pytest

import reptile
from reptile import Episode, EpisodeLoader, Learner, Model, UserError
from reptile.sampling.task_samplers import create_task_sampler
from tests.support.datasets import make_feature_dataset


@pytest.fixture
def feature_episode():
    return next(EpisodeLoader(*make_feature_dataset(), queries=2, seed=0))


@pytest.fixture(scope="module")
def drawing_model_and_log(store):
    learner = Learner(settings={"network.widths": [8, 8], "task.ways": 9})
    with redirect_stderr(io.StringIO()) as log:
        learner.step(EpisodeLoader.from_store(store, ways=6, queries=7, seed=0).batch(3))
    return learner.model, log.getvalue()


def flatten_weights(layer):
    return np.concatenate([weight.ravel() for weight in layer.get_weights()])


def convert_to_episode(batches):
    """Return the first batch of a 2-shot training task as a 1-shot episode with 1 query."""
    inputs = batches.inputs[0]
    labels = batches.labels[0]
    rows = np.arange(len(labels))
    return Episode(
        inputs[::2], labels[::2], inputs[1::2], labels[1::2], labels[::2], rows[::2], rows[1::2]
    )


@pytest.mark.slow
def test_learner_improves_accuracy_on_unseen_classes():
    features, labels = make_feature_dataset(class_count=80)
    loader = EpisodeLoader(features[:720], labels[:720], ways=16, shots=2, queries=2, seed=0)
    test_set = EpisodeLoader(features[720:], labels[720:], shots=1, queries=5, seed=0).take(50)
    learner = Learner(steps=200)
    learner.step(loader.batch(2))
    initial_accuracy = reptile.evaluate(learner.model, test_set).accuracy
    for _ in range(199):
        learner.step(loader.batch(2))
    assert reptile.evaluate(learner.model, test_set).accuracy > initial_accuracy + 0.2


@pytest.mark.slow
def test_learner_agrees_with_train_on_same_tasks(train_locally, build_store, tmp_path):
    # With 2 examples per class, every inner step of either API sees the whole task, and only the
    # order within a batch differs. SGD keeps the resulting rounding errors small.
    store = build_store(make_feature_dataset(example_count=2))
    settings = {
        "network.widths": [16, 8],
        "task": {"ways": 6, "shots": 2},
        "inner": {"optimizer": "sgd", "rate": 0.02},
        "meta": {"steps": 4, "batch_size": 3, "orthogonal": 0.01},
        "evaluation": {"episodes": 2, "validations": 0, "patience": 0},
    }
    expected = Model.load(train_locally(store, out=tmp_path / "run", settings=settings).model)

    task_sampler = create_task_sampler(store, expected.recipe)
    learner = Learner(settings=settings)
    for step in range(4):
        if step == 3:
            previous_weights = learner.model.parameters.weights
        learner.step(
            [convert_to_episode(task_sampler.sample_task(step, task)) for task in range(3)]
        )
    expected_weights = expected.parameters.weights
    assert np.abs(previous_weights - expected_weights).max() > 1e-3  # 100 times the tolerance
    np.testing.assert_allclose(learner.model.parameters.weights, expected_weights, atol=1e-5)


def test_learner_records_episode_sizes_in_recipe(drawing_model_and_log):
    recipe = drawing_model_and_log[0].recipe
    assert (recipe.task.ways, recipe.task.shots, recipe.meta.batch_size) == (6, 6, 3)
    assert not recipe.augment.rotated_classes


def test_learner_warns_about_ignored_setting(drawing_model_and_log):
    assert "ignores task.ways" in drawing_model_and_log[1]


def test_learner_calibrates_model(drawing_model_and_log):
    calibration = drawing_model_and_log[0].calibration
    assert calibration.mean_similarity < 1
    assert set(calibration.temperatures) == {1, 5}


def test_learner_rejects_unknown_setting_at_construction():
    with pytest.raises(UserError, match=r"Did you mean inner\.rate"):
        Learner(settings={"inner.rat": 1})


def test_learner_rejects_model_access_before_first_step():
    with pytest.raises(UserError, match="before the first step"):
        _ = Learner().model


def test_learner_rejects_backbone_for_other_input_shape(feature_episode):
    learner = Learner(backbone=keras.Sequential([keras.layers.Conv2D(4, 3)]))
    with pytest.raises(UserError, match=r"shape \(16,\)") as error:
        learner.step(feature_episode)
    assert "register" not in str(error.value)


def test_learner_trains_only_unfrozen_layers_from_backbone_weights(feature_episode):
    frozen_layer = keras.layers.Dense(8, trainable=False)
    trainable_layer = keras.layers.Dense(4)
    backbone = keras.Sequential([keras.Input((16,)), frozen_layer, trainable_layer])
    rng = np.random.default_rng(0)
    backbone.set_weights([rng.normal(size=weight.shape) for weight in backbone.weights])
    frozen_weights = flatten_weights(frozen_layer)
    initial_weights = flatten_weights(trainable_layer)
    learner = Learner(backbone=backbone)
    learner.step(feature_episode)
    assert (learner.model.parameters.statistics == frozen_weights).all()
    assert 0 < np.abs(learner.model.parameters.weights - initial_weights).max() < 0.05
