"""Writes a fitted classifier as a `.keras` file, a `.tflite` file or a SavedModel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reptile.backend.dinov2 import build_frozen_blocks
from reptile.backend.layer_factory import Tensor
from reptile.backend.litert import convert_to_litert
from reptile.backend.network_builder import build_inference_network
from reptile.backend.runtime import keras, tf
from reptile.backend.stateless_network import assign_parameters
from reptile.data.preprocessors import create_preprocessor
from reptile.modeling.heads import LinearReadout
from reptile.modeling.model import Model
from reptile.modeling.open_set import OpenSetDetector
from reptile.system.arrays import Float32Array

ops = keras.ops


def write_classifier(
    model: Model,
    readout: LinearReadout,
    detector: OpenSetDetector | None,
    class_names: Sequence[str],
    path: Path,
) -> None:
    """Write a model with the outputs `probabilities`, `probability`, `match` and `label`.

    Args:
        model: Holds the network's weights, after any fine-tuning.
        readout: Maps the network's outputs to calibrated logits.
        detector: Rejects queries of unknown classes, if the model supports that.
        class_names: The label of each logit.
        path: Its suffix selects the format: `.keras`, `.tflite`, or else a SavedModel.
    """
    # Bytes of a file name that are not UTF-8 have no representation in a string tensor.
    labels = [name.encode(errors="backslashreplace").decode() for name in class_names]
    classifier = _build_classifier(model, readout, detector)
    if path.suffix == ".tflite":
        quantize = create_preprocessor(model.preprocessing).is_pretrained
        _write_litert(classifier, labels, path, quantize=quantize)
    elif path.suffix == ".keras":
        _add_label_output(classifier, labels).save(path)
    else:
        _write_saved_model(_add_label_output(classifier, labels), labels, path)


def _build_classifier(
    model: Model, readout: LinearReadout, detector: OpenSetDetector | None
) -> keras.Model:
    preprocessor = create_preprocessor(model.preprocessing)
    network = build_inference_network(model.recipe, model.preprocessing)
    assign_parameters(network, model.parameters)
    stages = [build_frozen_blocks(), network] if preprocessor.is_pretrained else [network]
    inputs = keras.Input(stages[0].input.shape[1:], name="inputs")
    outputs = inputs
    for stage in stages:
        outputs = stage(outputs)

    logits = _apply_affine(outputs, readout.weights, readout.bias)
    probabilities = keras.layers.Softmax(name="probabilities")(logits)
    probability = ops.max(probabilities, axis=1)
    is_match = probability > 0
    if detector:
        known_probability, is_match = detector.score_queries(outputs, probabilities, _KerasOps)
        probability = probability * known_probability
    if preprocessor.is_image:  # the exported `preprocess` turns an invalid query into zeros
        is_valid = ops.max(inputs, axis=(1, 2, 3)) > 0
        probability = probability * ops.cast(is_valid, "float32")
        is_match = ops.logical_and(is_match, is_valid)
    results = {"probabilities": probabilities, "probability": probability, "match": is_match}
    return keras.Model(inputs, results)


def _add_label_output(classifier: keras.Model, labels: list[str]) -> keras.Model:
    reserved_token = "?" + max(labels, key=len)  # Keras reserves one, which must be no label
    lookup = keras.layers.StringLookup(
        vocabulary=labels, oov_token=reserved_token, num_oov_indices=0, invert=True, name="label"
    )
    label = lookup(ops.argmax(classifier.output["probabilities"], 1))
    return keras.Model(classifier.input, {**classifier.output, "label": label}, name="classifier")


def _write_saved_model(classifier: keras.Model, labels: list[str], path: Path) -> None:
    archive = keras.export.ExportArchive()
    archive.track(classifier)
    signature = [tf.TensorSpec(classifier.input.shape, name="inputs")]
    archive.add_endpoint("serve", classifier.__call__, signature)
    archive.add_endpoint("classes", lambda: tf.constant(labels), [])
    archive.write_out(str(path), verbose=False)


def _write_litert(
    classifier: keras.Model, labels: list[str], path: Path, *, quantize: bool
) -> None:
    def add_label(results: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        label = tf.gather(labels, tf.argmax(results["probabilities"], 1))  # it has no lookup layer
        return results | {"label": label}

    path.write_bytes(convert_to_litert(classifier, quantize=quantize, postprocess=add_label))


def _apply_affine(x: Tensor, weights: Float32Array, bias: Float32Array | float = 0.0) -> Tensor:
    """Compute x @ weights.T + bias in a dense layer, so that the file stores them as weights."""
    layer = keras.layers.Dense(len(weights))
    outputs = layer(x)
    layer.set_weights([weights.T, np.broadcast_to(bias, len(weights))])
    return outputs


class _KerasOps:
    """The NumPy functions that `OpenSetDetector.score_queries` calls, on Keras tensors."""

    exp = staticmethod(ops.exp)
    inner = staticmethod(_apply_affine)
    log = staticmethod(ops.log)
    max = staticmethod(ops.max)
    maximum = staticmethod(ops.maximum)
    min = staticmethod(ops.min)
    sum = staticmethod(ops.sum)
    where = staticmethod(ops.where)
