"""Converts Keras models to LiteRT."""

from collections.abc import Callable
from typing import Any

from reptile.backend.runtime import keras, tf
from reptile.system.process import suppress_native_output


def convert_to_litert(
    model: keras.Model, *, quantize: bool, postprocess: Callable[[Any], Any] | None = None
) -> bytes:
    """Convert a model to a LiteRT file that takes one example per call.

    Args:
        model: A model with one input.
        quantize: Whether to store weights as int8, and compute products in int8.
        postprocess: TensorFlow operations to apply to the model's outputs.

    Returns:
        The bytes of a .tflite file.
    """

    def run_model(inputs: tf.Tensor) -> Any:
        outputs = model(inputs)
        return postprocess(outputs) if postprocess else outputs

    signature = [tf.TensorSpec((1, *model.input.shape[1:]), name="inputs")]
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    module.serve = tf.function(run_model, signature, autograph=False)
    with suppress_native_output(include_stdout=True):
        function = module.serve.get_concrete_function()
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
        return bytes(converter.convert())
