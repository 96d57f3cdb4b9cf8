import numpy as np
import pytest

from reptile import UserError
from reptile.evaluation.intervals import compute_mean_interval, compute_wilson_interval


def test_mean_interval_matches_hand_calculation():
    # The deviations are ±0.25, so the variance is 4 × 0.0625 / 3 and the standard error √(1 / 48).
    interval = compute_mean_interval([0.5, 1, 0.5, 1])
    assert interval == pytest.approx((0.75, 3.182 / 48**0.5), rel=1e-3)


@pytest.mark.parametrize(("task_count", "t_value"), [(2, 12.706), (3, 4.303), (1001, 1.962)])
def test_mean_interval_uses_tabulated_student_quantile(task_count, t_value):
    errors = np.arange(task_count, dtype=float)
    standard_error = errors.std(ddof=1) / np.sqrt(task_count)
    interval = compute_mean_interval(errors, task_ids=np.arange(task_count))
    assert interval.ci95 / standard_error == pytest.approx(t_value, abs=1e-3)


@pytest.mark.parametrize("episodes_per_task", [1, 100])
def test_mean_interval_counts_tasks_not_episodes(episodes_per_task):
    errors = np.array([1.0, 2, 3, 4, 5])
    expected_ci95 = 2.776 * errors.std(ddof=1) / np.sqrt(5)
    task_ids = np.arange(5).repeat(episodes_per_task)
    interval = compute_mean_interval(errors.repeat(episodes_per_task), task_ids)
    assert interval == pytest.approx((3, expected_ci95), rel=1e-3)


def test_mean_interval_rejects_single_episode():
    with pytest.raises(UserError, match="at least 2 episodes; got 1"):
        compute_mean_interval([0.5])


def test_mean_interval_rejects_single_task():
    with pytest.raises(UserError, match="at least 2 tasks"):
        compute_mean_interval([1, 2, 3], task_ids=["a", "a", "a"])


@pytest.mark.parametrize(
    ("success_count", "trial_count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_wilson_interval_matches_reference_values(success_count, trial_count, expected):
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("trial_count", range(1, 12))
def test_wilson_interval_contains_extreme_proportions(trial_count):
    assert compute_wilson_interval(0, trial_count)[0] == 0
    assert compute_wilson_interval(trial_count, trial_count)[1] == 1
