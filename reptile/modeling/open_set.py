"""Open-set rejection: whether a query belongs to its predicted class, by its distance from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from reptile.modeling.calibration import Calibration
from reptile.modeling.heads.prototype import sum_by_class
from reptile.system.arrays import Float32Array, IndexArray

Tensor = Any  # a NumPy array, or a Keras tensor in an exported graph


@dataclass(frozen=True)
class _DistanceConfig:
    max_direction_count: int = 32
    max_residual_count: int = 2000  # examples from which the directions are estimated
    noise_variance: float = 5  # in mean variances; a direction with less is mostly noise
    class_scale_exponent: float = 0.3  # 0 pools the classes' variances, 1 keeps each its own
    min_squared_distance: float = 1e-4


@dataclass(frozen=True)
class _ThresholdConfig:
    """Z-scores are in standard deviations of the in-class log distance."""

    prior_sample_count: int = 8  # held-out examples that weigh as much as the prior
    prior_std: float = 0.5  # of the log distance
    margin_fraction: float = 0.55  # of the way from an example's own class to the nearest other
    default_z_score: float = 2.0
    min_z_score: float = 1.2
    max_z_score: float = 3.0
    pessimistic_min_z_score: float = 0.6
    pessimistic_min_prior_z_score: float = 0.5
    even_odds_z_score: float = 0.2  # beyond the threshold, where the probability is 0.5
    sigmoid_width_z_score: float = 0.42


# docs/results.md describes how these were chosen.
_DISTANCE = _DistanceConfig()
_THRESHOLD = _ThresholdConfig()
_EXCLUDED_LOG_DISTANCE = 99.0  # larger than any real one, and finite for LiteRT
_EPSILON = 1e-9


class ClassDistance(NamedTuple):
    """The distance from a unit embedding q to each class mean m, discounting in-class variation.

    With V the directions in which examples of one class differ, the squared distance is
    |q − m|² − |V(q − m)|² = 1 − |Vq|² + q · linear_term + constant_term.

    Attributes:
        within_class_directions: V, shape (directions, width).
        linear_terms: Shape (classes, width).
        constant_terms: Shape (classes,).
        class_scales: Divisors that make the classes' squared distances comparable, shape
            (classes,).
    """

    within_class_directions: Float32Array
    linear_terms: Float32Array
    constant_terms: Float32Array
    class_scales: Float32Array

    def compute_log_distances(self, embeddings: Tensor, ops: Any = np) -> Tensor:
        """Compute the log squared distance from each query to each class.

        Args:
            embeddings: Unit vectors, shape (queries, width).
            ops: NumPy, or an equivalent namespace that builds a graph.

        Returns:
            Shape (queries, classes).
        """
        projections = ops.inner(embeddings, self.within_class_directions)
        query_terms = 1 - ops.sum(projections * projections, axis=1, keepdims=True)
        squared = query_terms + ops.inner(embeddings, self.linear_terms) + self.constant_terms
        return ops.log(ops.maximum(squared / self.class_scales, _DISTANCE.min_squared_distance))


class DistancePrior(NamedTuple):
    """The expected in-class log distance, and the lower bounds on a threshold fitted with it."""

    mean: float
    std: float
    min_z_score: float
    min_threshold: float


class RejectionThreshold(NamedTuple):
    """The log distance above which a query is rejected, and the in-class standard deviation."""

    log_distance: float
    std: float


class OpenSetDetector(NamedTuple):
    """Rejects a query that is too far from its predicted class."""

    class_distance: ClassDistance
    threshold: RejectionThreshold

    def score_queries(
        self, embeddings: Tensor, probabilities: Tensor, ops: Any = np
    ) -> tuple[Tensor, Tensor]:
        """Decide whether each query belongs to its most probable class.

        Args:
            embeddings: Unit vectors, shape (queries, width).
            probabilities: Closed-set class probabilities, shape (queries, classes).
            ops: NumPy, or an equivalent namespace that builds a graph.

        Returns:
            The probability that each query is of a known class, and whether it is accepted.
            Both have shape (queries,).
        """
        is_predicted = probabilities >= ops.max(probabilities, axis=1, keepdims=True)
        log_distances = self.class_distance.compute_log_distances(embeddings, ops)
        log_distance = ops.min(
            ops.where(is_predicted, log_distances, _EXCLUDED_LOG_DISTANCE), axis=1
        )
        z_scores = (log_distance - self.threshold.log_distance) / self.threshold.std
        logits = (z_scores - _THRESHOLD.even_odds_z_score) / _THRESHOLD.sigmoid_width_z_score
        return 1 / (1 + ops.exp(logits)), z_scores <= 0

    def to_arrays(self) -> dict[str, Float32Array]:
        """Return the data sets that a classifier's file stores."""
        return {
            "ruler_nuisances": self.class_distance.within_class_directions,
            "ruler_pulls": self.class_distance.linear_terms,
            "ruler_offsets": self.class_distance.constant_terms,
            "ruler_units": self.class_distance.class_scales,
            "threshold_limit": np.array([self.threshold.log_distance], np.float32),
            "threshold_scatter": np.array([self.threshold.std], np.float32),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self | None:
        """Read the output of `to_arrays`, or return None if `arrays` has no detector."""
        if "ruler_nuisances" not in arrays:
            return None
        class_distance = ClassDistance(
            within_class_directions=arrays["ruler_nuisances"][:],
            linear_terms=arrays["ruler_pulls"][:],
            constant_terms=arrays["ruler_offsets"][:],
            class_scales=arrays["ruler_units"][:],
        )
        threshold = RejectionThreshold(
            log_distance=arrays["threshold_limit"][:].item(),
            std=arrays["threshold_scatter"][:].item(),
        )
        return cls(class_distance, threshold)


def fit_class_distance(embeddings: Float32Array, labels: IndexArray) -> ClassDistance:
    """Fit the distance to each class of a support set.

    Args:
        embeddings: Unit vectors, shape (examples, width).
        labels: Class indices, shape (examples,).
    """
    class_sizes = np.bincount(labels)
    means = (sum_by_class(embeddings, labels) / class_sizes[:, None]).astype(np.float32)
    residuals = embeddings - means[labels]
    stride = 1 + len(residuals) // _DISTANCE.max_residual_count
    directions = _find_within_class_directions(residuals[::stride])
    discounted_means = means - means @ directions.T @ directions

    squared_errors = np.bincount(labels, (residuals**2).sum(1))  # (classes,)
    pooled_variance = squared_errors.sum() / max(1, len(labels) - len(class_sizes))
    # One pseudo-example at the pooled variance stabilizes the estimate of a small class.
    relative_variances = (squared_errors + pooled_variance + _EPSILON) / (
        class_sizes * (pooled_variance + _EPSILON)
    )
    # A new example lies 1 + 1/n variances from the mean of n examples.
    class_scales = (1 + 1 / class_sizes) * relative_variances**_DISTANCE.class_scale_exponent
    return ClassDistance(
        within_class_directions=directions,
        linear_terms=-2 * discounted_means,
        constant_terms=(means * discounted_means).sum(1),
        class_scales=class_scales.astype(np.float32),
    )


def create_distance_prior(
    calibration: Calibration, *, is_pessimistic_estimate: bool
) -> DistancePrior:
    """Derive the prior on in-class log distances from a model's validation classes.

    Args:
        calibration: The model's calibration.
        is_pessimistic_estimate: Whether the held-out distances will overstate the final
            classifier's, because it is fine-tuned further. The threshold may then lie nearer
            their mean, but not much below the prior's: photos from one session understate how
            later ones vary.
    """
    mean = 0.0
    if calibration.temperatures:
        mean = np.log(max(1 - calibration.mean_similarity, 1e-2))
    std = _THRESHOLD.prior_std
    if is_pessimistic_estimate:
        min_threshold = mean + _THRESHOLD.pessimistic_min_prior_z_score * std
        return DistancePrior(mean, std, _THRESHOLD.pessimistic_min_z_score, min_threshold)
    return DistancePrior(mean, std, _THRESHOLD.min_z_score, -np.inf)


def fit_rejection_threshold(
    predicted_distances: Float32Array, other_distances: Float32Array, prior: DistancePrior
) -> RejectionThreshold:
    """Fit the log distance above which a query is rejected as an unknown class.

    Args:
        predicted_distances: Out-of-fold log distance to the predicted class, shape (examples,).
            May be empty.
        other_distances: Log distance to the nearest incorrect class, shape (examples,).
        prior: Validation statistics toward which the sample statistics are shrunk.
    """
    mean: Any = prior.mean
    std = prior.std
    z_score = _THRESHOLD.default_z_score
    if example_count := len(predicted_distances):
        weight = example_count / (example_count + _THRESHOLD.prior_sample_count)
        mean = weight * predicted_distances.mean() + (1 - weight) * prior.mean
        std = np.sqrt(weight * predicted_distances.var() + (1 - weight) * prior.std**2)
        class_margin = other_distances.mean() - predicted_distances.mean()
        margin_z_score = _THRESHOLD.margin_fraction * class_margin / std
        z_score = np.clip(margin_z_score, prior.min_z_score, _THRESHOLD.max_z_score)
    threshold = max(mean + z_score * std, prior.min_threshold)
    # Rounded as the file stores them, so that saving a classifier changes no prediction.
    return RejectionThreshold(float(np.float32(threshold)), float(np.float32(std)))


def _find_within_class_directions(residuals: Float32Array) -> Float32Array:
    """Return principal directions, each scaled by the root of its signal fraction."""
    _, singular_values, directions = np.linalg.svd(residuals, full_matrices=False)
    variances = singular_values**2
    noise_variance = _DISTANCE.noise_variance * variances.sum() / residuals.shape[1] + _EPSILON
    weights = np.sqrt(variances / (variances + noise_variance))
    return np.asarray(weights[:, None] * directions, np.float32)[: _DISTANCE.max_direction_count]
