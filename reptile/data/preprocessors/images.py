"""Preprocessors for drawings, photographs and the pretrained encoder."""

import hashlib
import io
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reptile.config import Recipe
from reptile.data.encoder.quantized import encode_photo, prepare_frozen_blocks
from reptile.data.encoder.weights import IMAGE_SIZE
from reptile.data.fingerprints import compute_fingerprints
from reptile.data.imaging.decoding import WORKING_SIZE, ImageInput, decode_image
from reptile.data.imaging.image_type import (
    compute_image_statistics,
    is_blank_image,
    is_invalid_query,
)
from reptile.data.imaging.ink import extract_foreground, normalize_drawing
from reptile.data.imaging.transforms import convert_to_pixels, may_be_page, reduce_to_working_size
from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors.base import (
    LoadedExample,
    LoadedQuery,
    PreprocessedExample,
    Preprocessor,
    get_settings_without_augmentation,
)
from reptile.system.arrays import AnyArray

# The pixels from which the fingerprints of tokens are computed. Saved models depend on it.
_TOKEN_FINGERPRINT_SPEC = InputSpec(kind="photo", shape=(32, 32, 3))
_JPEG_QUALITY = 95


class ImagePreprocessor(Preprocessor):
    """The decoding and loading that all image kinds share."""

    is_image = True

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """The (size, size, channels) to which an image is resized."""
        return self.input_spec.shape

    @property
    def decode_size(self) -> int:
        """The minimum height and width, in pixels, at which a JPEG is decoded."""
        return WORKING_SIZE

    @override
    def load_for_store(self, raw: Any) -> PreprocessedExample:
        return self._preprocess_for_store(self._decode_image(raw))

    @override
    def load_query(self, raw: Any, *, validate: bool, reject_photos: bool) -> LoadedQuery:
        image = self._decode_image(raw)
        network_input = self._to_network_input(self._convert_to_pixels(image))
        is_invalid = validate and is_invalid_query(
            image, self.input_spec.kind, reject_photos=reject_photos
        )
        return LoadedQuery(network_input, not is_invalid)

    @override
    def get_data_settings(self) -> dict[str, Any]:
        size, _, channel_count = self.input_spec.shape
        settings = {"kind": self.input_spec.kind, "size": size, "color": channel_count == 3}
        return settings | super().get_data_settings()

    @override
    def _load_raw_example(self, raw: Any) -> LoadedExample:
        image = self._decode_image(raw)
        pixels = self._convert_to_pixels(image)
        return LoadedExample(
            network_input=self._to_network_input(pixels),
            serialized=self._serialize_pixels(pixels),
            is_blank=is_blank_image(image, self.input_spec.kind),
            is_photo=self.is_drawing and compute_image_statistics(image).is_photo,
        )

    def _decode_image(self, raw: ImageInput) -> Image.Image:
        return decode_image(raw, self.input_spec.kind, self.decode_size)

    def _convert_to_pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        return convert_to_pixels(
            image, self.input_spec.kind, self.pixel_shape, crop=self.input_spec.crop
        )

    def _serialize_pixels(self, pixels: NDArray[np.uint8]) -> bytes:
        return pixels.tobytes()

    def _preprocess_for_store(self, image: Image.Image) -> PreprocessedExample:
        working_image = reduce_to_working_size(image, self.pixel_shape[2])
        digest = hashlib.sha256(str(working_image.size).encode() + working_image.tobytes()).digest()
        pixels = self._convert_to_pixels(image)
        fingerprint_pixels = self._get_fingerprint_pixels(image, working_image, pixels)
        return PreprocessedExample(pixels, digest, compute_fingerprints([fingerprint_pixels])[0])

    def _get_fingerprint_pixels(
        self, image: Image.Image, working_image: Image.Image, pixels: NDArray[np.uint8]
    ) -> NDArray[np.uint8]:
        return pixels


class DrawingPreprocessor(ImagePreprocessor):
    """Extracts and normalizes the strokes of a drawing."""

    default_recipe = "quick"
    is_drawing = True

    @override
    def get_data_settings(self) -> dict[str, Any]:
        return super().get_data_settings() | {"crop": self.input_spec.crop}

    @override
    def _get_fingerprint_pixels(
        self, image: Image.Image, working_image: Image.Image, pixels: NDArray[np.uint8]
    ) -> NDArray[np.uint8]:
        """Return the drawing without page segmentation, which may change between releases."""
        if not may_be_page(image):
            return pixels
        foreground = extract_foreground(working_image)
        return normalize_drawing(foreground, self.pixel_shape[0], crop=self.input_spec.crop)


class PhotoPreprocessor(ImagePreprocessor):
    """Resizes a photograph, for a network that is trained from scratch."""

    default_recipe = "photos"

    @override
    def _get_required_settings(self, recipe: Recipe) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "augment.rotated_classes": False,
            "augment.mirrored_classes": False,
        }
        if recipe.network.stem == "fixed":  # its filters ignore color
            settings["network.stem"] = "strided"
        return settings


@dataclass(frozen=True)
class EncoderPreprocessor(ImagePreprocessor):
    """Converts a photograph to tokens with the pretrained encoder's frozen blocks.

    Attributes:
        stored_pixel_spec: The pixels that a store keeps beside the tokens.
        defers_encoding: Whether results hold the encoder's input pixels in place of tokens, for
            a caller that encodes them in batches.
    """

    stored_pixel_spec: InputSpec = _TOKEN_FINGERPRINT_SPEC
    defers_encoding: bool = False

    default_recipe = "pretrained"
    is_pretrained = True
    rejects_unsupported_settings = True

    @property
    @override
    def pixel_shape(self) -> tuple[int, ...]:
        return (IMAGE_SIZE, IMAGE_SIZE, 3)

    @property
    @override
    def decode_size(self) -> int:
        # A phone's JPEG decodes several times as fast at this size.
        return IMAGE_SIZE

    @override
    def prepare(self) -> None:
        if not self.defers_encoding:
            prepare_frozen_blocks()

    @override
    def load_for_store(self, raw: Any) -> PreprocessedExample:
        # Decoded at the working size, so that digests equal those of a store without tokens.
        pixel_preprocessor = PhotoPreprocessor(self.stored_pixel_spec)
        image = pixel_preprocessor._decode_image(raw)
        example = pixel_preprocessor._preprocess_for_store(image)
        token_fingerprint = example.fingerprint
        if self.stored_pixel_spec != _TOKEN_FINGERPRINT_SPEC:
            pixels = PhotoPreprocessor(_TOKEN_FINGERPRINT_SPEC)._convert_to_pixels(image)
            token_fingerprint = compute_fingerprints([pixels])[0]
        tokens = self._to_network_input(self._convert_to_pixels(image))
        return example._replace(tokens=tokens, token_fingerprint=token_fingerprint)

    @override
    def deserialize_example(self, content: bytes) -> AnyArray:
        return np.asarray(decode_image(content, self.input_spec.kind))

    @override
    def get_data_settings(self) -> dict[str, Any]:
        return {"kind": self.input_spec.kind, "encoder": True}

    @override
    def _to_network_input(self, pixels_or_features: AnyArray) -> AnyArray:
        return pixels_or_features if self.defers_encoding else encode_photo(pixels_or_features)

    @override
    def _serialize_pixels(self, pixels: NDArray[np.uint8]) -> bytes:
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=_JPEG_QUALITY)
        return buffer.getvalue()

    @override
    def _get_required_settings(self, recipe: Recipe) -> dict[str, Any]:
        return get_settings_without_augmentation(except_key="augment.token_drop")
