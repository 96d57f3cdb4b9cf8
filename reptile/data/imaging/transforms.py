"""Conversion of a decoded image to the pixels that a network takes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from .clean_drawing import extract_clean_drawing
from .decoding import WORKING_SIZE
from .ink import extract_foreground, normalize_drawing
from .segmentation import segment_page


@dataclass(frozen=True)
class _SizeThresholds:
    min_page_width: int = 64  # pixels on the shorter side
    min_clean_page_length: int = 128  # pixels on the longer side, if the background is one level
    min_working_width: int = 512  # pixels on the shorter side; fingerprints depend on it


_SIZE = _SizeThresholds()


def convert_to_pixels(
    image: Image.Image, kind: str, shape: tuple[int, ...], *, crop: bool
) -> NDArray[np.uint8]:
    """Convert a decoded image to a network's input.

    Args:
        image: The result of `decode_image`.
        kind: "ink" extracts the strokes; "photo" resizes the central square.
        shape: (size, size, channels). A drawing has one channel.
        crop: Whether a drawing is cropped to its strokes.

    Returns:
        Pixels of shape `shape`.
    """
    size, _, channel_count = shape
    if kind == "ink":
        return normalize_drawing(_extract_drawing(image), size, crop=crop)
    reduced = reduce_to_working_size(image, channel_count)
    return np.asarray(ImageOps.fit(reduced, (size, size))).reshape(shape)


def may_be_page(image: Image.Image) -> bool:
    """Test whether an image has room for ruled lines and stray marks.

    Args:
        image: The result of `decode_image`.

    Returns:
        False for a tiny image, and for a small clean scan, which contains only its drawing.
    """
    if min(image.size) < _SIZE.min_page_width:
        return False
    if max(image.size) >= _SIZE.min_clean_page_length:
        return True
    return max(image.convert("L").histogram()) < image.width * image.height / 2


def reduce_to_working_size(image: Image.Image, channel_count: int) -> Image.Image:
    """Convert an image's mode, and reduce a large image by an integer factor.

    Fingerprints are computed from the result, so it must not change.

    Args:
        image: The result of `decode_image`.
        channel_count: 1 for mode L, 3 for RGB.

    Returns:
        An image that is not reduced below `WORKING_SIZE` on its longer side; possibly `image`.
    """
    mode = "L" if channel_count == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    factor = min(max(image.size) // WORKING_SIZE, min(image.size) // _SIZE.min_working_width)
    return image.reduce(factor) if factor > 1 else image


def _extract_drawing(image: Image.Image) -> Image.Image:
    if may_be_page(image):
        page = reduce_to_working_size(image, len(image.getbands()))
        clean_drawing = extract_clean_drawing(page)
        if clean_drawing is not None:
            return clean_drawing
        segmentation = segment_page(page)
        if segmentation is not None:
            return segmentation.render_foreground()
    return extract_foreground(reduce_to_working_size(image, 1))
