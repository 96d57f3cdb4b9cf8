"""Samples the next meta-step's tasks while the device and the driver work on the current one."""

from concurrent.futures import Future, ThreadPoolExecutor

from reptile.sampling.batches import InnerLoopBatches
from reptile.sampling.task_samplers import TaskSampler


class PrefetchingTaskSampler:
    """A `TaskSampler` that expects each task index to be requested again at the next step.

    Tasks are a pure function of (step, index), so a wrong guess only wastes the work.
    """

    def __init__(self, sampler: TaskSampler) -> None:
        """Prefetch from `sampler` on one background thread."""
        self._sampler = sampler
        self._thread_pool = ThreadPoolExecutor(1)
        self._futures: dict[tuple[int, int], Future[InnerLoopBatches]] = {}

    def sample_task(self, step: int, task_index: int) -> InnerLoopBatches:
        """Return task `task_index` of meta-step `step`, and start sampling that of the next."""
        for key in [key for key in self._futures if key[0] not in (step, step + 1)]:
            self._futures.pop(key).cancel()
        future = self._futures.pop((step, task_index), None)
        task = future.result() if future else self._sampler.sample_task(step, task_index)
        self._futures[step + 1, task_index] = self._thread_pool.submit(
            self._sampler.sample_task, step + 1, task_index
        )
        return task
