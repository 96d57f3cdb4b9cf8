"""Runs the tasks of a meta-step in this process."""

from collections.abc import Sequence
from dataclasses import dataclass

from reptile.algorithm.meta_optimizer import MetaState, Parameters
from reptile.algorithm.reduction import PartialSum
from reptile.backend.inner_loop import InnerLoop
from reptile.sampling.task_samplers import TaskSampler
from reptile.system.arrays import Float32Array


@dataclass(frozen=True)
class LocalExecutor:
    """An `Executor` without Ray. A Ray worker runs its shard of a step through one too.

    Attributes:
        inner_loop: Adapts to a task.
        task_sampler: Gives the batches of each task.
        task_count: Number of tasks in a meta-step.
    """

    inner_loop: InnerLoop
    task_sampler: TaskSampler
    task_count: int

    def compute_deltas(self, state: MetaState) -> list[PartialSum]:
        """Adapt `state.parameters` to each task of `state.step`, and return the merged sums."""
        return self.compute_shard_deltas(state.step, state.parameters, range(self.task_count))

    def compute_shard_deltas(
        self, step: int, parameters: Parameters, task_indices: Sequence[int]
    ) -> list[PartialSum]:
        """Adapt `parameters` to the consecutive `task_indices` of `step`, and merge the sums."""
        tasks = (self.task_sampler.sample_task(step, index) for index in task_indices)
        return self.inner_loop.compute_deltas(parameters, step, tasks, task_indices[0])

    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        """Compute `meta_optimizer.orthogonalize_kernels` on the inner loop's device."""
        return self.inner_loop.orthogonalize_kernels(direction, target_rms)
