"""Detecting whether a set of images holds drawings or photographs, and whether it has color."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageChops

from reptile.config import DataConfig
from reptile.data.imaging.decoding import decode_image
from reptile.data.imaging.image_type import ANALYSIS_SIZE, compute_image_statistics
from reptile.data.imaging.transforms import reduce_to_working_size
from reptile.data.input_spec import InputSpec
from reptile.data.parallel_reader import LazyInput, read_inputs
from reptile.errors import UserError

DEFAULT_IMAGE_SIZES = {"ink": 28, "photo": 32}
# Well below 1 and above 0: some drawings are not recognized, and some photographs look drawn.
_MIN_DRAWING_FRACTION = 0.6
_SAMPLE_SIZE = 48


class ImageSetStatistics(NamedTuple):
    """Statistics of a sample of images. An ambiguous image counts in neither fraction.

    Attributes:
        drawing_fraction: The fraction that are drawings.
        photo_fraction: The fraction that are certainly photographs.
        has_color: Whether any image has color.
    """

    drawing_fraction: float
    photo_fraction: float
    has_color: bool

    @property
    def kind(self) -> Literal["ink", "photo"]:
        """The detected kind of the set."""
        return "ink" if self.drawing_fraction >= _MIN_DRAWING_FRACTION else "photo"


def inspect_images(
    lazy_inputs: Sequence[LazyInput], *, detect_kind: bool = True, detect_color: bool = False
) -> ImageSetStatistics:
    """Compute the statistics of an evenly spaced sample of images.

    Args:
        lazy_inputs: The images; at least one.
        detect_kind: Whether to compute the two fractions. Otherwise they are 0.
        detect_color: Whether to compute `has_color`. Otherwise it is False.

    Returns:
        The statistics of the sample.

    Raises:
        UserError: If a sampled example is not a readable image.
    """
    sample = lazy_inputs[:: max(1, len(lazy_inputs) // _SAMPLE_SIZE)]
    inspect_image = partial(_inspect_image, detect_kind=detect_kind, detect_color=detect_color)
    is_drawing, is_photo, has_color = zip(*read_inputs(sample, inspect_image), strict=True)
    return ImageSetStatistics(float(np.mean(is_drawing)), float(np.mean(is_photo)), any(has_color))


def infer_input_spec(lazy_inputs: Sequence[LazyInput], data_config: DataConfig) -> InputSpec:
    """Choose the pixel format of a store, detecting what `data_config` leaves unset.

    Args:
        lazy_inputs: The images.
        data_config: The user's `kind`, `size`, `color` and `crop`.

    Returns:
        The specification of drawing or photograph pixels.

    Raises:
        UserError: If `kind` and `color` conflict, or a sampled image is unreadable.
    """
    if data_config.kind == "ink" and data_config.color:
        raise UserError("--kind ink is grayscale. Remove --color, or use --kind photo.")
    statistics = inspect_images(lazy_inputs, detect_kind=not data_config.kind, detect_color=True)
    kind = data_config.kind or ("photo" if data_config.color else statistics.kind)
    size = data_config.size or DEFAULT_IMAGE_SIZES[kind]
    if kind == "ink":
        return InputSpec(kind=kind, shape=(size, size, 1), crop=data_config.crop)
    has_color = statistics.has_color if data_config.color is None else data_config.color
    return InputSpec(kind=kind, shape=(size, size, 3 if has_color else 1))


def _inspect_image(raw: Any, *, detect_kind: bool, detect_color: bool) -> tuple[bool, bool, bool]:
    """Return whether an image is a drawing, whether it is a photograph, and if it has color."""
    if isinstance(raw, np.ndarray) and raw.ndim == 1:
        raise ValueError("it is a row of features, which needs a model trained on features")
    image = decode_image(raw, "ink", ANALYSIS_SIZE)
    has_color = detect_color and _has_color(image)
    if not detect_kind:
        return False, False, has_color
    statistics = compute_image_statistics(image)
    return statistics.is_drawing, statistics.is_photo, has_color


def _has_color(image: Image.Image) -> bool:
    red, green, blue = reduce_to_working_size(image, 3).split()
    return any(ImageChops.difference(green, band).getbbox() for band in (red, blue))
