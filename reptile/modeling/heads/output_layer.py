"""The Reptile paper's heads: a last dense layer, which the inner loop fits to the support set."""

from typing import override

import numpy as np

from reptile.modeling.calibration import Calibration
from reptile.modeling.heads.base import ClassificationHead, LinearReadout, RegressionHead
from reptile.system.arrays import AnyArray, Float32Array, IndexArray


class LinearHead(ClassificationHead):
    """One output for each of `task.ways` classes."""

    @property
    @override
    def output_count(self) -> int:
        return self.task.ways

    @override
    def fit_readout(
        self, support_outputs: Float32Array, support_labels: IndexArray, calibration: Calibration
    ) -> LinearReadout:
        # The outputs are logits already. Those of unused classes are dropped.
        way_count = support_labels.max() + 1
        return LinearReadout(np.eye(way_count, self.output_count, dtype=np.float32))


class ScalarHead(RegressionHead):
    """One output, the predicted value. Calibration alone sets the width of its intervals."""

    @override
    def predict_distribution(
        self,
        support_outputs: Float32Array,
        support_targets: Float32Array,
        query_outputs: Float32Array,
    ) -> tuple[AnyArray, AnyArray]:
        return query_outputs[:, 0], np.ones(len(query_outputs))
