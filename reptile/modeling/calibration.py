"""Temperature scaling of class probabilities, and scaling of prediction intervals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from reptile.system.arrays import AnyArray, Float64Array, IndexArray

INTERVAL_COVERAGE = 0.9
Z_90 = 1.645  # half-width of a normal distribution's central 90%, in standard deviations

# Each search tries this many temperatures, within a factor of the best so far.
_GRID_SIZE = 9
_GRID_FACTORS = (8, 1.7)


@dataclass(frozen=True)
class Calibration:
    """Statistics of a model on validation episodes.

    Attributes:
        temperatures: Softmax temperature by shots. Empty if the model is not calibrated.
        mean_similarity: Mean cosine similarity of two examples of one class.
        interval_scales: Multiplier of the predicted standard deviation, by support size.
        pooled_coefficients: The pooled regression baseline of a table.
    """

    temperatures: Mapping[int, float] = field(default_factory=dict)
    mean_similarity: float = 1.0
    interval_scales: Mapping[int, float] = field(default_factory=dict)
    pooled_coefficients: tuple[float, ...] = ()

    def get_temperature(self, support_labels: IndexArray) -> float:
        """Return the temperature at the harmonic mean of the class sizes in `support_labels`."""
        return _interpolate_by_shots(
            self.temperatures, 1 / np.mean(1 / np.bincount(support_labels))
        )

    def get_interval_scale(self, support_size: int) -> float:
        """Return the multiplier of the standard deviation for `support_size` rows."""
        return _interpolate_by_shots(self.interval_scales, support_size)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a model's header stores."""
        return {
            "temperatures": {str(shots): value for shots, value in self.temperatures.items()},
            "similarity": self.mean_similarity,
            "widenings": {str(shots): value for shots, value in self.interval_scales.items()},
            "pooled": list(self.pooled_coefficients),
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read the output of `to_dict`. A classification model may omit a table's keys."""
        return cls(
            temperatures=_parse_shot_keys(saved["temperatures"]),
            mean_similarity=saved["similarity"],
            interval_scales=_parse_shot_keys(saved.get("widenings", {})),
            pooled_coefficients=tuple(saved.get("pooled", ())),
        )


def log_softmax(logits: AnyArray) -> Float64Array:
    """Return the log probabilities of `logits` along the last axis."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def fit_temperature(logits: AnyArray, labels: IndexArray) -> float:
    """Find the temperature that minimizes the cross-entropy, by a coarse and a fine grid search.

    Args:
        logits: Shape (queries, ways).
        labels: The correct class indices, shape (queries,).
    """
    query_count, way_count = logits.shape
    label_smoothing = 1 / (query_count + 2)  # keeps the optimum finite if every query is correct

    def compute_cross_entropy(temperature: float) -> float:
        log_probabilities = log_softmax(logits / temperature)
        correct_sum = log_probabilities[np.arange(query_count), labels].sum()
        smoothing_sum = label_smoothing / way_count * log_probabilities.sum()
        return -float((1 - label_smoothing) * correct_sum + smoothing_sum)

    best_temperature = 1.0
    for factor in _GRID_FACTORS:
        candidates = best_temperature * np.geomspace(1 / factor, factor, _GRID_SIZE)
        best_temperature = min(candidates, key=compute_cross_entropy)
    return float(best_temperature)


def _interpolate_by_shots(values_by_shots: Mapping[int, float], shots: float) -> float:
    if not values_by_shots:
        return 1.0
    fitted_shots, values = zip(*sorted(values_by_shots.items()), strict=True)
    return float(np.interp(shots, fitted_shots, values))


def _parse_shot_keys(values_by_shots: Mapping[str, float]) -> dict[int, float]:
    return {int(shots): value for shots, value in values_by_shots.items()}
