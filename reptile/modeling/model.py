"""A trained model and its file."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters
from reptile.config import Recipe, load_recipe
from reptile.data.encoder.weights import REPOSITORY, TOKEN_SPEC
from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.migrations import open_migrated
from reptile.modeling.builtin_models import (
    ENCODER_CALIBRATION,
    ENCODER_MODEL_NAMES,
    is_builtin_model,
    load_encoder_weights,
    resolve_model_path,
)
from reptile.modeling.calibration import Calibration
from reptile.modeling.heads import ClassificationHead, Head, create_classification_head, create_head
from reptile.modeling.predictor import InferenceMode
from reptile.system.arrays import AnyArray
from reptile.system.files import PathLike, resolve_path, write_file
from reptile.system.hdf5 import Hdf5File, serialize_hdf5
from reptile.system.overwrite_guard import reserve_output_path


@dataclass(frozen=True)
class Provenance:
    """What a model was trained from.

    Attributes:
        source: Name of the training data.
        is_synthetic: Whether reptile generated that data.
        data_sha256: Hash of the examples and splits.
        initial_weights_sha256: Hash of the weights that training began from, unless seeded.
        release: The version of reptile that began the run.
    """

    source: str
    is_synthetic: bool
    data_sha256: str
    initial_weights_sha256: str | None = None
    release: str = "0.1.0"

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a model's header stores."""
        return {
            "source": self.source,
            "synthetic": self.is_synthetic,
            "data_sha256": self.data_sha256,
            "initial_weights": self.initial_weights_sha256,
            "release": self.release,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read the output of `to_dict`."""
        return cls(
            source=saved["source"],
            is_synthetic=saved["synthetic"],
            data_sha256=saved["data_sha256"],
            initial_weights_sha256=saved["initial_weights"],
            release=saved["release"],
        )


@dataclass(frozen=True)
class Model:
    """A meta-trained initialization, with everything that is needed to use it.

    Attributes:
        recipe: The settings that it was trained with, which define the network.
        preprocessing: How an example becomes the network's input.
        provenance: What it was trained from.
        step: Number of meta-steps that it was trained for.
        parameters: The network's weights and statistics.
        fingerprints: Hashes of a few examples of each training class, to detect leakage.
        calibration: Statistics from validation episodes.
    """

    recipe: Recipe
    preprocessing: InputSpec
    provenance: Provenance
    step: int
    parameters: Parameters
    fingerprints: Fingerprints
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def load(cls, path: PathLike | Model | None = None) -> Model:
        """Load a model.

        Args:
            path: A model file, a checkpoint, a run directory, "handwriting" (the default),
                "photographs" or "dinov2-small". A `Model` is returned unchanged.

        Raises:
            UserError: If the file is missing, corrupt or of another kind.
        """
        if isinstance(path, Model):
            return path
        if is_builtin_model(path, *ENCODER_MODEL_NAMES):
            return cls._load_encoder(str(path))
        with open_migrated(resolve_model_path(path), "model", "checkpoint") as file:
            return cls.from_hdf5(file)

    @classmethod
    def from_hdf5(cls, file: Hdf5File) -> Self:
        """Read the model in an open model, checkpoint or classifier `file`."""
        return cls(
            recipe=Recipe.from_dict(file.header["recipe"]),
            preprocessing=InputSpec.from_dict(file.header["preprocessing"]),
            provenance=Provenance.from_dict(file.header["provenance"]),
            step=file.header["step"],
            parameters=Parameters.from_arrays(file.arrays),
            fingerprints=file.read_array("marks"),
            calibration=Calibration.from_dict(file.header["calibration"]),
        )

    def save(self, path: PathLike) -> None:
        """Write the model to `path`, replacing any model there.

        Raises:
            UserError: If `path` holds another kind of file, or cannot be written.
        """
        output_path = resolve_path(path)
        with reserve_output_path(output_path, "model", overwrite=True):
            write_file(output_path, self.serialize())

    def serialize(
        self,
        kind: str = "model",
        extra_header: Mapping[str, Any] | None = None,
        extra_arrays: Mapping[str, AnyArray] | None = None,
    ) -> bytes:
        """Return the bytes of a file that contains this model.

        Args:
            kind: The kind of file: "model", "checkpoint" or "classifier".
            extra_header: Header keys that this kind adds.
            extra_arrays: Data sets that this kind adds.
        """
        header = {**self._build_header(), **(extra_header or {})}
        arrays: dict[str, AnyArray] = {**self.parameters.to_arrays(), "marks": self.fingerprints}
        return serialize_hdf5(kind, header, {**arrays, **(extra_arrays or {})})

    def describe(self) -> dict[str, Any]:
        """Return the model's size, hash and metadata, as `reptile inspect --json` prints them."""
        return {
            "weights": len(self.parameters.weights),
            "weights_sha256": self.weights_sha256,
            **self._build_header(),
        }

    @property
    def weights_sha256(self) -> str:
        """SHA-256 of the trainable weights as little-endian float32."""
        return hashlib.sha256(self.parameters.weights.astype("<f4").tobytes()).hexdigest()

    @property
    def head(self) -> Head:
        """The rule that turns the network's outputs into predictions."""
        return create_head(self.recipe)

    @property
    def classification_head(self) -> ClassificationHead:
        """The head of a classification model. A regression model raises UserError."""
        return create_classification_head(self.recipe)

    @property
    def inference_mode(self) -> InferenceMode:
        """How the model uses a support set."""
        return InferenceMode.from_recipe(self.recipe)

    def with_parameters(self, parameters: Parameters) -> Self:
        """Return a copy that has other `parameters`, such as adapted ones."""
        return replace(self, parameters=parameters)

    def with_view_count(self, view_count: int) -> Self:
        """Return a copy that embeds `view_count` flipped and transposed views of an image."""
        evaluation = self.recipe.evaluation.model_copy(update={"views": view_count})
        return replace(self, recipe=self.recipe.model_copy(update={"evaluation": evaluation}))

    def has_same_network(self, other: Model) -> bool:
        """Return whether a predictor that was created for `other` can run this model."""
        is_same_recipe = self.recipe.to_dict() == other.recipe.to_dict()
        return is_same_recipe and self.preprocessing == other.preprocessing

    @classmethod
    def _load_encoder(cls, name: str) -> Self:
        weights, fingerprints = load_encoder_weights(name)
        empty = np.zeros(0, np.float32)
        return cls(
            recipe=load_recipe("pretrained"),
            preprocessing=TOKEN_SPEC,
            provenance=Provenance(source=REPOSITORY, is_synthetic=False, data_sha256=""),
            step=0,
            parameters=Parameters(weights, statistics=empty, moments=empty),
            fingerprints=fingerprints,
            calibration=ENCODER_CALIBRATION,
        )

    def _build_header(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "preprocessing": self.preprocessing.to_dict(),
            "provenance": self.provenance.to_dict(),
            "calibration": self.calibration.to_dict(),
            "recipe": self.recipe.to_dict(),
        }
