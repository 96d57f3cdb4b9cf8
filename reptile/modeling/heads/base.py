"""The base classes of classification and regression heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, override

import numpy as np

from reptile.config import NetworkConfig, TaskConfig
from reptile.errors import UserError
from reptile.modeling.calibration import Calibration
from reptile.system.arrays import AnyArray, Float32Array, IndexArray


@dataclass(frozen=True)
class Head(ABC):
    """A test-time prediction rule. Its training loss is in `backend.objectives`."""

    network: NetworkConfig
    task: TaskConfig

    @abstractmethod
    def predict_queries(
        self,
        support_outputs: Float32Array,
        support_labels: AnyArray,
        query_outputs: Float32Array,
        calibration: Calibration,
    ) -> Float32Array:
        """Predict the queries of one episode.

        Args:
            support_outputs: The network's outputs, shape (examples, width).
            support_labels: Class indices or regression targets, shape (examples,).
            query_outputs: The network's outputs, shape (queries, width).
            calibration: The model's validation statistics.

        Returns:
            Logits, shape (queries, ways); or for regression, the mean and standard deviation,
            shape (queries, 2).
        """


class LinearReadout(NamedTuple):
    """The affine map from a network's outputs to logits.

    Attributes:
        weights: Shape (ways, width).
        bias: Shape (ways,), or one value for all classes.
    """

    weights: Float32Array
    bias: Float32Array | float = 0.0

    def compute_logits(self, outputs: Float32Array) -> Float32Array:
        """Map `outputs` of shape (queries, width) to logits of shape (queries, ways)."""
        return outputs @ self.weights.T + self.bias

    def scale_by_temperature(self, temperature: float) -> LinearReadout:
        """Return the readout whose logits are divided by `temperature`."""
        return LinearReadout(self.weights / temperature, self.bias / temperature)

    def to_arrays(self) -> dict[str, AnyArray]:
        """Return the data sets that a classifier's file stores."""
        return {"readout_weights": self.weights, "readout_bias": np.atleast_1d(self.bias)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Read the output of `to_arrays`."""
        return cls(weights=arrays["readout_weights"][:], bias=arrays["readout_bias"][:])


class ClassificationHead(Head):
    """A head that fits a linear readout to the support set."""

    @property
    def output_count(self) -> int | None:
        """The number of classes that the network's own last layer has, or None without one."""
        return None

    @abstractmethod
    def fit_readout(
        self, support_outputs: Float32Array, support_labels: IndexArray, calibration: Calibration
    ) -> LinearReadout:
        """Fit the map from outputs to logits.

        Args:
            support_outputs: The network's outputs, shape (examples, width).
            support_labels: Class indices from 0 to ways − 1, shape (examples,).
            calibration: The model's validation statistics.
        """

    def fit_calibration(self, embed_same_class_pairs: Callable[[], Float32Array]) -> Calibration:
        """Measure the validation statistics that `fit_readout` needs.

        Args:
            embed_same_class_pairs: Returns the embeddings of pairs of examples of one class,
                shape (pairs, 2, width). It is called only if they are needed.
        """
        return Calibration()

    def validate_way_count(self, way_count: int) -> None:
        """Raise UserError if the head cannot distinguish `way_count` classes."""
        if self.output_count is not None and way_count > self.output_count:
            raise UserError(
                f"This model's {self.network.head} head has {self.output_count} outputs, too few "
                f"for {way_count} classes. A model with the prototype head takes any number."
            )

    @override
    def predict_queries(
        self,
        support_outputs: Float32Array,
        support_labels: IndexArray,
        query_outputs: Float32Array,
        calibration: Calibration,
    ) -> Float32Array:
        readout = self.fit_readout(support_outputs, support_labels, calibration)
        return readout.compute_logits(query_outputs)


class RegressionHead(Head):
    """A head that predicts a normal distribution for each query."""

    @abstractmethod
    def predict_distribution(
        self,
        support_outputs: Float32Array,
        support_targets: Float32Array,
        query_outputs: Float32Array,
    ) -> tuple[AnyArray, AnyArray]:
        """Predict the queries of one task, before calibration.

        Args:
            support_outputs: The network's outputs, shape (examples, width).
            support_targets: Standardized targets, shape (examples,).
            query_outputs: The network's outputs, shape (queries, width).

        Returns:
            The means and the standard deviations, each of shape (queries,).
        """

    @override
    def predict_queries(
        self,
        support_outputs: Float32Array,
        support_labels: Float32Array,
        query_outputs: Float32Array,
        calibration: Calibration,
    ) -> Float32Array:
        means, stds = self.predict_distribution(support_outputs, support_labels, query_outputs)
        return np.column_stack([means, calibration.get_interval_scale(len(support_labels)) * stds])
