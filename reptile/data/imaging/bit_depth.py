"""Scaling of arrays and high-bit-depth images to 8 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Cameras and scanners store 10, 12 or 14 bits in a 16-bit file without declaring it.
WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)


@dataclass(frozen=True)
class _RangeThresholds:
    float_overshoot: float = 0.25  # fraction of the white level; resampling overshoots the range
    # Hot pixels are few. Unlike a highlight's, no values lie between theirs and the others'.
    max_hot_fraction: float = 1e-4  # of the pixels
    max_small_image_hot_count: int = 4  # pixels, if that is more
    max_small_image_hot_fraction: float = 0.01  # of the pixels
    min_hot_value: int = 2  # multiple of the other pixels' white level


_RANGE = _RangeThresholds()


def convert_array(pixels: NDArray[Any], *, stretch_range: bool) -> Image.Image:
    """Convert an array to an 8-bit image. Hot pixels are clipped and do not affect the scale.

    Args:
        pixels: Shape (height, width) or (height, width, 1, 3 or 4 channels).
        stretch_range: Whether to scale from the array's minimum and maximum, instead of from 0
            and its white level. An array of uint8 is never scaled.

    Returns:
        An image in mode L, RGB or RGBA.

    Raises:
        ValueError: If the shape or the values are not those of an image.
    """
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_image_shape = pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))
    if not has_image_shape or pixels.size == 0:
        raise ValueError(
            f"the array's shape is {pixels.shape}, not (height, width[, 1, 3 or 4 channels])"
        )
    if pixels.dtype.kind not in "buif" or not np.isfinite(pixels).all():
        raise ValueError("the array has missing, infinite or non-numeric values")
    if pixels.dtype != np.uint8:
        if stretch_range:
            black_level = float(pixels.min())
            white_level = _find_robust_maximum(pixels)
        else:
            black_level = 0
            white_level = infer_white_level(pixels)
        scale = 255 / (white_level - black_level or 1)
        pixels = ((pixels.astype(np.float32) - black_level) * scale).round().clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8))


def infer_white_level(pixels: NDArray[Any]) -> int:
    """Infer the value of white in a photo.

    Args:
        pixels: Shape (height, width) or (height, width, channels).

    Returns:
        The lowest of `WHITE_LEVELS` that only hot pixels exceed.

    Raises:
        ValueError: If the values are negative or exceed 16 bits.
    """
    minimum = float(pixels.min())
    maximum = _find_robust_maximum(pixels)
    overshoot = _get_overshoot(pixels)
    for white_level in WHITE_LEVELS:
        if maximum <= (1 + overshoot) * white_level:
            if minimum >= -overshoot * white_level:
                return white_level
            break
    raise ValueError(f"the values range from {minimum:g} to {maximum:g}, not 0 to 1 or 0 to 255")


def may_be_hot_pixels(mask: NDArray[np.bool_]) -> bool:
    """Test whether some pixels are few enough to be sensor defects.

    Args:
        mask: Shape (height, width).

    Returns:
        Whether they are; True if there are none.
    """
    small_image_limit = min(
        _RANGE.max_small_image_hot_count, _RANGE.max_small_image_hot_fraction * mask.size
    )
    return bool(mask.sum() <= max(small_image_limit, _RANGE.max_hot_fraction * mask.size))


def _find_robust_maximum(pixels: NDArray[Any]) -> float:
    """Return the maximum value that is not a hot pixel's."""
    maximum = float(pixels.max())
    for white_level in WHITE_LEVELS[:-1]:
        limit = (1 + _get_overshoot(pixels)) * white_level
        if maximum <= limit:
            break
        is_excess = pixels > limit
        if np.count_nonzero(is_excess) > pixels.size / 2:  # the common case, and quick to test
            continue
        is_few = may_be_hot_pixels(np.atleast_3d(is_excess).any(2))
        if is_few and pixels[is_excess].min() > _RANGE.min_hot_value * limit:
            return float(pixels[~is_excess].max())
    return maximum


def _get_overshoot(pixels: NDArray[Any]) -> float:
    return _RANGE.float_overshoot if pixels.dtype.kind == "f" else 0
