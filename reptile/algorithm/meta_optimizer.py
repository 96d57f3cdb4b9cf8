"""The meta-state and the Reptile update (Nichol, Achiam and Schulman, 2018)."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from reptile.config import MetaOptimizerConfig
from reptile.errors import RunError
from reptile.system.arrays import Float32Array

WeightShapes = Sequence[tuple[int, ...]]
Orthogonalizer = Callable[[Float32Array, float], Float32Array]  # of a direction and a target RMS

# Added to each eigenvalue, as a fraction of the largest. Weaker directions are mostly noise.
EIGENVALUE_DAMPING = 1e-4

_get_blas_controller = cache(ThreadpoolController)
_get_thread_pool = cache(ThreadPoolExecutor)


class Parameters(NamedTuple):
    """Everything that the inner loop reads and updates, or a delta of it, as flat vectors.

    Attributes:
        weights: The trainable variables.
        statistics: Batch normalization's running statistics, and any frozen weights.
        moments: The inner Adam optimizer's second moments. Empty for SGD.
    """

    weights: Float32Array
    statistics: Float32Array
    moments: Float32Array

    def to_arrays(self, prefix: str = "") -> dict[str, Float32Array]:
        """Return the vectors under their HDF5 names, each preceded by `prefix`."""
        return {
            f"{prefix}weights": self.weights,
            f"{prefix}statistics": self.statistics,
            f"{prefix}moments": self.moments,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], prefix: str = "") -> Self:
        """Read the vectors that `to_arrays` wrote with the same `prefix`."""
        return cls(
            weights=np.asarray(arrays[f"{prefix}weights"][:], np.float32),
            statistics=np.asarray(arrays[f"{prefix}statistics"][:], np.float32),
            moments=np.asarray(arrays[f"{prefix}moments"][:], np.float32),
        )


@dataclass(frozen=True)
class MetaState:
    """The state of meta-training between two steps.

    Attributes:
        step: Number of completed meta-steps.
        parameters: The initialization θ that tasks adapt from.
        velocity: The outer momentum, shape (weights,). Empty without momentum.
    """

    step: int
    parameters: Parameters
    velocity: Float32Array

    @classmethod
    def create(cls, parameters: Parameters, config: MetaOptimizerConfig) -> Self:
        """Create the state at step 0, with zero velocity if `config` has momentum."""
        velocity_size = len(parameters.weights) if config.momentum else 0
        return cls(step=0, parameters=parameters, velocity=np.zeros(velocity_size, np.float32))


def compute_meta_learning_rate(config: MetaOptimizerConfig, step: int) -> float:
    """Return ε at `step`, which decays linearly from `config.rate` to `config.final_rate`."""
    progress = min(step / config.steps, 1)
    return (1 - progress) * config.rate + progress * config.final_rate


def apply_meta_update(
    state: MetaState,
    mean_delta: Parameters,
    config: MetaOptimizerConfig,
    orthogonalize: Orthogonalizer | None = None,
) -> MetaState:
    """Apply θ ← θ + ε · mean(φᵢ − θ), optionally with Nesterov momentum and orthogonalization.

    Args:
        state: The state before the step. It is not modified.
        mean_delta: The mean over tasks of φᵢ − θ.
        config: The outer optimizer's settings.
        orthogonalize: Computes `orthogonalize_kernels`. Required if `config.orthogonal` is set.

    Returns:
        The state after the step.

    Raises:
        RunError: If the delta or the result is not finite.
    """
    _validate_finite(mean_delta, state.step)
    direction = mean_delta.weights
    velocity = state.velocity
    if config.momentum:
        velocity = config.momentum * velocity + direction
        direction = direction + config.momentum * velocity
    if config.orthogonal:
        assert orthogonalize is not None
        direction = orthogonalize(direction, config.orthogonal)
    learning_rate = compute_meta_learning_rate(config, state.step)
    parameters = Parameters(
        weights=state.parameters.weights + learning_rate * direction,
        # These two are running averages rather than learned, so they take the whole delta.
        statistics=state.parameters.statistics + mean_delta.statistics,
        moments=state.parameters.moments + mean_delta.moments,
    )
    _validate_finite(parameters, state.step)
    return MetaState(state.step + 1, parameters, velocity)


def orthogonalize_kernels(
    direction: Float32Array, target_rms: float, weight_shapes: WeightShapes
) -> Float32Array:
    """Equalize the singular values of each kernel's update, as Muon does (Jordan et al., 2024).

    Args:
        direction: The update of all variables, shape (weights,).
        target_rms: Root mean square of each kernel's update in the result.
        weight_shapes: Shape of each variable. Those of rank 1 are left unchanged.

    Returns:
        A new array, shape (weights,).
    """
    result = direction.copy()
    views = np.split(result, np.cumsum([math.prod(shape) for shape in weight_shapes]))
    kernels = [
        view.reshape(-1, shape[-1])  # (inputs, outputs)
        for view, shape in zip(views, weight_shapes, strict=False)
        if len(shape) > 1
    ]
    # One BLAS thread for each kernel gives the same bits on any number of cores. The last
    # kernels are the largest, so they start first.
    orthogonalize = partial(_orthogonalize_in_place, target_rms=target_rms)
    with _get_blas_controller().limit(limits=1):
        list(_get_thread_pool().map(orthogonalize, reversed(kernels)))
    return result


def _orthogonalize_in_place(matrix: Float32Array, target_rms: float) -> None:
    """Replace M by M (MᵀM)^(−1/2), using the smaller Gram matrix, and rescale it."""
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    eigenvalues, eigenvectors = np.linalg.eigh(tall.T @ tall)
    if eigenvalues[-1] > 0:
        damped = eigenvalues.clip(0) + EIGENVALUE_DAMPING * eigenvalues[-1]
        tall[:] = tall @ (eigenvectors / np.sqrt(damped) @ eigenvectors.T)
        matrix *= target_rms * math.sqrt(matrix.size) / np.linalg.norm(matrix)


def _validate_finite(parameters: Parameters, step: int) -> None:
    if not all(np.isfinite(vector).all() for vector in parameters):
        raise RunError(
            f"Step {step + 1:,} produced values that are not finite, and was not applied. "
            "Start a new run with a lower inner.rate."
        )
