"""Meta-steps and predictions on a pool of Ray workers, so that the driver needs no TensorFlow."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import ray

from reptile.algorithm.meta_optimizer import (
    MetaState,
    Parameters,
    WeightShapes,
    orthogonalize_kernels,
)
from reptile.algorithm.reduction import PartialSum, merge_partial_sums
from reptile.config import Recipe
from reptile.data.store import Store
from reptile.distributed.cluster import connect_to_cluster
from reptile.distributed.placement import Placement, WorkerResources, plan_placement
from reptile.distributed.pool import WorkerPool
from reptile.distributed.store_replication import StoreReference
from reptile.distributed.transport import create_transport
from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs
from reptile.system.arrays import AnyArray, Float32Array, split_into_batches
from reptile.system.process import (
    enable_process_tuning,
    release_freed_memory,
    treat_sigterm_as_interrupt,
)

if TYPE_CHECKING:
    from reptile.backend.worker import Worker

logger = logging.getLogger(__name__)

_MAX_INPUTS_PER_BATCH = 512
_MAX_BYTES_PER_BATCH = 4 << 20


class RemotePredictor:
    """A Predictor that splits its work among the workers of a pool."""

    def __init__(self, pool: WorkerPool[Worker]) -> None:
        """Use `pool`, whose workers were created for the same network as the models to come."""
        self._pool = pool

    def compute_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        """Run the network.

        Args:
            model: Supplies the weights and the number of views.
            inputs: Shape (examples, *input_shape), with at least one example.

        Returns:
            Shape (examples, output_size).
        """
        batch_size = min(_MAX_INPUTS_PER_BATCH, max(1, _MAX_BYTES_PER_BATCH // inputs[0].nbytes))
        batches = list(split_into_batches(inputs, batch_size))
        return np.concatenate(self._pool.map_items(_compute_outputs, model, batches))

    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        """Adapt to each episode's support set, and predict its queries.

        Args:
            model: Supplies the initial weights and the head.
            episodes: At least one episode.

        Returns:
            The head's predictions for each episode, with one row for each query.
        """
        return self._pool.map_items(_predict_episodes, model, episodes)


class RayExecutor:
    """An Executor that splits the tasks of a meta-step among the workers of a pool.

    Attributes:
        initial_parameters: The recipe's seeded initialization.
        predictor: Runs predictions on the same workers.
    """

    def __init__(self, pool: WorkerPool[Worker], task_count: int, *, uses_gpu: bool) -> None:
        """Wait for the first worker.

        Args:
            pool: The workers.
            task_count: Number of tasks in a meta-step.
            uses_gpu: Whether the workers have GPUs.
        """
        self._uses_gpu = uses_gpu
        self._pool = pool
        self._task_count = task_count
        [network] = pool.map_items(_describe_network, None, [None])
        self.initial_parameters, self._weight_shapes = network
        self.predictor = RemotePredictor(pool)

    @property
    def worker_count(self) -> int:
        """The number of workers that have started."""
        return self._pool.worker_count

    def compute_deltas(self, state: MetaState) -> list[PartialSum]:
        """Run the inner loop from `state.parameters` on each task of step `state.step`.

        Returns:
            Partial sums of the deltas, in task order. They do not depend on the worker count.

        Raises:
            RunError: If a worker call fails repeatedly.
        """
        shared_input = (state.step, state.parameters)
        task_indices = range(self._task_count)
        return self._pool.reduce_items(
            _compute_deltas, shared_input, task_indices, merge_partial_sums
        )

    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        """Compute `meta_optimizer.orthogonalize_kernels` on one worker's GPU, or else here."""
        if not self._uses_gpu:
            return orthogonalize_kernels(direction, target_rms, self._weight_shapes)
        return self._pool.compute_item(_orthogonalize_kernels, target_rms, direction)


@contextmanager
def start_executor(
    recipe: Recipe, store: Store, custom_modules: Sequence[str], address: str | None
) -> Iterator[RayExecutor]:
    """Start the workers of a run. Inside the block, SIGTERM raises KeyboardInterrupt.

    Args:
        recipe: The resolved recipe.
        store: The training data, which is replicated to other nodes.
        custom_modules: Modules that each worker imports to register a custom backbone's layers.
        address: The cluster to connect to, or None for a private one.

    Yields:
        The executor, once its first worker is ready.

    Raises:
        UserError: If the cluster is unreachable or too small, or its GPUs are unusable.
        RunError: If the workers repeatedly fail to start.
    """
    task_count = recipe.meta.batch_size
    # ray.init installs its own SIGTERM handler, so this one must be installed second.
    with connect_to_cluster(address) as is_private, treat_sigterm_as_interrupt():
        placement = plan_placement(
            recipe.cluster, task_count, is_private=is_private, probe_gpu=probe_gpu
        )
        logger.info("%s", placement)
        store_reference = StoreReference.from_store(store)
        create_worker = partial(_create_worker, recipe, store_reference, placement, custom_modules)
        transport = create_transport(is_private=is_private)
        timeout_seconds = recipe.cluster.timeout_seconds
        with WorkerPool(create_worker, placement, transport, timeout_seconds) as pool:
            yield RayExecutor(pool, task_count, uses_gpu=placement.uses_gpu)


def probe_gpu(resources: WorkerResources) -> str:
    """Return why a process with `resources` cannot use its GPU, or an empty string if it can."""
    # max_calls=1 ends the process afterwards, which frees the GPU's memory.
    diagnose_gpu = ray.remote(max_calls=1, **resources.to_ray_options())(_diagnose_gpu)
    return str(ray.get(diagnose_gpu.remote(resources)))


# The functions below run in Ray's worker processes. Unlike the methods of Worker, they can be
# pickled by reference without importing TensorFlow on the driver.


def _diagnose_gpu(resources: WorkerResources) -> str:
    resources.expose_held_gpu()
    enable_process_tuning()
    from reptile.backend import runtime

    return runtime.diagnose_gpu()


def _create_worker(
    recipe: Recipe,
    store_reference: StoreReference,
    placement: Placement,
    custom_modules: Sequence[str],
) -> Worker:
    if not custom_modules:  # Custom layers may need the optional imports that tuning blocks.
        enable_process_tuning()
    from reptile.backend import runtime
    from reptile.backend.worker import Worker

    runtime.configure_devices(placement.thread_count, use_gpu=placement.uses_gpu)
    store = store_reference.open_local_copy()
    if recipe.data.encoder:
        store = store.with_token_inputs()
    shard_size = recipe.meta.batch_size // placement.worker_count
    worker = Worker(recipe, store, custom_modules, shard_size)
    release_freed_memory()  # Graph compilation frees memory that no step reuses.
    return worker


def _describe_network(
    worker: Worker, _: None, items: Sequence[None]
) -> list[tuple[Parameters, WeightShapes]]:
    return [(worker.create_initial_parameters(), worker.weight_shapes)] * len(items)


def _compute_deltas(
    worker: Worker, shared_input: tuple[int, Parameters], task_indices: Sequence[int]
) -> list[PartialSum]:
    step, parameters = shared_input
    return worker.compute_deltas(step, parameters, task_indices)


def _orthogonalize_kernels(
    worker: Worker, target_rms: float, directions: Sequence[Float32Array]
) -> list[Float32Array]:
    return [worker.orthogonalize_kernels(direction, target_rms) for direction in directions]


def _compute_outputs(
    worker: Worker, model: Model, batches: Sequence[AnyArray]
) -> list[Float32Array]:
    return [worker.compute_outputs(model, batch) for batch in batches]


def _predict_episodes(
    worker: Worker, model: Model, episodes: Sequence[EpisodeInputs]
) -> list[Float32Array]:
    return worker.predict_episodes(model, episodes)
