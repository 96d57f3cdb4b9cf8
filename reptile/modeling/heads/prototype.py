"""A head that compares a query with each class's mean embedding, its prototype."""

from collections.abc import Callable
from itertools import pairwise
from typing import override

import numpy as np

from reptile.modeling.calibration import Calibration
from reptile.modeling.heads.base import ClassificationHead, LinearReadout
from reptile.system.arrays import Float32Array, IndexArray

RIDGE_PENALTY = 4.0  # chosen on validation; as it grows, the rule tends to cosine similarity
MIN_SIMILARITY = 0.01


class PrototypeHead(ClassificationHead):
    """Ridge regression from the unit prototypes P to their labels: (PPᵀ + λI)⁻¹ P.

    Unlike plain cosine similarity, this discounts what two prototypes have in common.
    """

    @override
    def fit_readout(
        self, support_outputs: Float32Array, support_labels: IndexArray, calibration: Calibration
    ) -> LinearReadout:
        class_sums = sum_by_class(support_outputs, support_labels)
        class_sizes = np.bincount(support_labels).astype(np.float32)
        prototypes = normalize_rows(class_sums)
        weights = _solve_ridge(prototypes)

        # A prototype scores 1 for its own class on average, so one temperature suits any ways.
        self_score = max(np.vdot(weights, prototypes) / len(prototypes), 1e-12)
        # The mean of more examples lies nearer to new ones, which would favor large classes. So
        # each row is scaled by the expected norm of a mean of n examples: √(ρ + (1 − ρ) / n).
        similarity = calibration.mean_similarity
        if not calibration.temperatures:
            similarity = _estimate_similarity(class_sums, class_sizes)
        expected_norms = np.sqrt(similarity + (1 - similarity) / class_sizes)
        class_scales = self.network.scale / self_score * expected_norms
        return LinearReadout((class_scales[:, None] * weights).astype(np.float32))

    @override
    def fit_calibration(self, embed_same_class_pairs: Callable[[], Float32Array]) -> Calibration:
        cosines = embed_same_class_pairs().prod(1).sum(1)
        return Calibration(mean_similarity=float(np.clip(cosines.mean(), MIN_SIMILARITY, 1)))


def sum_by_class(vectors: Float32Array, labels: IndexArray) -> Float32Array:
    """Sum `vectors` of shape (examples, width) by their `labels`, giving (classes, width)."""
    # A loop, because NumPy's `reduceat` is several times slower on rows.
    sorted_vectors = vectors[labels.argsort(stable=True)]
    boundaries = [0, *np.bincount(labels).cumsum().tolist()]
    return np.array([sorted_vectors[start:stop].sum(0) for start, stop in pairwise(boundaries)])


def normalize_rows(vectors: Float32Array) -> Float32Array:
    """Scale `vectors` to unit norm along the last axis. Zero vectors stay zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), np.float32)


def _solve_ridge(prototypes: Float32Array) -> Float32Array:
    """(PPᵀ + λI)⁻¹ P equals P (PᵀP + λI)⁻¹, so the smaller matrix is inverted."""
    class_count, width = prototypes.shape
    penalty = RIDGE_PENALTY * np.eye(min(class_count, width), dtype=np.float32)
    if class_count <= width:
        return np.asarray(np.linalg.inv(prototypes @ prototypes.T + penalty) @ prototypes)
    return np.asarray(prototypes @ np.linalg.inv(prototypes.T @ prototypes + penalty))


def _estimate_similarity(class_sums: Float32Array, class_sizes: Float32Array) -> float:
    """Return the mean in-class cosine ρ. For a sum s of n unit vectors, s · s = n + n(n − 1)ρ."""
    pair_count = float((class_sizes * (class_sizes - 1)).sum())
    if not pair_count:
        return 1.0
    similarity = ((class_sums**2).sum() - class_sizes.sum()) / pair_count
    return float(np.clip(similarity, MIN_SIMILARITY, 1))
