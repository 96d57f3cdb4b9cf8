"""The compiled inner loop: one function for every backbone, head, optimizer and device."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters, WeightShapes, orthogonalize_kernels
from reptile.algorithm.reduction import PartialSum, merge_partial_sums
from reptile.backend.augmentation import augment_images, convert_to_float
from reptile.backend.network_builder import build_training_network, is_xla_faster
from reptile.backend.objectives import create_objective
from reptile.backend.runtime import disable_tf32, keras, tf
from reptile.backend.stateless_network import DeviceParameters, StatelessNetwork, read_parameters
from reptile.config import Recipe
from reptile.sampling.batches import InnerLoopBatches
from reptile.system.arrays import Float32Array

# Adam's β₁ is 0, as in the Reptile paper.
ADAM_BETA_2 = 0.999
ADAM_EPSILON = 1e-8


class Trajectory(NamedTuple):
    """The end of an inner loop: the parameters after and before its last step, and its loss."""

    final: DeviceParameters
    penultimate: DeviceParameters
    mean_loss: tf.Tensor


class InnerLoop:
    """Adapts a network to tasks. Parameters are passed in and returned; none are retained.

    Attributes:
        network: The network that it adapts.
        compiled_delta: The `tf.function` from (parameters, optimizer step, batches) to the
            summed delta and loss.
    """

    def __init__(self, recipe: Recipe, input_shape: tuple[int, ...]) -> None:
        """Build the network of `recipe` for examples of `input_shape`. It compiles on first use."""
        self.network = StatelessNetwork(self._build_network(recipe, input_shape))
        self._objective = create_objective(recipe)
        self._config = recipe.inner
        self._is_first_order_maml = recipe.meta.first_order_maml
        self._allows_tf32 = recipe.network.precision == "auto" and self._objective.TOLERATES_TF32
        self._augment_images = tf.function(augment_images, jit_compile=True, autograph=False)
        self.compiled_delta = tf.function(
            self._compute_delta, jit_compile=self._uses_xla(recipe), autograph=False
        )

    @property
    def weight_shapes(self) -> WeightShapes:
        """The shape of each trainable variable."""
        return self.network.weight_shapes

    def create_initial_parameters(self) -> Parameters:
        """Return the seeded weights and statistics, with zero moments if the optimizer is Adam."""
        parameters = read_parameters(self.network.model)
        if self._config.optimizer == "adam":
            return parameters._replace(moments=np.zeros_like(parameters.weights))
        return parameters

    def compute_deltas(
        self,
        parameters: Parameters,
        meta_step: int,
        tasks: Iterable[InnerLoopBatches],
        first_task_index: int = 0,
    ) -> list[PartialSum]:
        """Adapt to each task from the same parameters.

        Args:
            parameters: The initialization θ.
            meta_step: Number of completed meta-steps, for Adam's bias correction.
            tasks: The batches of consecutive tasks.
            first_task_index: Index of the first of them within the meta-step.

        Returns:
            The merged sums of φᵢ − θ and of the mean inner losses.
        """
        initial = tf.nest.map_structure(tf.constant, parameters)  # copied to the device once
        optimizer_step = tf.constant(meta_step * self._config.steps, tf.float32)
        partial_sums: list[PartialSum] = []
        task_index = first_task_index
        with self.apply_precision():
            for task_count, batches in self._group_tasks(tasks):
                delta, loss = self.compiled_delta(initial, optimizer_step, batches)
                delta = Parameters(*map(np.asarray, delta))
                partial_sum = PartialSum(task_index, task_count, delta, float(loss))
                partial_sums = merge_partial_sums(partial_sums, [partial_sum])
                task_index += task_count
        return partial_sums

    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        """Compute `meta_optimizer.orthogonalize_kernels` for this network's variables."""
        return orthogonalize_kernels(direction, target_rms, self.weight_shapes)

    def apply_precision(self) -> AbstractContextManager[None]:
        """Return a context in which a GPU uses TF32 only if the recipe and the loss allow it."""
        return nullcontext() if self._allows_tf32 else disable_tf32()

    def adapt_parameters(
        self, initial: DeviceParameters, optimizer_step: tf.Tensor, batches: InnerLoopBatches
    ) -> Trajectory:
        """Take one optimizer step on each batch. Call this inside a `tf.function`.

        Args:
            initial: The parameters to start from.
            optimizer_step: Number of steps behind `initial.moments`, as a float32 scalar.
            batches: One task's batches.
        """
        inputs = self._prepare_inputs(batches)
        step_count = inputs.shape[0]

        def run_step(
            index: tf.Tensor, current: DeviceParameters, _: DeviceParameters, loss_sum: tf.Tensor
        ) -> tuple[tf.Tensor, DeviceParameters, DeviceParameters, tf.Tensor]:
            updated, loss = self._take_step(
                current,
                optimizer_step + tf.cast(index + 1, tf.float32),
                inputs[index],
                batches.labels[index],
                seed=tf.stack([batches.seed, index]),
            )
            return index + 1, updated, current, loss_sum + loss

        _, final, penultimate, loss_sum = tf.while_loop(
            lambda index, *_: index < step_count,
            run_step,
            (0, initial, initial, 0.0),
            parallel_iterations=1,
        )
        return Trajectory(final, penultimate, loss_sum / step_count)

    def _build_network(self, recipe: Recipe, input_shape: tuple[int, ...]) -> keras.Model:
        return build_training_network(recipe, input_shape)

    def _uses_xla(self, recipe: Recipe) -> bool:
        return is_xla_faster(recipe.network)

    def _group_tasks(
        self, tasks: Iterable[InnerLoopBatches]
    ) -> Iterator[tuple[int, InnerLoopBatches]]:
        """Yield the task count and the batches of each call to the compiled function."""
        # One task at a time, so that its bits do not depend on the others.
        return ((1, batches) for batches in tasks)

    def _compute_delta(
        self, parameters: Parameters, optimizer_step: tf.Tensor, batches: InnerLoopBatches
    ) -> tuple[Parameters, tf.Tensor]:
        initial = self.network.unflatten_parameters(parameters)
        delta, loss = self._compute_device_delta(initial, optimizer_step, batches)
        return delta.flatten(), loss

    def _compute_device_delta(
        self, initial: DeviceParameters, optimizer_step: tf.Tensor, batches: InnerLoopBatches
    ) -> tuple[DeviceParameters, tf.Tensor]:
        trajectory = self.adapt_parameters(initial, optimizer_step, batches)
        if self._is_first_order_maml:  # its delta is the last inner step alone
            initial = initial._replace(weights=trajectory.penultimate.weights)
        return tf.nest.map_structure(tf.subtract, trajectory.final, initial), trajectory.mean_loss

    def _prepare_inputs(self, batches: InnerLoopBatches) -> tf.Tensor:
        """Convert the inputs to float32, and augment those of all steps at once."""
        inputs = convert_to_float(batches.inputs)
        if not batches.warp_coefficients.shape[-1]:
            return inputs
        augmented = self._augment_images(
            tf.reshape(inputs, (-1, *inputs.shape[-3:])),
            tf.reshape(batches.warp_coefficients, (-1, *batches.warp_coefficients.shape[-2:])),
            tf.reshape(batches.color_jitter, (-1, *batches.color_jitter.shape[-2:])),
        )
        return tf.reshape(augmented, inputs.shape)

    def _take_step(
        self,
        parameters: DeviceParameters,
        optimizer_step: tf.Tensor,
        inputs: tf.Tensor,
        labels: tf.Tensor,
        seed: tf.Tensor,
    ) -> tuple[DeviceParameters, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(parameters.weights)
            outputs, statistics = self.network.run_forward(
                parameters, inputs, training=True, seed=seed
            )
            loss = self._objective.compute_loss(outputs, labels)
        gradients = tape.gradient(loss, parameters.weights, unconnected_gradients="zero")

        updates = gradients
        moments = parameters.moments
        learning_rate = self._config.rate
        if self._config.optimizer == "adam":
            moments = [
                ADAM_BETA_2 * moment + (1 - ADAM_BETA_2) * gradient * gradient
                for moment, gradient in zip(moments, gradients, strict=True)
            ]
            updates = [
                gradient / (tf.sqrt(moment) + ADAM_EPSILON)
                for moment, gradient in zip(moments, gradients, strict=True)
            ]
            learning_rate *= tf.sqrt(1 - ADAM_BETA_2**optimizer_step)  # bias correction
        weights = [
            weight - learning_rate * update
            for weight, update in zip(parameters.weights, updates, strict=True)
        ]
        return DeviceParameters(weights, statistics, moments), loss
