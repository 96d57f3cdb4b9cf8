"""The scikit-learn estimator protocol, without a dependency on scikit-learn."""

import inspect
from typing import Any, Self

import numpy as np

from reptile.backend.runner import LocalRunner
from reptile.errors import UserError
from reptile.system.arrays import Float64Array


class BaseEstimator:
    """Parameter access, pickling and runner reuse for `Classifier` and `Regressor`."""

    # One attribute, so that a concurrent reader never sees options with another runner.
    _runner_cache: tuple[tuple[str, int | None], LocalRunner] | None = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:  # noqa: FBT001, FBT002
        """Return the constructor's arguments.

        Args:
            deep: Ignored, since no parameter is an estimator. Part of scikit-learn's protocol.

        Returns:
            The value of each parameter by name.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, which take effect at the next `fit` or `add`.

        Args:
            **params: New values by parameter name.

        Returns:
            This estimator, with its fitted state unchanged.

        Raises:
            UserError: If a name is not a parameter.
        """
        current_params = self.get_params()
        for name in params:
            if name not in current_params:
                raise UserError(
                    f"{type(self).__name__} has no parameter {name!r}. "
                    f"Valid parameters: {', '.join(current_params)}."
                )
        for name, value in params.items():
            setattr(self, name, value)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Compiled networks cannot be pickled; they are rebuilt on demand.
        return self.__dict__ | {"_runner_cache": None}

    def _create_not_fitted_error(self) -> UserError:
        from reptile.inference.not_fitted_error import NotFittedError

        return NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")

    def _get_local_runner(self, device: str, worker_count: int | None = None) -> LocalRunner:
        """Return a runner with these options, reusing the last one to avoid recompilation."""
        options = (device, worker_count)
        if self._runner_cache is not None:
            cached_options, runner = self._runner_cache
            if cached_options == options:
                return runner
        runner = LocalRunner(device, worker_count)
        self._runner_cache = (options, runner)
        return runner


def validate_sample_weight(sample_weight: Any, sample_count: int) -> Float64Array:
    """Convert the `sample_weight` argument of `score`.

    Args:
        sample_weight: One weight for each sample, or None for equal weights.
        sample_count: Number of samples.

    Returns:
        The weights, shape (sample_count,).

    Raises:
        UserError: If the shape is wrong, a weight is not a finite number, or the sum is zero.
    """
    if sample_weight is None:
        return np.ones(sample_count)
    try:
        weights = np.asarray(sample_weight, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"sample_weight must contain numbers: {error}.") from None
    if weights.shape != (sample_count,):
        raise UserError(f"sample_weight must have shape ({sample_count},); got {weights.shape}.")
    total = weights.sum()
    if not np.isfinite(total) or total == 0:
        raise UserError(f"sample_weight must have a finite, nonzero sum; got {total}.")
    return weights
