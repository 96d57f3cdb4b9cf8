"""Separation of a page into its background and the contrast of what is drawn on it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from .ink import subtract_noise_level
from .line_removal import ContrastMap
from .morphology import apply_closing, apply_opening, dilate_image, find_connected_components


@dataclass(frozen=True)
class ContrastThresholds:
    """Levels of a `ContrastMap`, which runs from 0 to 255."""

    min_foreground: int = 14  # contrast; less is background
    max_noise: int = 22  # contrast; more is certainly foreground
    stroke_fraction: float = 0.45  # of the stroke contrast; fainter pixels are not strokes
    outlier_length: float = 0.25  # image lengths of a one-pixel line that may exceed the strokes


@dataclass(frozen=True)
class _BackgroundThresholds:
    max_unblurred_size: int = 256  # pixels; a larger image is blurred against sensor noise
    blur_radius: float = 0.5  # pixels
    window_divisor: int = 6  # the closing window is the image's length over this
    min_window_size: int = 3  # pixels
    # The contrast's denominator is bounded below, because dark regions are mostly noise.
    min_inverted_brightness: int = 200  # gray level, for light strokes
    min_brightness_divisor: int = 3  # the brightest background over this, for dark strokes


@dataclass(frozen=True)
class _PolarityThresholds:
    thumbnail_size: int = 96  # pixels
    grid_cell_size: int = 4  # pixels of the thumbnail
    median_size: int = 9  # cells
    window_size: int = 9  # pixels of the thumbnail


@dataclass(frozen=True)
class _TextureThresholds:
    grid_size: int = 80  # cells along the image's length
    min_cell_density: float = 0.1  # fraction of a cell's pixels that are foreground
    window_size: int = 3  # cells
    margin: int = 2  # cells
    min_border_fraction: float = 0.6  # of the border's cells that are textured
    min_plain_fraction: float = 0.15  # of all cells that are not textured


CONTRAST = ContrastThresholds()
_BACKGROUND = _BackgroundThresholds()
_POLARITY = _PolarityThresholds()
_TEXTURE = _TextureThresholds()


def separate_background(image: Image.Image) -> tuple[ContrastMap, NDArray[np.uint8]]:
    """Estimate a page's background by morphological closing, and the contrast against it.

    Contrast is a ratio, because a shadow scales the light. It is the maximum over the channels,
    because a yellow pen absorbs little but blue.

    Args:
        image: An image in mode L or RGB.

    Returns:
        The contrast and the background's brightness, each of shape (height, width). The
        background is inverted if the strokes are lighter than it.
    """
    if min(image.size) > _BACKGROUND.max_unblurred_size:
        image = image.filter(ImageFilter.BoxBlur(_BACKGROUND.blur_radius))
    window_size = max(_BACKGROUND.min_window_size, max(image.size) // _BACKGROUND.window_divisor)
    channels = image.split()
    polarities = [_measure_polarity(channel) for channel in channels]
    has_light_strokes = sum(polarities) > 0
    contrasts = []
    backgrounds = []
    for channel, polarity in zip(channels, polarities, strict=True):
        # Pink on gray is darker in one channel and lighter in another; the majority decides.
        if (polarity > 0) != has_light_strokes:
            continue
        dark_on_light = 255 - np.asarray(channel) if has_light_strokes else np.asarray(channel)
        background = apply_closing(dark_on_light, window_size)
        difference = subtract_noise_level(background - dark_on_light)
        if has_light_strokes:
            min_brightness = _BACKGROUND.min_inverted_brightness
        else:
            min_brightness = max(1, background.max() // _BACKGROUND.min_brightness_divisor)
        brightness = np.maximum(background, min_brightness)
        contrasts.append(difference.astype(np.uint16) * 255 // brightness)
        backgrounds.append(background)
    return np.max(contrasts, 0).astype(np.uint8), np.max(backgrounds, 0)


def measure_stroke_contrast(
    contrast: ContrastMap, outlier_length: float = CONTRAST.outlier_length
) -> float:
    """Measure the highest contrast, ignoring a few outliers.

    Args:
        contrast: Shape (height, width).
        outlier_length: Number of pixels to ignore, as a fraction of the image's length.

    Returns:
        The contrast, at most 255.
    """
    descending_counts = np.cumsum(Image.fromarray(contrast).histogram()[::-1])
    return float(255 - descending_counts.searchsorted(outlier_length * max(contrast.shape)))


def remove_border_texture(contrast: ContrastMap) -> ContrastMap:
    """Erase dense texture that surrounds a sheet, such as wood grain or woven cloth.

    Args:
        contrast: Shape (height, width).

    Returns:
        A contrast map of the same shape; `contrast` itself if there is no such texture.
    """
    height, width = contrast.shape
    cell_size = math.ceil(max(height, width) / _TEXTURE.grid_size)
    foreground = Image.fromarray((contrast > CONTRAST.max_noise).astype(np.float32))
    cell_densities = np.asarray(foreground.reduce(cell_size))
    is_textured = apply_closing(cell_densities > _TEXTURE.min_cell_density, _TEXTURE.window_size)
    is_border = np.ones_like(is_textured)
    is_border[1:-1, 1:-1] = False
    is_surrounded = is_textured[is_border].mean() >= _TEXTURE.min_border_fraction
    # Without a plain region, the texture is the paper's own, such as its squares.
    has_plain_region = (~is_textured).mean() >= _TEXTURE.min_plain_fraction
    if not (is_surrounded and has_plain_region):
        return contrast
    cell_mask = np.zeros_like(is_textured)
    for cells in find_connected_components(apply_opening(is_textured, _TEXTURE.window_size)):
        cell_mask[*cells.T] = is_border[*cells.T].any()
    pixel_mask = dilate_image(cell_mask, _TEXTURE.margin).repeat(cell_size, 0).repeat(cell_size, 1)
    return np.where(pixel_mask[:height, :width], np.uint8(0), contrast)


def _measure_polarity(channel: Image.Image) -> float:
    """Return a positive value if narrow features are mostly lighter than their surroundings."""
    thumbnail = channel.resize((_POLARITY.thumbnail_size,) * 2, Image.Resampling.BOX)
    grid = thumbnail.reduce(_POLARITY.grid_cell_size)
    grid = grid.filter(ImageFilter.MedianFilter(_POLARITY.median_size))
    background = np.asarray(grid.resize(thumbnail.size, Image.Resampling.BILINEAR), int)
    pixels = np.asarray(thumbnail)
    lighter = pixels - np.maximum(background, apply_opening(pixels, _POLARITY.window_size))
    darker = np.minimum(background, apply_closing(pixels, _POLARITY.window_size)) - pixels
    # In the third moment, a few strong strokes outweigh much faint noise.
    return float((lighter.clip(0) ** 3).sum() - (darker.clip(0) ** 3).sum())
