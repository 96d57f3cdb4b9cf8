"""A Keras model as a pure function of its parameters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters, WeightShapes
from reptile.backend.runtime import keras, tf
from reptile.system.arrays import Float32Array


class DeviceParameters(NamedTuple):
    """`Parameters` on the device, with one tensor for each variable."""

    weights: list[tf.Tensor]
    statistics: list[tf.Tensor]
    moments: list[tf.Tensor]

    def flatten(self) -> Parameters:
        """Concatenate each list into one vector, which stays on the device."""
        return Parameters(*map(_concatenate_flat, self))


class StatelessNetwork:
    """Calls a Keras model with given parameters. Its own variables are never changed.

    Attributes:
        model: The Keras model, whose variables hold the initial values.
        weight_shapes: The shape of each trainable variable.
    """

    def __init__(self, model: keras.Model) -> None:
        """Wrap a built `model`."""
        self.model = model
        self.weight_shapes = [tuple(variable.shape) for variable in model.trainable_variables]
        self._statistic_shapes = [tuple(variable.shape) for variable in _get_statistics(model)]

    def unflatten_parameters(self, parameters: Parameters) -> DeviceParameters:
        """Split flat vectors into the model's variables. `parameters.moments` may be empty."""
        moment_shapes = self.weight_shapes if parameters.moments.shape[0] else []
        return DeviceParameters(
            weights=_split_vector(parameters.weights, self.weight_shapes),
            statistics=_split_vector(parameters.statistics, self._statistic_shapes),
            moments=_split_vector(parameters.moments, moment_shapes),
        )

    def run_forward(
        self,
        parameters: DeviceParameters,
        inputs: tf.Tensor,
        *,
        training: bool,
        seed: tf.Tensor = (0, 0),
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Run the model.

        Args:
            parameters: The values of its variables.
            inputs: float32, shape (batch, ...).
            training: Whether batch normalization and dropout are in training mode.
            seed: Seeds stochastic layers, shape (2,).

        Returns:
            The outputs, and the statistics after this batch.
        """
        variables = self.model.non_trainable_variables
        statistics = iter(parameters.statistics)
        values = [
            next(statistics) if _is_statistic(variable) else _reseed_variable(variable, seed, index)
            for index, variable in enumerate(variables)
        ]
        outputs, values = self.model.stateless_call(
            parameters.weights, values, inputs, training=training
        )
        pairs = zip(variables, values, strict=True)
        return outputs, [value for variable, value in pairs if _is_statistic(variable)]


def read_parameters(model: keras.Model) -> Parameters:
    """Return the current variables of `model` as flat vectors, with no optimizer moments."""

    def flatten_variables(variables: Sequence[keras.Variable]) -> Float32Array:
        values = [np.ravel(variable.numpy()) for variable in variables]
        return np.concatenate([np.zeros(0), *values], dtype=np.float32)

    return Parameters(
        weights=flatten_variables(model.trainable_variables),
        statistics=flatten_variables(_get_statistics(model)),
        moments=np.zeros(0, np.float32),
    )


def assign_parameters(model: keras.Model, parameters: Parameters) -> None:
    """Set the variables of `model` to `parameters`, so that it can be exported."""
    values = StatelessNetwork(model).unflatten_parameters(parameters)
    variables = [*model.trainable_variables, *_get_statistics(model)]
    for variable, value in zip(variables, [*values.weights, *values.statistics], strict=True):
        variable.assign(value)


def _get_statistics(model: keras.Model) -> list[keras.Variable]:
    return [variable for variable in model.non_trainable_variables if _is_statistic(variable)]


def _is_statistic(variable: keras.Variable) -> bool:
    return "float" in variable.dtype


def _reseed_variable(variable: keras.Variable, seed: tf.Tensor, variable_index: int) -> tf.Tensor:
    """Derive a stochastic layer's state from `seed`. Other integer variables keep their value."""
    if variable.name != "seed_generator_state":
        return variable.value
    return tf.cast(tf.random.fold_in(seed, variable_index) % 2**30, variable.dtype)


def _split_vector(vector: tf.Tensor, shapes: WeightShapes) -> list[tf.Tensor]:
    parts = tf.split(vector, [math.prod(shape) for shape in shapes]) if shapes else []
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def _concatenate_flat(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.zeros(0), *(tf.reshape(tensor, [-1]) for tensor in tensors)], 0)
