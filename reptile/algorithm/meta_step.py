"""The one meta-step, which `train`, `Learner` and `Classifier.fit` all call."""

from typing import Protocol

from reptile.algorithm.meta_optimizer import MetaState, apply_meta_update
from reptile.algorithm.reduction import PartialSum, compute_mean
from reptile.config import MetaOptimizerConfig
from reptile.system.arrays import Float32Array


class Executor(Protocol):
    """Runs the inner loop on the tasks of a meta-step, in this process or on Ray workers."""

    def compute_deltas(self, state: MetaState) -> list[PartialSum]:
        """Adapt `state.parameters` to each task of `state.step`, and return the merged sums."""

    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        """Compute `meta_optimizer.orthogonalize_kernels`, on the fastest device."""


def run_meta_step(
    state: MetaState, executor: Executor, config: MetaOptimizerConfig
) -> tuple[MetaState, float]:
    """Adapt to a batch of tasks, and move the initialization toward the mean result.

    Args:
        state: The state before the step.
        executor: Samples the step's tasks and adapts to them.
        config: The outer optimizer's settings.

    Returns:
        The state after the step, and the mean inner loss.

    Raises:
        RunError: If the step produces values that are not finite.
    """
    mean_delta, mean_loss = compute_mean(executor.compute_deltas(state))
    return apply_meta_update(state, mean_delta, config, executor.orthogonalize_kernels), mean_loss
