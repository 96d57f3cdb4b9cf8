"""Fine-tuning on a user's support set: Reptile meta-steps on tasks sampled from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from reptile.algorithm.meta_optimizer import MetaState, Parameters
from reptile.algorithm.meta_step import run_meta_step
from reptile.config import (
    AugmentationConfig,
    InnerLoopConfig,
    MetaOptimizerConfig,
    Recipe,
    TaskConfig,
)
from reptile.data.class_index import ClassIndex
from reptile.data.preprocessors import create_preprocessor
from reptile.modeling.model import Model
from reptile.sampling.batches import create_batch_indexer
from reptile.sampling.task_samplers import ClassificationTaskSampler
from reptile.system.arrays import AnyArray, IndexArray
from reptile.system.progress import report_progress

if TYPE_CHECKING:
    from reptile.backend.inner_loop import InnerLoop

_MIN_CLASS_SIZE = 2  # the loss compares each example with the others of its class


@dataclass(frozen=True)
class FineTuningConfig:
    """Hyperparameters of fine-tuning, tuned on validation sets.

    Attributes:
        learning_rate_scale: Multiplies the inner learning rate that the model was trained with.
        max_epochs: Passes over the support set.
        max_steps: Meta-steps; bounds the running time.
        min_steps: Meta-steps.
        max_learning_rate: Caps the inner rate, which a small outer rate lets a recipe set high.
        examples_per_epoch: The support set needs this many examples for each epoch, since a
            small one overfits quickly.
        batch_size: Target number of examples in an inner step.
        max_ways: Classes in a task.
        inner_steps: Inner steps in a meta-step.
        continuation_scale: Multiplies the step count and the outer rate of a continuation.
        continuation_token_drop: Maximum fraction of patch tokens that a continuation drops.
    """

    learning_rate_scale: float
    max_epochs: int
    max_steps: int
    min_steps: int = 6
    max_learning_rate: float = 0.001
    examples_per_epoch: int = 3
    batch_size: int = 32
    max_ways: int = 16
    inner_steps: int = 2
    continuation_scale: float = 0.6
    continuation_token_drop: float = 0.4


PRETRAINED_CONFIG = FineTuningConfig(learning_rate_scale=1.0, max_epochs=24, max_steps=50)
FROM_SCRATCH_CONFIG = FineTuningConfig(learning_rate_scale=0.3, max_epochs=48, max_steps=60)


class FineTuner:
    """Fine-tunes one model on any subset of a support set, compiling its inner loop once.

    Attributes:
        recipe: The model's recipe with the task, optimizer and step count of fine-tuning.
    """

    def __init__(self, model: Model, inputs: AnyArray, labels: IndexArray) -> None:
        """Size the tasks and the schedule for a support set.

        Args:
            model: The model to fine-tune.
            inputs: Network inputs, shape (examples, ...).
            labels: Class indices, shape (examples,).
        """
        self._model = model
        self._inputs = inputs
        self._labels = labels
        is_pretrained = create_preprocessor(model.preprocessing).is_pretrained
        self._config = PRETRAINED_CONFIG if is_pretrained else FROM_SCRATCH_CONFIG
        self.recipe = _create_recipe(model.recipe, np.bincount(labels), self._config)

    def can_fine_tune(self, indices: IndexArray) -> bool:
        """Check whether tasks can be sampled from a subset.

        Args:
            indices: Example indices.

        Returns:
            Whether at least two classes have two or more of these examples.
        """
        return len(self._create_class_index(indices)) >= 2

    def fine_tune(self, indices: IndexArray, description: str) -> Parameters:
        """Fine-tune from the model's parameters.

        Args:
            indices: The examples to train on.
            description: Title of the progress bar.

        Returns:
            The fine-tuned parameters, without optimizer moments.
        """
        return self._run_meta_steps(
            self._model.parameters,
            indices,
            description,
            meta=self.recipe.meta,
            augmentation=self.recipe.augment,
            seed=self.recipe.seed,
        )

    def continue_fine_tuning(
        self, parameters: Parameters, indices: IndexArray, description: str
    ) -> Parameters:
        """Continue from fine-tuned parameters, with fewer and smaller steps.

        Args:
            parameters: A result of `fine_tune`.
            indices: The examples to train on.
            description: Title of the progress bar.

        Returns:
            The fine-tuned parameters, without optimizer moments.
        """
        scale = self._config.continuation_scale
        meta = _create_meta_config(round(scale * self.recipe.meta.steps), rate=scale)
        augmentation = self.recipe.augment
        if self.recipe.meta.steps > self._config.min_steps:
            # With enough examples, seeing more patches of each photo is worth the time.
            token_drop = min(augmentation.token_drop, self._config.continuation_token_drop)
            augmentation = augmentation.model_copy(update={"token_drop": token_drop})
        return self._run_meta_steps(
            parameters,
            indices,
            description,
            meta=meta,
            augmentation=augmentation,
            seed=self.recipe.seed + 1,
        )

    def _run_meta_steps(
        self,
        parameters: Parameters,
        indices: IndexArray,
        description: str,
        *,
        meta: MetaOptimizerConfig,
        augmentation: AugmentationConfig,
        seed: int,
    ) -> Parameters:
        task_sampler = self._create_task_sampler(indices, augmentation, seed)
        # Adam's bias correction counts from step 0, so its moments must start from zero too.
        moments = np.zeros(len(parameters.weights), np.float32)
        state = MetaState.create(
            Parameters(parameters.weights, parameters.statistics, moments), meta
        )
        with report_progress(description, meta.steps) as update_progress:
            from reptile.backend.executor import LocalExecutor

            executor = LocalExecutor(self._inner_loop, task_sampler, meta.batch_size)
            while state.step < meta.steps:
                state, _ = run_meta_step(state, executor, meta)
                update_progress(state.step)
        no_moments = np.zeros(0, np.float32)
        return Parameters(state.parameters.weights, state.parameters.statistics, no_moments)

    def _create_task_sampler(
        self, indices: IndexArray, augmentation: AugmentationConfig, seed: int
    ) -> ClassificationTaskSampler:
        class_index = self._create_class_index(indices)
        batch_indexer = create_batch_indexer(
            self.recipe.network.objective,
            steps=self.recipe.inner.steps,
            shots=self.recipe.task.shots,
            batch_size=self.recipe.inner.batch_size,
        )
        # The sampler skips classes smaller than task.shots; the indexer repeats their examples.
        task = TaskConfig(ways=min(self.recipe.task.ways, len(class_index)), shots=_MIN_CLASS_SIZE)
        return ClassificationTaskSampler(
            self._inputs,
            class_index,
            task=task,
            augmentation=augmentation,
            batch_indexer=batch_indexer,
            seed=seed,
        )

    def _create_class_index(self, indices: IndexArray) -> ClassIndex:
        class_index = ClassIndex.from_labels(self._labels[indices])
        class_index = replace(class_index, rows=indices[class_index.rows])
        return class_index.select_classes(class_index.sizes >= _MIN_CLASS_SIZE)

    @cached_property
    def _inner_loop(self) -> InnerLoop:
        from reptile.backend.vectorized_inner_loop import create_inner_loop

        return create_inner_loop(self.recipe, self._model.preprocessing.shape)


def _create_recipe(recipe: Recipe, class_sizes: IndexArray, config: FineTuningConfig) -> Recipe:
    """Size the tasks and the schedule for a support set with `class_sizes`."""
    example_count = class_sizes.sum()
    ways = int(np.clip((class_sizes >= _MIN_CLASS_SIZE).sum(), 2, config.max_ways))
    max_shots = max(_MIN_CLASS_SIZE, np.median(class_sizes) - 1)
    shots = int(np.clip(config.batch_size // ways, _MIN_CLASS_SIZE, max_shots))
    epochs = min(config.max_epochs, example_count / config.examples_per_epoch)
    steps = round(epochs * example_count / (config.inner_steps * ways * shots))
    steps = int(np.clip(steps, config.min_steps, config.max_steps))
    learning_rate = min(recipe.inner.rate * config.learning_rate_scale, config.max_learning_rate)
    # The user's classes are the target, so no augmentation may turn one into a new class.
    augmentation = recipe.augment.model_copy(
        update={"rotated_classes": False, "mirrored_classes": False, "class_warp": 0.0}
    )
    return Recipe(
        seed=recipe.seed,
        data=recipe.data,
        network=recipe.network,
        task=TaskConfig(ways=ways, shots=shots),
        augment=augmentation,
        inner=InnerLoopConfig(optimizer="adam", rate=learning_rate, steps=config.inner_steps),
        meta=_create_meta_config(steps, rate=1.0),
        evaluation=recipe.evaluation,
    )


def _create_meta_config(steps: int, rate: float) -> MetaOptimizerConfig:
    """Plain serial Reptile, with an outer rate that decays linearly to zero."""
    return MetaOptimizerConfig(steps=steps, batch_size=1, rate=rate, final_rate=0.0)
