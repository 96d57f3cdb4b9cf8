"""The mini-batches of one inner loop, and the order in which they visit a task's examples."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from reptile.config import AugmentationConfig, Recipe
from reptile.data.class_index import ClassIndex
from reptile.sampling.augmentation import (
    MIRRORED,
    drop_patch_tokens,
    orient_images,
    sample_color_jitter,
    sample_warp_coefficients,
)
from reptile.system.arrays import AnyArray, Float32Array, IndexArray

# The role of a row in a regression batch.
PADDING = 0
SUPPORT = 1
QUERY = 2


class InnerLoopBatches(NamedTuple):
    """The inputs of one inner loop.

    Attributes:
        inputs: Shape (steps, batch, ...).
        labels: Class indices, shape (steps, batch). For regression, each row's target and role,
            shape (steps, batch, 2).
        warp_coefficients: Shape (steps, batch, 2, WARP_TERM_COUNT).
        color_jitter: Gains and offsets, shape (steps, batch, 2, channels). Without pixel
            augmentation, the last axis of this and of `warp_coefficients` is empty.
        seed: Scalar seed for stochastic layers, such as dropout.
    """

    inputs: AnyArray
    labels: AnyArray
    warp_coefficients: Float32Array
    color_jitter: Float32Array
    seed: NDArray[np.int32]


class BatchIndexer(Protocol):
    """Assigns a classification task's examples to inner steps."""

    @property
    def max_examples_per_class(self) -> int:
        """The number of examples of each class that a training task should sample."""

    def make_batch_indices(self, labels: IndexArray, rng: np.random.Generator) -> IndexArray:
        """Order a task's examples into batches.

        Args:
            labels: Shape (examples,).
            rng: Source of randomness.

        Returns:
            Indices into `labels`, shape (steps, batch).
        """


@dataclass(frozen=True)
class BalancedBatchIndexer:
    """Gives each step the next `shots` examples of every class, as the prototypical loss needs."""

    steps: int
    shots: int

    @property
    def max_examples_per_class(self) -> int:
        """Enough for every step to see new examples."""
        return self.shots * self.steps

    def make_batch_indices(self, labels: IndexArray, rng: np.random.Generator) -> IndexArray:
        """Return indices of shape (steps, classes × shots). A small class wraps around."""
        class_index = ClassIndex.from_labels(labels)
        counters = np.arange(self.steps * self.shots).reshape(self.steps, 1, self.shots)
        offsets = counters % class_index.sizes[:, None]  # shape (steps, classes, shots)
        indices: IndexArray = class_index.rows[class_index.starts[:, None] + offsets]
        return indices.reshape(self.steps, -1)


@dataclass(frozen=True)
class ShuffledBatchIndexer:
    """Iterates over the examples in epochs, each reshuffled, as in the Reptile paper."""

    steps: int
    shots: int
    batch_size: int

    @property
    def max_examples_per_class(self) -> int:
        """All steps share one sample of `shots` examples."""
        return self.shots

    def make_batch_indices(self, labels: IndexArray, rng: np.random.Generator) -> IndexArray:
        """Return indices of shape (steps, batch_size). A batch may span two epochs."""
        index_count = self.steps * self.batch_size
        epoch_count = math.ceil(index_count / len(labels))
        epochs = rng.permuted(np.tile(np.arange(len(labels)), (epoch_count, 1)), axis=1)
        return epochs.ravel()[:index_count].reshape(self.steps, self.batch_size)


def create_batch_indexer(
    objective: str, *, steps: int, shots: int, batch_size: int
) -> BatchIndexer:
    """Create the batch order that a classification objective needs.

    Args:
        objective: "prototypical" or "cross_entropy".
        steps: Number of inner steps.
        shots: Examples of each class: per step if prototypical, otherwise per task.
        batch_size: Examples per step. The prototypical objective ignores it.

    Returns:
        The batch indexer.
    """
    if objective == "prototypical":
        return BalancedBatchIndexer(steps, shots)
    return ShuffledBatchIndexer(steps, shots, batch_size)


def make_classification_batches(
    inputs: AnyArray,
    labels: IndexArray,
    batch_indices: IndexArray,
    augmentation: AugmentationConfig,
    rng: np.random.Generator,
) -> InnerLoopBatches:
    """Gather a task's examples into batches, and sample their augmentation.

    Args:
        inputs: Shape (examples, ...).
        labels: Class indices, shape (examples,).
        batch_indices: Indices into `inputs`, shape (steps, batch).
        augmentation: The augmentation to sample.
        rng: Source of randomness.

    Returns:
        Batches with flips and token dropout applied. The backend applies the rest.
    """
    inputs = inputs[batch_indices]
    labels = labels[batch_indices]
    if augmentation.token_drop:
        inputs = drop_patch_tokens(inputs, augmentation.token_drop, rng)
    if augmentation.flip:
        is_flipped = rng.random(labels.shape) < 0.5
        inputs[is_flipped] = orient_images(inputs[is_flipped], MIRRORED)
    if not augmentation.transforms_pixels:
        return _make_unwarped_batches(inputs, labels.astype(np.int32), rng)
    return InnerLoopBatches(
        inputs=inputs,
        labels=labels.astype(np.int32),
        warp_coefficients=sample_warp_coefficients(labels, augmentation, rng),
        color_jitter=sample_color_jitter(labels.shape, inputs.shape[-1], augmentation, rng),
        seed=_sample_layer_seed(rng),
    )


def make_regression_batches(
    inputs: AnyArray, targets: AnyArray, roles: IndexArray, rng: np.random.Generator
) -> InnerLoopBatches:
    """Pack a regression task's rows into batches.

    Args:
        inputs: Shape (steps, batch, features).
        targets: Shape (steps, batch).
        roles: PADDING, SUPPORT or QUERY for each row, shape (steps, batch).
        rng: Source of randomness.

    Returns:
        Batches whose labels hold each row's target and role.
    """
    labels = np.stack([targets, roles], axis=-1, dtype=np.float32)
    return _make_unwarped_batches(inputs, labels, rng)


def make_support_batches(
    inputs: AnyArray, labels: AnyArray, recipe: Recipe, rng: np.random.Generator
) -> InnerLoopBatches:
    """Make the batches that fine-tune a model on a support set at test time.

    Args:
        inputs: Shape (examples, ...).
        labels: Class indices or regression targets, shape (examples,).
        recipe: The model's recipe. `evaluation` gives the step count and the batch size.
        rng: Source of randomness.

    Returns:
        `recipe.evaluation.inner_steps` batches. A regression batch is the whole support set.
    """
    steps = recipe.evaluation.inner_steps
    if recipe.network.is_regression:
        rows = np.tile(np.arange(len(labels)), (steps, 1))
        return make_regression_batches(inputs[rows], labels[rows], np.full(rows.shape, QUERY), rng)
    batch_indexer = create_batch_indexer(
        recipe.network.objective,
        steps=steps,
        shots=recipe.task.shots,
        batch_size=recipe.evaluation.batch_size,
    )
    batch_indices = batch_indexer.make_batch_indices(labels, rng)
    return make_classification_batches(inputs, labels, batch_indices, recipe.augment, rng)


def _make_unwarped_batches(
    inputs: AnyArray, labels: AnyArray, rng: np.random.Generator
) -> InnerLoopBatches:
    no_terms = np.zeros((*labels.shape[:2], 2, 0), np.float32)
    return InnerLoopBatches(inputs, labels, no_terms, no_terms, _sample_layer_seed(rng))


def _sample_layer_seed(rng: np.random.Generator) -> NDArray[np.int32]:
    return np.asarray(rng.integers(2**31), np.int32)
