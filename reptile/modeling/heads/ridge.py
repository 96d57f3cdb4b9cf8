"""A head that is trained like the prototype head, and at test time regresses on every example."""

from typing import override

import numpy as np

from reptile.modeling.calibration import Calibration
from reptile.modeling.heads.base import LinearReadout
from reptile.modeling.heads.prototype import PrototypeHead, sum_by_class
from reptile.system.arrays import AnyArray, Float32Array, IndexArray

RELATIVE_PENALTY = 0.1  # in mean squared norms of the centered embeddings; chosen on validation


class RidgeHead(PrototypeHead):
    """Class-balanced ridge regression from centered embeddings X to one-hot labels Y.

    A pretrained encoder also represents background and pose, which the regression cancels.
    """

    @override
    def fit_readout(
        self, support_outputs: Float32Array, support_labels: IndexArray, calibration: Calibration
    ) -> LinearReadout:
        example_count, width = support_outputs.shape
        class_sizes = np.bincount(support_labels)
        sample_weights = (class_sizes.mean() / class_sizes[support_labels]).astype(np.float32)
        mean = sample_weights @ support_outputs / example_count
        root_weights: AnyArray = np.sqrt(sample_weights)[:, None]
        features = root_weights * (support_outputs - mean)  # (examples, width)
        mean_squared_norm = max(float(np.vdot(features, features)) / example_count, 1e-9)
        identity = np.eye(min(example_count, width), dtype=np.float32)
        penalty = RELATIVE_PENALTY * mean_squared_norm * identity

        # Yᵀ (XXᵀ + λI)⁻¹ X equals Yᵀ X (XᵀX + λI)⁻¹, so the smaller system is solved.
        if example_count < width:
            dual = np.linalg.solve(features @ features.T + penalty, features)
            weights = sum_by_class(root_weights * dual, support_labels)
        else:
            class_sums = sum_by_class(root_weights * features, support_labels)
            weights = np.linalg.solve(features.T @ features + penalty, class_sums.T).T
        weights = np.asarray(self.network.scale * weights, np.float32)
        return LinearReadout(weights, bias=-weights @ mean)
