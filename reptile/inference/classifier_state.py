"""The fitted state of a classifier, and its file format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters
from reptile.data.migrations import open_migrated
from reptile.data.preprocessors import create_preprocessor
from reptile.modeling.heads import LinearReadout
from reptile.modeling.model import Model
from reptile.modeling.open_set import OpenSetDetector
from reptile.modeling.predictor import InferenceMode
from reptile.system.arrays import AnyArray, IndexArray
from reptile.system.files import AnyPath


@dataclass(frozen=True)
class ClassifierState:
    """Everything that `Classifier.fit` computes.

    Attributes:
        model: The model before fine-tuning.
        adapted_parameters: The fine-tuned parameters, or None if the model is used as it is.
        classes: Sorted class labels, shape (classes,).
        labels: Index into `classes` of each support example, shape (examples,).
        serialized_examples: The support set, so that it can be extended without the originals.
        readout: Maps network outputs to calibrated logits.
        detector: Open-set detector. None for a linear head, which has no embedding distances.
        rejects_photos: Whether every class consists of drawings, so that no photo can match.
        common_prefix: The directories that contained every class and that the labels omit. A
            later source with a different prefix has different classes.
    """

    model: Model
    adapted_parameters: Parameters | None
    classes: AnyArray
    labels: IndexArray
    serialized_examples: list[bytes]
    readout: LinearReadout
    detector: OpenSetDetector | None
    rejects_photos: bool
    common_prefix: tuple[str, ...] = ()

    @property
    def is_adapted(self) -> bool:
        """Whether the network was fine-tuned on the support set."""
        return self.adapted_parameters is not None

    @cached_property
    def adapted_model(self) -> Model:
        """The model with the parameters that queries are predicted with."""
        if self.adapted_parameters is None:
            return self.model
        return self.model.with_parameters(self.adapted_parameters)

    @cached_property
    def support_inputs(self) -> AnyArray | None:
        """The support set, if batch normalization needs it beside every query; else None."""
        if self.model.inference_mode is not InferenceMode.SUPPORT_STATISTICS:
            return None
        preprocessor = create_preprocessor(self.model.preprocessing)
        return np.array(
            [preprocessor.deserialize_example(content) for content in self.serialized_examples]
        )

    def describe(self) -> dict[str, Any]:
        """Return the class labels, the example count and `is_adapted`, for JSON output."""
        return {
            "classes": self.classes.tolist(),
            "examples": len(self.labels),
            "adapted": self.is_adapted,
        }

    def serialize(self) -> bytes:
        """Return the content of a classifier file."""
        header = {"classes": self.classes.tolist(), "among_drawings": self.rejects_photos}
        if self.common_prefix:
            header["common_prefix"] = list(self.common_prefix)
        arrays: dict[str, AnyArray] = {
            "labels": self.labels,
            "examples": np.frombuffer(b"".join(self.serialized_examples), np.uint8),
            "example_ends": np.cumsum([len(content) for content in self.serialized_examples]),
        }
        if self.adapted_parameters is not None:
            arrays |= self.adapted_parameters.to_arrays(prefix="adapted_")
        arrays |= self.readout.to_arrays()
        if self.detector is not None:
            arrays |= self.detector.to_arrays()
        return self.model.serialize("classifier", header, arrays)

    @classmethod
    def load(cls, path: AnyPath) -> Self:
        """Read a classifier file.

        Args:
            path: A file with the content that `serialize` returns.

        Returns:
            The saved state.

        Raises:
            UserError: If the file is missing, corrupt or not a classifier.
        """
        with open_migrated(path, "classifier") as file:
            adapted_parameters = None
            if "adapted_weights" in file.arrays:
                adapted_parameters = Parameters.from_arrays(file.arrays, prefix="adapted_")
            examples = np.split(file.read_array("examples"), file.read_array("example_ends")[:-1])
            return cls(
                model=Model.from_hdf5(file),
                adapted_parameters=adapted_parameters,
                classes=np.array(file.header["classes"]),
                labels=file.read_array("labels"),
                serialized_examples=[example.tobytes() for example in examples],
                readout=LinearReadout.from_arrays(file.arrays),
                detector=OpenSetDetector.from_arrays(file.arrays),
                rejects_photos=file.header["among_drawings"],
                common_prefix=tuple(file.header.get("common_prefix", ())),
            )
