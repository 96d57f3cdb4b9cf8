"""`Classifier` on photos, through the pretrained encoder."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from reptile import Classifier, UserError
from reptile.data.sources.synthetic import draw_scribble
from reptile.inference import support_set
from tests.support.images import make_labeled_photo, write_labeled_photos

QUERIES = [make_labeled_photo(label, 10 + index) for label in range(8) for index in range(5)]
QUERY_LABELS = [f"class{label}" for label in range(8) for _ in range(5)]


@pytest.fixture(scope="module")
def photo_directory(encoder, tmp_path_factory):
    return write_labeled_photos(tmp_path_factory.mktemp("photos"), range(8), range(4))


@pytest.fixture(scope="module")
def classifier_path(photo_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "photos.h5"
    Classifier().fit_folder(photo_directory).save(path)
    return path


@pytest.fixture(scope="module")
def adapted(classifier_path):
    return Classifier.load(classifier_path)


@pytest.fixture(scope="module")
def unadapted(photo_directory):
    return Classifier(adapt=False).fit_folder(photo_directory)


def test_fit_selects_and_fine_tunes_encoder(adapted):
    assert adapted.state.model.preprocessing.encoder == "dinov2-small"
    assert adapted.state.is_adapted


def test_fine_tuning_improves_on_frozen_features(adapted, unadapted):
    baseline_accuracy = unadapted.score(QUERIES, QUERY_LABELS)
    assert adapted.score(QUERIES, QUERY_LABELS) >= baseline_accuracy + 0.1


def test_fit_succeeds_when_cache_is_read_only(unadapted, monkeypatch):
    def refuse_cache(name):  # permissions would not stop a test that runs as root
        raise UserError(f"Cannot write to the cache {name}.")

    monkeypatch.setattr(support_set, "get_cache_directory", refuse_cache)
    photos = QUERIES[:10:5]
    assert Classifier().fit(photos, [0, 1]).predict(photos).tolist() == [0, 1]


def test_transform_is_independent_of_other_queries(adapted):
    expected = adapted.transform(QUERIES[3:4])[0]
    np.testing.assert_array_equal(adapted.transform(QUERIES[:9])[3], expected)


def test_predict_proba_is_thread_safe_within_and_across_classifiers(adapted, unadapted):
    def predict_one(call):
        classifier, query = call
        return classifier.predict_proba([query])

    calls = [(classifier, query) for query in QUERIES[::7] for classifier in (adapted, unadapted)]
    expected = [predict_one(call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(predict_one, calls))
    np.testing.assert_array_equal(actual, expected)


def test_predict_does_not_import_tensorflow(photo_directory, classifier_path):
    script = """
import sys, reptile
print(*reptile.Classifier.load(sys.argv[1]).predict([sys.argv[2]]))
assert "tensorflow" not in sys.modules
"""
    command = [sys.executable, "-c", script, classifier_path, photo_directory / "class2" / "0.png"]
    assert subprocess.check_output(command, text=True) == "class2\n"


def test_judge_rejects_blank_image_and_drawing(adapted):
    queries = [np.full((99, 99, 3), 200, np.uint8), draw_scribble(0, 0, 0)]
    assert [prediction.match for prediction in adapted.judge(queries)] == [False, False]


def test_export_predicts_as_classifier(adapted, tmp_path):
    import keras
    from ai_edge_litert.interpreter import Interpreter

    queries = QUERIES[::10]
    for index, query in enumerate(queries):
        query.save(tmp_path / f"{index}.png")
    adapted.export(tmp_path / "photos.keras")
    adapted.export(tmp_path / "photos.tflite")
    script = """
import numpy, photos_inputs
numpy.save("inputs", photos_inputs.preprocess(f"{index}.png" for index in range(4)))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    inputs = np.load(tmp_path / "inputs.npy")

    expected = adapted.predict_proba(queries)
    keras_outputs = keras.saving.load_model(tmp_path / "photos.keras")(inputs)
    np.testing.assert_allclose(keras_outputs["probabilities"], expected, atol=0.15)
    runner = Interpreter(str(tmp_path / "photos.tflite")).get_signature_runner()
    litert_probabilities = [runner(inputs=image[None])["probabilities"][0] for image in inputs]
    np.testing.assert_allclose(litert_probabilities, expected, atol=0.15)
