"""Meta-training tasks. Each is a pure function of (seed, meta-step, task index)."""

from typing import Protocol

import numpy as np

from reptile.config import AugmentationConfig, InnerLoopConfig, Recipe, TaskConfig
from reptile.data.class_index import ClassIndex
from reptile.data.store import Store
from reptile.sampling.augmentation import list_orientations, orient_images
from reptile.sampling.batches import (
    PADDING,
    QUERY,
    SUPPORT,
    BatchIndexer,
    InnerLoopBatches,
    create_batch_indexer,
    make_classification_batches,
    make_regression_batches,
)
from reptile.sampling.episode import PADDING_INDEX
from reptile.sampling.episode_samplers import IntRange, RegressionEpisodeSampler, sample_classes
from reptile.system.arrays import AnyArray, Float32Array, IndexArray
from reptile.system.rng import RandomStream, create_rng

_MAX_BANDWIDTH_TASKS = 500  # tasks read to estimate the between-task variance


class TaskSampler(Protocol):
    """A source of meta-training tasks."""

    def sample_task(self, step: int, task_index: int) -> InnerLoopBatches:
        """Sample one task. The result does not depend on earlier calls.

        Args:
            step: The meta-step, from 0.
            task_index: The task's index in the meta-batch.

        Returns:
            The batches of the task's inner loop.
        """


class ClassificationTaskSampler:
    """Samples augmented N-way classification tasks."""

    def __init__(
        self,
        inputs: AnyArray,
        class_index: ClassIndex,
        *,
        task: TaskConfig,
        augmentation: AugmentationConfig,
        batch_indexer: BatchIndexer,
        seed: int,
    ) -> None:
        """Select the classes that have at least `task.shots` examples.

        Args:
            inputs: Shape (examples, ...).
            class_index: The rows of `inputs` that may be sampled.
            task: The ways, the shots and the fraction of grouped tasks.
            augmentation: The augmentation to sample.
            batch_indexer: Assigns a task's examples to inner steps.
            seed: Random seed.
        """
        self._inputs = inputs
        self._class_index = class_index.select_classes(class_index.sizes >= task.shots)
        self._task = task
        self._augmentation = augmentation
        self._batch_indexer = batch_indexer
        self._seed = seed

    def sample_task(self, step: int, task_index: int) -> InnerLoopBatches:
        """Return the batches of task `task_index` of meta-step `step`."""
        rng = create_rng(self._seed, RandomStream.TASKS, step, task_index)
        classes, orientations = self._sample_oriented_classes(rng)
        max_count = self._batch_indexer.max_examples_per_class
        counts = np.minimum(self._class_index.sizes[classes], max_count)
        inputs = self._inputs[self._class_index.sample_rows(rng, classes, counts)]
        labels = np.arange(len(classes)).repeat(counts)
        for orientation in np.unique(orientations[orientations > 0]):
            has_orientation = orientations[labels] == orientation
            inputs[has_orientation] = orient_images(inputs[has_orientation], int(orientation))
        batch_indices = self._batch_indexer.make_batch_indices(labels, rng)
        return make_classification_batches(inputs, labels, batch_indices, self._augmentation, rng)

    def _sample_oriented_classes(self, rng: np.random.Generator) -> tuple[IndexArray, IndexArray]:
        """Return class indices and an orientation for each, both of shape (ways,)."""
        ways = self._task.ways
        is_grouped = rng.random() < self._task.grouped
        groups = self._class_index.group_members if is_grouped else []
        classes, group_sizes = sample_classes(rng, len(self._class_index), ways, groups)
        # A group shares one orientation, so that its classes stay hard to tell apart.
        orientations = rng.choice(list_orientations(self._augmentation), len(group_sizes))
        return classes, orientations.repeat(group_sizes)[:ways]


class RegressionTaskSampler:
    """Samples a task of a table, with new support rows and query rows for each inner step."""

    def __init__(
        self,
        inputs: AnyArray,
        targets: Float32Array,
        task_index: ClassIndex,
        timestamps: AnyArray | None,
        *,
        task: TaskConfig,
        augmentation: AugmentationConfig,
        inner_loop: InnerLoopConfig,
        seed: int,
    ) -> None:
        """Estimate the scale of the per-task feature shift.

        Args:
            inputs: Shape (rows, features).
            targets: Shape (rows,).
            task_index: The rows that may be sampled, by task, sorted by time.
            timestamps: Shape (rows,). If given, support rows strictly precede query rows.
            task: `shots` is the maximum number of support rows in a step.
            augmentation: `task_shift` scales the random shift of each task's features.
            inner_loop: The step count. `batch_size` is the maximum number of query rows in a step.
            seed: Random seed.
        """
        self._inputs = inputs
        self._targets = targets
        self._step_count = inner_loop.steps
        self._seed = seed
        self._episode_sampler = RegressionEpisodeSampler(
            task_index, timestamps, IntRange(0, task.shots), inner_loop.batch_size
        )
        self._column_roles = np.repeat([SUPPORT, QUERY], [task.shots, inner_loop.batch_size])
        bandwidths = _estimate_bandwidths(inputs, self._episode_sampler.class_index)
        self._shift_stds = augmentation.task_shift * bandwidths

    def sample_task(self, step: int, task_index: int) -> InnerLoopBatches:
        """Return the batches of task `task_index` of meta-step `step`."""
        rng = create_rng(self._seed, RandomStream.TASKS, step, task_index)
        sampler = self._episode_sampler
        task = int(rng.integers(len(sampler.class_index)))
        rows = np.array([sampler.sample_task_rows(rng, task) for _ in range(self._step_count)])
        is_padding = rows == PADDING_INDEX
        roles = np.where(is_padding, PADDING, self._column_roles)
        # Pad with a row of this task: index -1 would read the store's last row, of any split.
        rows = np.where(is_padding, rows.max(), rows)
        shift = self._shift_stds * rng.standard_normal(len(self._shift_stds), np.float32)
        return make_regression_batches(self._inputs[rows] + shift, self._targets[rows], roles, rng)


def create_task_sampler(store: Store, recipe: Recipe) -> TaskSampler:
    """Create the sampler of a run's tasks, which can reach only the train split.

    Args:
        store: The run's data.
        recipe: The run's resolved recipe.

    Returns:
        A regression sampler for a store with targets, otherwise a classification sampler.
    """
    class_index = store.get_class_index("train")
    if store.targets is not None:
        return RegressionTaskSampler(
            store.inputs,
            store.targets,
            class_index,
            store.timestamps,
            task=recipe.task,
            augmentation=recipe.augment,
            inner_loop=recipe.inner,
            seed=recipe.seed,
        )
    batch_indexer = create_batch_indexer(
        recipe.network.objective,
        steps=recipe.inner.steps,
        shots=recipe.task.shots,
        batch_size=recipe.inner.batch_size,
    )
    return ClassificationTaskSampler(
        store.inputs,
        class_index,
        task=recipe.task,
        augmentation=recipe.augment,
        batch_indexer=batch_indexer,
        seed=recipe.seed,
    )


def _estimate_bandwidths(inputs: AnyArray, task_index: ClassIndex) -> Float32Array:
    """Return the noise scale of each feature, shape (features,).

    A feature that is constant within a task, such as a patient's age, lets the network memorize
    the tasks. Its bandwidth is the between-task standard deviation over √(task count).
    """
    task_count = min(len(task_index), _MAX_BANDWIDTH_TASKS)
    task_inputs = [inputs[task_index.get_class_rows(task)] for task in range(task_count)]
    mean_variances = [rows.var(axis=0) / max(1, len(rows) - 1) for rows in task_inputs]
    task_means = [rows.mean(axis=0) for rows in task_inputs]
    between_task_variance = np.var(task_means, axis=0) - np.mean(mean_variances, axis=0)
    return np.asarray(np.sqrt(between_task_variance.clip(0) / len(task_index)), np.float32)
