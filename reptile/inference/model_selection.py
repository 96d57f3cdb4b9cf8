"""Selecting a built-in model for a support set, and rejecting a model of the wrong kind."""

import logging
from collections.abc import Sequence

from reptile.data.parallel_reader import LazyInput
from reptile.data.preprocessors import create_preprocessor
from reptile.data.preprocessors.detection import ImageSetStatistics, inspect_images
from reptile.errors import UserError
from reptile.modeling.builtin_models import DEFAULT_MODEL_NAMES
from reptile.modeling.heads import create_classification_head
from reptile.modeling.model import Model
from reptile.system.files import PathLike

logger = logging.getLogger(__name__)

_KIND_NOUNS = {"ink": "drawings", "photo": "photographs"}
_MISMATCH_FRACTION = 0.8  # of the examples must be of the other kind to reject a named model
_MIN_DRAWING_COUNT = 4  # fewer photos than this may all resemble drawings by chance


def select_model(
    model: PathLike | Model | None, kind: str | None, inputs: Sequence[LazyInput]
) -> Model:
    """Load the model that classifies `inputs`.

    Args:
        model: A model, its path or its built-in name. If None, the default for the input kind.
        kind: "ink" or "photo", which overrides detection; or None.
        inputs: The examples, of which a sample is inspected.

    Returns:
        A classification model for inputs of that kind.

    Raises:
        UserError: If `kind` is invalid, or `model` is for regression or another kind of image.
    """
    if kind is not None and kind not in DEFAULT_MODEL_NAMES:
        raise UserError(f"kind must be 'ink' or 'photo'; got {kind!r}.")
    if model is None:
        input_kind = kind or inspect_images(inputs).kind
        model_name = DEFAULT_MODEL_NAMES[input_kind]
        logger.info("Input type: %s. Model: %s.", _KIND_NOUNS[input_kind], model_name)
        return Model.load(model_name)

    loaded_model = Model.load(model)
    if create_preprocessor(loaded_model.preprocessing).is_image:
        _validate_image_kind(loaded_model.preprocessing.kind, kind, inputs)
    else:
        create_classification_head(loaded_model.recipe)  # raises for a regression model
    return loaded_model


def _validate_image_kind(model_kind: str, kind: str | None, inputs: Sequence[LazyInput]) -> None:
    input_kind = kind or _detect_unambiguous_kind(inspect_images(inputs), len(inputs), model_kind)
    if input_kind != model_kind:
        raise UserError(
            f"This model is for {_KIND_NOUNS[model_kind]}, but the examples are "
            f"{_KIND_NOUNS[input_kind]}.\n"
            f"Omit the model to select one automatically, or override with --kind {model_kind}."
        )


def _detect_unambiguous_kind(
    statistics: ImageSetStatistics, example_count: int, default_kind: str
) -> str:
    if statistics.photo_fraction >= _MISMATCH_FRACTION:
        return "photo"
    if statistics.drawing_fraction >= _MISMATCH_FRACTION and example_count >= _MIN_DRAWING_COUNT:
        return "ink"
    return default_kind
