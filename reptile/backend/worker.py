"""What a Ray actor runs: adaptation to training tasks, and prediction. It does not import Ray."""

import importlib
from collections.abc import Sequence

from reptile.algorithm.meta_optimizer import Parameters, WeightShapes
from reptile.algorithm.reduction import PartialSum
from reptile.backend.executor import LocalExecutor
from reptile.backend.predictor import create_predictor_for
from reptile.backend.runtime import is_gpu_visible
from reptile.backend.vectorized_inner_loop import create_inner_loop
from reptile.config import Recipe
from reptile.data.store import Store
from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs
from reptile.sampling.prefetch import PrefetchingTaskSampler
from reptile.sampling.task_samplers import create_task_sampler
from reptile.system.arrays import AnyArray, Float32Array


class Worker:
    """Holds a run's compiled functions and its store, but no training state."""

    def __init__(
        self, recipe: Recipe, store: Store, custom_modules: Sequence[str] = (), shard_size: int = 1
    ) -> None:
        """Build and compile the inner loop, so that no meta-step waits for that.

        Args:
            recipe: The run's resolved recipe.
            store: The training data.
            custom_modules: Modules to import, which register a custom backbone's layers.
            shard_size: The expected number of tasks in a call. A GPU compiles for each number.
        """
        for module in custom_modules:
            importlib.import_module(module)
        self._inner_loop = create_inner_loop(recipe, store.preprocessing.shape)
        task_sampler = PrefetchingTaskSampler(create_task_sampler(store, recipe))
        self._executor = LocalExecutor(self._inner_loop, task_sampler, recipe.meta.batch_size)
        self._predictor = create_predictor_for(recipe, store.preprocessing, thread_count=1)
        warmup_task_count = shard_size if is_gpu_visible() else 1
        self.compute_deltas(0, self.create_initial_parameters(), range(warmup_task_count))

    @property
    def weight_shapes(self) -> WeightShapes:
        """The shape of each trainable variable."""
        return self._inner_loop.weight_shapes

    def create_initial_parameters(self) -> Parameters:
        """Return the seeded parameters, so that the driver needs no TensorFlow."""
        return self._inner_loop.create_initial_parameters()

    def compute_deltas(
        self, step: int, parameters: Parameters, task_indices: Sequence[int]
    ) -> list[PartialSum]:
        """Adapt `parameters` to the consecutive `task_indices` of `step`, and merge the sums."""
        return self._executor.compute_shard_deltas(step, parameters, task_indices)

    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        """Compute `meta_optimizer.orthogonalize_kernels` on this worker's device."""
        return self._executor.orthogonalize_kernels(direction, target_rms)

    def compute_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        """Run `model` on each of `inputs`, as `Predictor.compute_outputs` describes."""
        return self._predictor.compute_outputs(model, inputs)

    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        """Adapt `model` to each episode, as `Predictor.predict_episodes` describes."""
        return self._predictor.predict_episodes(model, episodes)
