"""A Gaussian process whose mean and features the network learns, as in ALPaCA and DKT.

A task's target is m(x) + φ(x) · w + noise, where w has a standard normal prior. The network's
outputs are m in column 0, the noise's standard deviation in column 1, and φ in the rest.
"""

from typing import override

import numpy as np

from reptile.modeling.heads.base import RegressionHead
from reptile.system.arrays import AnyArray, Float32Array

# In standard deviations of the target. With less, float32 could not factor the covariance.
MIN_NOISE_STD = 0.01


class GaussianProcessHead(RegressionHead):
    """Computes the posterior in weight space, in time linear in the support size."""

    @override
    def predict_distribution(
        self,
        support_outputs: Float32Array,
        support_targets: Float32Array,
        query_outputs: Float32Array,
    ) -> tuple[AnyArray, AnyArray]:
        support_features = support_outputs[:, 2:].astype(np.float64)
        query_features = query_outputs[:, 2:].astype(np.float64)
        inverse_noise = 1 / np.hypot(support_outputs[:, 1:2], MIN_NOISE_STD)  # (examples, 1)
        whitened_residuals = inverse_noise[:, 0] * (support_targets - support_outputs[:, 0])

        # Along a singular direction of value s, the data explains s² / (1 + s²) of w's variance.
        left, singular_values, directions = np.linalg.svd(
            inverse_noise * support_features, full_matrices=False
        )
        posterior_precisions = 1 + singular_values**2
        posterior_weights = singular_values / posterior_precisions * (left.T @ whitened_residuals)
        projections = query_features @ directions.T  # (queries, directions)
        means = query_outputs[:, 0] + projections @ posterior_weights
        explained_variances = projections**2 @ (singular_values**2 / posterior_precisions)
        posterior_variances = ((query_features**2).sum(1) - explained_variances).clip(0)
        return means, np.sqrt(posterior_variances + query_outputs[:, 1] ** 2 + MIN_NOISE_STD**2)
