"""Files that each release wrote must open, and give the predictions recorded beside them."""

from pathlib import Path

import numpy as np
import pytest

from reptile import Classifier, EpisodeLoader, EpisodeSet, Model, Regressor, Store, evaluate
from reptile.system.hdf5 import FORMAT_VERSION
from reptile.training.checkpoint import Checkpoint

DIRECTORIES = [Path(__file__).with_name(f"v{index + 1}") for index in range(FORMAT_VERSION)]
for_all_versions = pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
since_version_2 = pytest.mark.parametrize("directory", DIRECTORIES[1:], ids=lambda path: path.name)


@for_all_versions
def test_store_has_all_examples(directory):
    store = Store.open(directory / "store.h5")
    assert store.inputs.shape == (48, 16, 16, 1)
    assert len(store.paths) == len(store.fingerprints) == 48


@for_all_versions
def test_store_data_sha256_matches_model_provenance(directory):
    expected = Model.load(directory / "model.h5").provenance.data_sha256
    assert Store.open(directory / "store.h5").data_sha256 == expected


@for_all_versions
def test_store_fingerprints_include_those_of_model(directory):
    model = Model.load(directory / "model.h5")
    assert len(model.fingerprints) > 0
    assert np.isin(model.fingerprints, Store.open(directory / "store.h5").fingerprints).all()


@for_all_versions
def test_checkpoint_matches_final_model(directory):
    model = Model.load(directory / "model.h5")
    checkpoint = Checkpoint.load(directory / "checkpoint.h5")
    assert checkpoint.model.weights_sha256 == model.weights_sha256
    assert checkpoint.velocity.shape == model.parameters.weights.shape
    assert checkpoint.history.records[-1].step == model.step


@for_all_versions
def test_saved_episodes_match_resampled_episodes(directory):
    loader = EpisodeLoader.from_store(
        directory / "store.h5", ways=2, shots=1, queries=2, seed=0, episodes=3
    )
    for actual, expected in zip(EpisodeSet.load(directory / "episodes.h5"), loader, strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))


@for_all_versions
def test_model_gives_recorded_probabilities(directory):
    images = Store.open(directory / "store.h5").inputs[:8]
    classifier = Classifier(directory / "model.h5").fit(images[[0, 4]], [0, 1])
    expected = np.loadtxt(directory / "probabilities.txt")
    np.testing.assert_allclose(classifier.predict_proba(images), expected, atol=1e-4)


@since_version_2
def test_classifier_gives_recorded_open_set_probabilities(directory):
    images = Store.open(directory / "store.h5").inputs[:8]
    predictions = Classifier.load(directory / "classifier.h5").judge(images)
    actual = [prediction.probability for prediction in predictions]
    expected = np.loadtxt(directory / "open-set-probabilities.txt")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@since_version_2
def test_classifier_accepts_more_examples(directory):
    image = Store.open(directory / "store.h5").inputs[-1]
    classifier = Classifier.load(directory / "classifier.h5").add([image], [9])
    assert classifier.classes_.tolist() == [0, 1, 9]
    assert classifier.state.describe()["examples"] == 9


@since_version_2
def test_table_store_data_sha256_matches_model_provenance(directory):
    expected = Model.load(directory / "table-model.h5").provenance.data_sha256
    assert Store.open(directory / "table-store.h5").data_sha256 == expected


@since_version_2
def test_table_episodes_give_recorded_error(directory):
    score = evaluate(directory / "table-model.h5", directory / "table-episodes.h5")
    assert score.mse == pytest.approx(47.5946, rel=1e-3)


@since_version_2
def test_table_model_gives_recorded_interval(directory):
    regressor = Regressor(directory / "table-model.h5").fit([[1, 2.0, "north"]], [60])
    interval = regressor.predict_interval([[9, 3.0, "south"]])
    np.testing.assert_allclose(interval, [[45.6886, 68.7692]], rtol=1e-3)
