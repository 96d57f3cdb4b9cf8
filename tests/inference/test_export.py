import json
import subprocess
import sys

import numpy as np
import pytest

from reptile import Classifier, UserError
from reptile.data.sources.synthetic import draw_scribble
from tests.inference.drawings import make_drawings

CLASS_NAMES = ["=1+1", "<i>猫", "two\nlines\t\x1b", "[red]é"]

SCRIPT_WITHOUT_REPTILE = """
import glob, json, sys
sys.modules["reptile"] = sys.modules["pipeline"] = None
import keras, numpy as np, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from mine_inputs import preprocess

def decode_names(names):
    return [name.decode() for name in tf.convert_to_tensor(names).numpy()]

inputs = preprocess(sorted(glob.glob("*.jpg")))
saved_model = tf.saved_model.load("mine")
runner = Interpreter("mine.tflite").get_signature_runner()
rows = [runner(inputs=image[None]) for image in inputs]
outputs_by_format = {
    "keras": keras.saving.load_model("mine.keras").predict(inputs, verbose=0),
    "saved_model": saved_model.serve(inputs),
    "litert": {key: np.concatenate([row[key] for row in rows]) for key in rows[0]},
}
results = {"classes": decode_names(saved_model.classes())}
for name, outputs in outputs_by_format.items():
    results[name] = {"label": decode_names(outputs["label"])}
    for key in ("probabilities", "probability", "match"):
        results[name][key] = np.asarray(outputs[key]).tolist()
print(json.dumps(results))
"""


@pytest.fixture(scope="module", params=["prototype", "tutorial"])
def exported(request, models, tmp_path_factory):
    """A classifier, its query paths, and what its exports output in a process without reptile."""
    directory = tmp_path_factory.mktemp("export")
    pairs = [(index, shot) for index in range(len(CLASS_NAMES)) for shot in range(index + 1)]
    classifier = Classifier(models[request.param]).fit(
        [draw_scribble(index, 0, shot) for index, shot in pairs],
        [CLASS_NAMES[index] for index, _ in pairs],
    )
    for name in ("mine.keras", "mine", "mine.tflite"):
        classifier.export(directory / name)
    for index in range(len(CLASS_NAMES)):
        draw_scribble(index, 0, 0).save(directory / f"{index} é.jpg")
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITHOUT_REPTILE],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return classifier, sorted(directory.glob("*.jpg")), json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["keras", "saved_model", "litert"])
def test_export_predicts_as_classifier_without_reptile(exported, export_format):
    classifier, queries, results = exported
    outputs = results[export_format]
    predictions = classifier.judge(queries)
    assert outputs["label"] == [prediction.label for prediction in predictions]
    assert outputs["match"] == [prediction.match for prediction in predictions]
    expected = [prediction.probability for prediction in predictions]
    np.testing.assert_allclose(outputs["probability"], expected, atol=1e-3)
    expected = classifier.predict_proba(queries)
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-4)


@pytest.mark.slow
def test_export_keeps_control_characters_in_class_names(exported):
    _, _, results = exported
    assert results["classes"] == sorted(CLASS_NAMES)


@pytest.mark.slow
def test_export_requires_force_to_replace(exported):
    classifier, queries, _ = exported
    with pytest.raises(UserError, match="--force"):
        classifier.export(queries[0].with_name("mine.keras"))


def test_export_accepts_class_name_reserved_by_keras(tmp_path):
    import keras

    images, _ = make_drawings(range(2), [0])
    Classifier().fit(images, ["[UNK]", "?"]).export(tmp_path / "a.keras")
    vocabulary = keras.saving.load_model(tmp_path / "a.keras").get_layer("label").get_vocabulary()
    assert vocabulary == ["?", "[UNK]"]


def test_export_rejects_unsupported_suffix(classifier, tmp_path):
    with pytest.raises(UserError, match=r"Cannot export to \.onnx"):
        classifier.export(tmp_path / "y.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_export_rejects_network_with_support_statistics(models, tmp_path):
    classifier = Classifier.load(models["paper-5way"]).fit(*make_drawings(range(2), [0]))
    with pytest.raises(UserError, match="needs the support set"):
        classifier.export(tmp_path / "paper.keras")


def test_export_keeps_user_files_in_shared_package(classifier, tmp_path):
    classifier.export(tmp_path / "m.keras")
    (tmp_path / "m_inputs" / "mine.py").touch()
    classifier.export(tmp_path / "m.tflite")
    assert (tmp_path / "m_inputs" / "mine.py").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.keras", "m.tflite", "m_inputs"]
