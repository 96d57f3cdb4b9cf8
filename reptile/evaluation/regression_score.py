"""A regression model's error and interval coverage on episodes, beside its baselines' errors."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, override

import numpy as np

from reptile.evaluation.baselines import BASELINE_DESCRIPTIONS, predict_baselines
from reptile.evaluation.episode_predictor import Episodes
from reptile.evaluation.intervals import compute_mean_interval
from reptile.evaluation.score import (
    Score,
    format_count,
    format_estimate,
    format_number,
    load_count,
    summarize_counts,
)
from reptile.modeling.calibration import INTERVAL_COVERAGE, Z_90
from reptile.modeling.model import Model
from reptile.sampling.episode import EpisodeIndices
from reptile.system.arrays import AnyArray, Float32Array


@dataclass(frozen=True, kw_only=True)
class RegressionScore(Score):
    """Mean squared error over episodes, in squared target units. Intervals are over tasks.

    Attributes:
        mse: Mean squared error of the queries.
        coverage: Fraction of query targets inside their 90% prediction interval.
        baselines: For each baseline, its `mse` and `ci95`, and `beaten`: whether the model's
            paired improvement exceeds its own 95% half-width.
        tasks: Number of distinct tasks in the episodes.
        ordered: Whether support rows precede query rows in time.
        by_shots: `to_curve_point()` of the score at each of several support sizes.
    """

    metric_name = "mse"

    mse: float
    coverage: float
    baselines: dict[str, dict[str, Any]]
    tasks: int
    ordered: bool
    by_shots: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        protocol = f"{self.tasks:,} {self.split or 'given'} tasks, {self.episodes:,} episodes"
        estimate = format_estimate(self.mse, self.ci95)
        lines = [f"Mean squared error from {self.support_description}: {estimate} ({protocol})"]
        for name, baseline in self.baselines.items():
            baseline_estimate = format_estimate(baseline["mse"], baseline["ci95"])
            lines.append(f"  MSE of {BASELINE_DESCRIPTIONS[name]}: {baseline_estimate}")
        lines.append(f"  {INTERVAL_COVERAGE:.0%} prediction interval coverage: {self.coverage:.1%}")
        if self.by_shots:
            points = [f"{point['shots']}: {format_number(point['mse'])}" for point in self.by_shots]
            lines.append(f"  MSE by support size: {'; '.join(points)}")
        lines.append(self.format_conclusion())
        return "\n".join(lines)

    @property
    def support_description(self) -> str:
        """The support set in words, such as "5 earlier rows"."""
        selection = "earlier" if self.ordered else "random"
        noun = "row" if self.shots == 1 else "rows"
        return f"{format_count(self.shots)} {selection} {noun}"

    @property
    @override
    def selection_metric(self) -> float:
        return -self.mse

    def format_conclusion(self) -> str:
        """State in one sentence whether the model outperforms the baselines."""
        unbeaten_names = [
            BASELINE_DESCRIPTIONS[name]
            for name, baseline in self.baselines.items()
            if not baseline["beaten"]
        ]
        if not unbeaten_names:
            return "Meta-learning outperforms both baselines."
        has_lowest_error = all(self.mse < baseline["mse"] for baseline in self.baselines.values())
        verb = "significantly outperform" if has_lowest_error else "outperform"
        return f"Meta-learning does not {verb} {' or '.join(unbeaten_names)}."

    @override
    def format_brief(self) -> str:
        return f"MSE {format_number(self.mse)} (from {self.support_description})"

    @override
    def to_metrics(self) -> dict[str, float]:
        return {"validation_mse": self.mse, "validation_ci95": self.ci95}

    def to_curve_point(self) -> dict[str, Any]:
        """Return this score as an entry of `by_shots`, with each baseline's MSE by its name."""
        return {
            "shots": self.shots,
            "mse": self.mse,
            "ci95": self.ci95,
            "coverage": self.coverage,
            "tasks": self.tasks,
            **{name: baseline["mse"] for name, baseline in self.baselines.items()},
        }

    @override
    def to_dict(self) -> dict[str, Any]:
        return {
            "mse": self.mse,
            "ci95": self.ci95,
            "coverage": self.coverage,
            "baselines": self.baselines,
            "shots": self.shots,
            "tasks": self.tasks,
            "episodes": self.episodes,
            "split": self.split,
            "ordered": self.ordered,
            "by_shots": self.by_shots,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore a score from the result of `to_dict`."""
        return cls(
            mse=saved["mse"],
            ci95=saved["ci95"],
            coverage=saved["coverage"],
            baselines=saved["baselines"],
            shots=load_count(saved["shots"]),
            tasks=saved["tasks"],
            episodes=saved["episodes"],
            split=saved["split"],
            ordered=saved["ordered"],
            by_shots=saved["by_shots"],
        )


def compute_regression_score(
    model: Model, episodes: Episodes, predictions: Iterable[tuple[EpisodeIndices, Float32Array]]
) -> RegressionScore:
    """Compute the error of predictions, and of the baselines on the same episodes.

    Args:
        model: Supplies the target's scale and the pooled baseline's coefficients.
        episodes: The episodes that were predicted.
        predictions: Each episode with its standardized means and standard deviations, shape
            (queries, 2).

    Returns:
        The score, with an empty `by_shots`.

    Raises:
        UserError: If the episodes come from fewer than 2 tasks.
    """
    schema = model.preprocessing.table
    assert schema is not None

    def compute_mse(predicted_values: AnyArray, episode: EpisodeIndices) -> float:
        squared_errors = (predicted_values - episode.query_labels) ** 2
        return float(schema.target.scale**2 * np.mean(squared_errors))

    model_errors = []
    baseline_errors: dict[str, list[float]] = {name: [] for name in BASELINE_DESCRIPTIONS}
    coverages = []
    task_ids = []
    support_sizes = set()
    digest = hashlib.sha256()
    for episode, means_and_stds in predictions:
        means, stds = means_and_stds.T
        model_errors.append(compute_mse(means, episode))
        coverages.append(np.mean(abs(means - episode.query_labels) <= Z_90 * stds))
        baseline_predictions = predict_baselines(
            model.calibration.pooled_coefficients,
            episodes.inputs[episode.support_indices],
            episode.support_labels,
            episodes.inputs[episode.query_indices],
        )
        for name, predicted_values in baseline_predictions.items():
            baseline_errors[name].append(compute_mse(predicted_values, episode))
        task_ids.append(episode.classes.item())
        support_sizes.add(len(episode.support_indices))
        digest.update(episode.to_bytes())

    mse, ci95 = compute_mean_interval(model_errors, task_ids)
    return RegressionScore(
        mse=mse,
        ci95=ci95,
        coverage=float(np.mean(coverages)),
        baselines={
            name: _summarize_baseline(errors, model_errors, task_ids)
            for name, errors in baseline_errors.items()
        },
        shots=summarize_counts(support_sizes),
        tasks=len(set(task_ids)),
        episodes=len(task_ids),
        split=episodes.split,
        ordered=schema.order is not None,
        per_episode=tuple(model_errors),
        episodes_sha256=digest.hexdigest(),
        episode_tasks=tuple(task_ids),
    )


def _summarize_baseline(
    baseline_errors: Sequence[float], model_errors: Sequence[float], task_ids: Sequence[Any]
) -> dict[str, Any]:
    mse, ci95 = compute_mean_interval(baseline_errors, task_ids)
    improvement = compute_mean_interval(np.subtract(baseline_errors, model_errors), task_ids)
    return {"mse": mse, "ci95": ci95, "beaten": improvement.mean > improvement.ci95}
