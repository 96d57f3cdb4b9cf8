"""The interface of preprocessors, and the values that they return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reptile.config import AugmentationConfig, Recipe
from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.parallel_reader import LazyInput, read_inputs
from reptile.errors import UserError
from reptile.system.arrays import AnyArray


class PreprocessedExample(NamedTuple):
    """What a store keeps of an example.

    Attributes:
        stored_input: Its pixels or features.
        digest: A hash that is equal for identical examples in any file format.
        fingerprint: The fingerprint of `stored_input`.
        tokens: The encoder's output, shape (tokens, width), or None.
        token_fingerprint: The fingerprint for `tokens`, independent of the stored image size.
    """

    stored_input: AnyArray
    digest: bytes
    fingerprint: int
    tokens: NDArray[np.float16] | None = None
    token_fingerprint: int = 0


class SerializedExample(NamedTuple):
    """A support example as a saved classifier keeps it, to refit without the original file.

    Attributes:
        content: Its raw pixels or features; for the encoder, a JPEG file.
    """

    content: bytes


class LoadedExample(NamedTuple):
    """A support example, ready for fitting.

    Attributes:
        network_input: Shape `input_spec.shape`.
        serialized: The content of its `SerializedExample`.
        is_blank: Whether the image is blank.
        is_photo: Whether it was loaded as a drawing but is certainly a photograph.
    """

    network_input: AnyArray
    serialized: bytes
    is_blank: bool = False
    is_photo: bool = False


class LoadedQuery(NamedTuple):
    """A query, ready for prediction.

    Attributes:
        network_input: Shape `input_spec.shape`.
        is_valid: False for a blank image or one of the wrong kind.
    """

    network_input: AnyArray
    is_valid: bool


@dataclass(frozen=True)
class Preprocessor(ABC):
    """Converts raw examples of one kind to network inputs. Picklable, for worker processes.

    A raw example is an `ImageInput` or a feature vector. The `load_*` methods raise ValueError
    for an invalid one, and `LazyInput.load` adds the example's name to the message.

    Attributes:
        input_spec: The inputs that it produces.
        default_recipe: The built-in recipe for this kind of input.
        is_image: Whether raw examples are images.
        is_drawing: Whether they are drawings.
        is_pretrained: Whether inputs come from a pretrained encoder.
        is_table: Whether inputs are the rows of a regression table.
        rejects_unsupported_settings: Whether a user's own choice of one of
            `get_unsupported_settings` is an error. Otherwise that choice is kept.
    """

    input_spec: InputSpec

    default_recipe: ClassVar[str]
    is_image: ClassVar[bool] = False
    is_drawing: ClassVar[bool] = False
    is_pretrained: ClassVar[bool] = False
    is_table: ClassVar[bool] = False
    rejects_unsupported_settings: ClassVar[bool] = False

    def prepare(self) -> None:  # noqa: B027 (most kinds need nothing)
        """Fetch what loading needs, so that a failure is not attributed to an example."""

    @abstractmethod
    def load_for_store(self, raw: Any) -> PreprocessedExample:
        """Return what a store keeps of the raw example `raw`."""

    @abstractmethod
    def load_query(self, raw: Any, *, validate: bool, reject_photos: bool) -> LoadedQuery:
        """Load a query.

        Args:
            raw: The raw example.
            validate: Whether to test the query's validity. Otherwise it counts as valid.
            reject_photos: Whether photographs are invalid, as blank images always are.

        Returns:
            The network input, and whether the query is valid.
        """

    def load_example(self, raw: Any) -> LoadedExample:
        """Load the support example `raw`, which may also be a `SerializedExample`."""
        if isinstance(raw, SerializedExample):
            network_input = self._to_network_input(self.deserialize_example(raw.content))
            return LoadedExample(network_input, raw.content)
        return self._load_raw_example(raw)

    def deserialize_example(self, content: bytes) -> AnyArray:
        """Return the pixels or features that `content`, a `LoadedExample.serialized`, holds."""
        return np.frombuffer(content, self.input_spec.dtype).reshape(self.input_spec.shape)

    def load_inputs(self, lazy_inputs: Sequence[LazyInput]) -> tuple[AnyArray, Fingerprints]:
        """Load examples in parallel, exactly as a store would hold them.

        Args:
            lazy_inputs: The examples.

        Returns:
            Network inputs, shape (examples, *input_spec.shape), and their fingerprints.

        Raises:
            UserError: If an example is invalid.
        """
        self.prepare()
        inputs = []
        fingerprints = []
        for example in read_inputs(lazy_inputs, self.load_for_store):
            inputs.append(example.stored_input if example.tokens is None else example.tokens)
            fingerprints.append(example.fingerprint)
        return np.array(inputs), np.array(fingerprints, np.uint64)

    def get_data_settings(self) -> dict[str, Any]:
        """Return the `DataConfig` fields with which a build reproduces `input_spec`."""
        return {"encoder": self.is_pretrained}

    def get_unsupported_settings(self, recipe: Recipe) -> dict[str, Any]:
        """Find the settings that do not apply to this kind of input.

        Args:
            recipe: The recipe to examine.

        Returns:
            The replacement value for each dotted key whose value in `recipe` is unsupported.

        Raises:
            UserError: If `augment.token_drop` is set and the inputs are not tokens.
        """
        if recipe.augment.token_drop and not self.is_pretrained:
            raise UserError(
                f"augment.token_drop={recipe.augment.token_drop} needs the pretrained encoder, "
                f"but the inputs are {self.input_spec}. Remove that setting."
            )
        settings = recipe.flatten()
        required_settings = self._get_required_settings(recipe)
        return {key: value for key, value in required_settings.items() if settings[key] != value}

    @abstractmethod
    def _load_raw_example(self, raw: Any) -> LoadedExample: ...

    def _to_network_input(self, pixels_or_features: AnyArray) -> AnyArray:
        return pixels_or_features

    def _get_required_settings(self, recipe: Recipe) -> dict[str, Any]:
        return {}


def get_settings_without_augmentation(*, except_key: str | None = None) -> dict[str, Any]:
    """Return the dotted keys and values that disable all augmentation other than `except_key`."""
    settings = {f"augment.{name}": default for name, default in AugmentationConfig()}
    settings["evaluation.views"] = 1
    return {key: value for key, value in settings.items() if key != except_key}
