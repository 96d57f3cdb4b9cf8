"""The inner loop for GPUs: all of a worker's tasks in one XLA program."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, groupby
from typing import override

import numpy as np

from reptile.backend.inner_loop import InnerLoop
from reptile.backend.network_builder import build_vectorizable_network
from reptile.backend.orthogonalization import DeviceOrthogonalizer
from reptile.backend.runtime import is_gpu_visible, keras, tf
from reptile.backend.stateless_network import DeviceParameters
from reptile.config import Recipe
from reptile.sampling.batches import InnerLoopBatches
from reptile.system.arrays import Float32Array

# Input values in one inner step of a program, which bounds its memory. It admits all the tasks
# of every built-in recipe at its default image size.
MAX_VALUES_PER_STEP = 8_000_000


class VectorizedInnerLoop(InnerLoop):
    """Adapts to many tasks at once, and sums their deltas on the device.

    Each parameter gains a leading task axis, and each optimizer step is `InnerLoop`'s own,
    vectorized over that axis. The result depends on how tasks are sharded only by rounding.
    """

    @override
    def __init__(self, recipe: Recipe, input_shape: tuple[int, ...]) -> None:
        super().__init__(recipe, input_shape)
        self._orthogonalizer = DeviceOrthogonalizer(self.weight_shapes)

    @override
    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        return self._orthogonalizer.orthogonalize_kernels(direction, target_rms)

    @override
    def _build_network(self, recipe: Recipe, input_shape: tuple[int, ...]) -> keras.Model:
        return build_vectorizable_network(recipe, input_shape)

    @override
    def _uses_xla(self, recipe: Recipe) -> bool:
        return True

    @override
    def _group_tasks(
        self, tasks: Iterable[InnerLoopBatches]
    ) -> Iterator[tuple[int, InnerLoopBatches]]:
        # The episodes that a Learner is given may differ in size.
        for shape, group in groupby(tasks, key=lambda task: task.inputs.shape):
            max_task_count = max(1, MAX_VALUES_PER_STEP // int(np.prod(shape[1:])))
            for chunk in batched(group, max_task_count, strict=False):
                yield len(chunk), stack_tasks(chunk)

    @override
    def _compute_device_delta(
        self, initial: DeviceParameters, optimizer_step: tf.Tensor, batches: InnerLoopBatches
    ) -> tuple[DeviceParameters, tf.Tensor]:
        task_count = batches.inputs.shape[1]
        replicas = tf.nest.map_structure(
            lambda tensor: tf.broadcast_to(tensor, (task_count, *tensor.shape)), initial
        )
        deltas, loss_sum = super()._compute_device_delta(replicas, optimizer_step, batches)
        return tf.nest.map_structure(lambda delta: tf.reduce_sum(delta, 0), deltas), loss_sum

    @override
    def _take_step(
        self,
        parameters: DeviceParameters,
        optimizer_step: tf.Tensor,
        inputs: tf.Tensor,
        labels: tf.Tensor,
        seed: tf.Tensor,
    ) -> tuple[DeviceParameters, tf.Tensor]:
        take_step = super()._take_step

        def take_task_step(
            task: tuple[DeviceParameters, tf.Tensor, tf.Tensor],
        ) -> tuple[DeviceParameters, tf.Tensor]:
            task_parameters, task_inputs, task_labels = task
            return take_step(task_parameters, optimizer_step, task_inputs, task_labels, seed)

        updated, losses = tf.vectorized_map(
            take_task_step, (parameters, inputs, labels), fallback_to_while_loop=False
        )
        return updated, tf.reduce_sum(losses)


def create_inner_loop(recipe: Recipe, input_shape: tuple[int, ...]) -> InnerLoop:
    """Create the fastest inner loop on this process's device, for examples of `input_shape`."""
    # A user's layers may be stochastic, or have operations that cannot be vectorized or compiled.
    if is_gpu_visible() and recipe.network.backbone != "custom":
        return VectorizedInnerLoop(recipe, input_shape)
    return InnerLoop(recipe, input_shape)


def stack_tasks(tasks: Sequence[InnerLoopBatches]) -> InnerLoopBatches:
    """Stack `tasks` of one shape into arrays of shape (steps, tasks, batch, ...)."""
    return InnerLoopBatches(
        inputs=np.stack([task.inputs for task in tasks], axis=1),
        labels=np.stack([task.labels for task in tasks], axis=1),
        warp_coefficients=np.stack([task.warp_coefficients for task in tasks], axis=1),
        color_jitter=np.stack([task.color_jitter for task in tasks], axis=1),
        seed=tasks[0].seed,  # no built-in backbone uses it
    )
