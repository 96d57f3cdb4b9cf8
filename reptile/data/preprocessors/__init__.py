"""One preprocessor for each input kind, shared by building, fitting and prediction."""

from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors.base import (
    LoadedExample,
    LoadedQuery,
    PreprocessedExample,
    Preprocessor,
    SerializedExample,
)
from reptile.data.preprocessors.features import FeaturePreprocessor, TablePreprocessor
from reptile.data.preprocessors.images import (
    DrawingPreprocessor,
    EncoderPreprocessor,
    ImagePreprocessor,
    PhotoPreprocessor,
)

__all__ = [
    "DrawingPreprocessor",
    "EncoderPreprocessor",
    "FeaturePreprocessor",
    "ImagePreprocessor",
    "LoadedExample",
    "LoadedQuery",
    "PhotoPreprocessor",
    "PreprocessedExample",
    "Preprocessor",
    "SerializedExample",
    "TablePreprocessor",
    "create_preprocessor",
]


def create_preprocessor(input_spec: InputSpec) -> Preprocessor:
    """Return the preprocessor that produces the inputs described by `input_spec`."""
    if input_spec.encoder:
        return EncoderPreprocessor(input_spec)
    if input_spec.table:
        return TablePreprocessor(input_spec)
    match input_spec.kind:
        case "ink":
            return DrawingPreprocessor(input_spec)
        case "photo":
            return PhotoPreprocessor(input_spec)
        case "features":
            return FeaturePreprocessor(input_spec)
