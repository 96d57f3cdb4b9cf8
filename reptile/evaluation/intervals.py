"""95% confidence intervals.

SciPy is imported inside the functions, and only `scipy.special`: `predict` imports this module,
and `scipy.stats` would add about a second to its start-up.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reptile.errors import UserError

_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


class MeanInterval(NamedTuple):
    """A sample mean and the half-width of its 95% confidence interval."""

    mean: float
    ci95: float


def compute_mean_interval(values: ArrayLike, task_ids: ArrayLike | None = None) -> MeanInterval:
    """Compute the mean of per-episode values, with Student's t interval.

    Args:
        values: One value for each episode, shape (episodes,).
        task_ids: The task of each episode, shape (episodes,). Episodes of one task are
            correlated, so the standard error is cluster-robust and the degrees of freedom count
            tasks. If None, the episodes are independent.

    Returns:
        The mean over episodes and the half-width of its 95% interval.

    Raises:
        UserError: If there are fewer than 2 episodes, or fewer than 2 tasks.
    """
    from scipy.special import stdtrit

    samples = np.asarray(values, np.float64)
    cluster_ids = np.arange(len(samples)) if task_ids is None else np.asarray(task_ids)
    clusters, cluster_indices = np.unique(cluster_ids, return_inverse=True)
    if len(clusters) < 2:
        unit = "episodes" if task_ids is None else "tasks with enough rows"
        raise UserError(f"A confidence interval requires at least 2 {unit}; got {len(clusters)}.")
    mean = samples.mean()
    degrees_of_freedom = len(clusters) - 1
    residual_sums = np.bincount(cluster_indices, samples - mean)  # shape (clusters,)
    bessel_correction = len(clusters) / degrees_of_freedom
    standard_error = np.sqrt(bessel_correction * (residual_sums**2).sum()) / len(samples)
    t_value = stdtrit(degrees_of_freedom, _UPPER_QUANTILE)
    return MeanInterval(float(mean), float(t_value * standard_error))


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Compute Wilson's interval for a proportion, which remains valid near 0 and 1.

    Args:
        success_count: Number of successes.
        trial_count: Number of trials, at least 1.

    Returns:
        The lower and upper bounds of the 95% interval.
    """
    from scipy.special import ndtri

    z_score = float(ndtri(_UPPER_QUANTILE))
    failure_count = trial_count - success_count
    adjusted_count = trial_count + z_score**2
    center = (success_count + z_score**2 / 2) / adjusted_count
    adjusted_variance = success_count * failure_count / trial_count + z_score**2 / 4
    half_width = z_score * adjusted_variance**0.5 / adjusted_count
    # At the extremes, rounding could otherwise leave the observed proportion outside the bounds.
    lower_bound = center - half_width if success_count else 0.0
    upper_bound = center + half_width if failure_count else 1.0
    return lower_bound, upper_bound
