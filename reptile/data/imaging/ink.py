"""The basic preprocessing of a drawing: white strokes on black, centered and of one size.

FROZEN: fingerprints in stores and models are hashes of this module's output, so neither a
threshold nor an operation here may change it. Improvements belong in `segmentation`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from .morphology import apply_closing, get_border_pixels, measure_stroke_width

_GRAY_LEVELS = np.arange(256)


@dataclass(frozen=True)
class _NormalizationThresholds:
    outlier_mass: float = 0.003  # fraction of the foreground, on each side, that may be dust
    margin_scale: float = 1.25  # side of the output, in lengths of the drawing
    max_square_size: int = 1024  # pixels; a larger square is reduced before it is padded


@dataclass(frozen=True)
class _BackgroundThresholds:
    noise_floor: float = 0.2  # fraction of the stroke contrast; paper grain and JPEG ringing
    uniform_tolerance: int = 3  # gray levels around the background level
    border_tolerance: int = 32  # gray levels around the background level
    min_correctable_size: int = 64  # pixels; a smaller image gets no lighting correction
    lighting_grid_size: int = 32  # cells on each side
    lighting_median_size: int = 11  # cells


@dataclass(frozen=True)
class _IsolationThresholds:
    window_divisor: int = 6  # the closing window is the image's length over this
    margin_divisor: int = 50  # the margin around the drawing is the image's length over this
    min_margin: int = 2  # pixels
    stroke_contrast: float = 0.35  # fraction of the maximum contrast
    min_drawing_length: int = 8  # stroke widths
    max_background_range: float = 0.75  # fraction of the maximum contrast
    min_frame_width: float = 0.6  # stroke widths; a frame in this range is part of the drawing
    max_frame_width: float = 1.6  # stroke widths


_NORMALIZATION = _NormalizationThresholds()
_BACKGROUND = _BackgroundThresholds()
_ISOLATION = _IsolationThresholds()


def normalize_drawing(ink: Image.Image, size: int, *, crop: bool) -> NDArray[np.uint8]:
    """Center and resize an extracted drawing, and scale its strongest stroke to 255.

    Args:
        ink: Light strokes on black, in mode L, of any size.
        size: Side of the output, in pixels.
        crop: Whether to crop to the strokes. Otherwise the whole image is padded to a square.

    Returns:
        Shape (size, size, 1).
    """
    if ink.getbbox() is None:
        return np.zeros((size, size, 1), np.uint8)
    if crop:
        mass = np.asarray(ink)
        left, right = _find_extent(mass.sum(axis=0, dtype=np.uint32))
        top, bottom = _find_extent(mass.sum(axis=1, dtype=np.uint32))
    else:
        left = top = 0
        right, bottom = ink.size
    side = max(right - left, bottom - top) * (_NORMALIZATION.margin_scale if crop else 1)
    x = (left + right - side) / 2
    y = (top + bottom - side) / 2
    factor = int(side // _NORMALIZATION.max_square_size)
    if factor > 1:  # a long strip would be padded to a huge square
        ink = ink.reduce(factor)
        x /= factor
        y /= factor
        side /= factor
    # `Image.crop` pads with black but cuts at whole pixels; `box` supplies the fractions.
    crop_x = int(x // 1) - 1
    crop_y = int(y // 1) - 1
    crop_side = int(side) + 4
    square = ink.crop((crop_x, crop_y, crop_x + crop_side, crop_y + crop_side))
    box = (x - crop_x, y - crop_y, x - crop_x + side, y - crop_y + side)
    resized = np.asarray(square.resize((size, size), Image.Resampling.BILINEAR, box))
    # Thin strokes on a large page are faint after resizing.
    return np.asarray(resized * (255 / max(1, resized.max())) + 0.5, np.uint8)[..., None]


def extract_foreground(gray: Image.Image) -> Image.Image:
    """Separate dark or light strokes from a plain background.

    Args:
        gray: An image in mode L.

    Returns:
        An image of the same size in which the background is 0 and the strongest stroke is 255.
    """
    gray, contrast_table = compute_contrast_table(gray)
    contrast_table = (contrast_table - _BACKGROUND.noise_floor) / (1 - _BACKGROUND.noise_floor)
    return gray.point((255 * contrast_table.clip(0, 1) + 0.5).astype(np.uint8).tobytes())


def compute_contrast_table(gray: Image.Image) -> tuple[Image.Image, NDArray[np.float64]]:
    """Correct an image's lighting, and map its gray levels to contrast with the background.

    Args:
        gray: An image in mode L.

    Returns:
        The corrected image, and a lookup table of shape (256,) for it, in which the background
        is 0 and the strongest stroke is 1.
    """
    histogram, background_level = _estimate_background(gray)
    if min(gray.size) >= _BACKGROUND.min_correctable_size:
        is_uniform = _is_uniform_background(histogram, background_level)
        if not (is_uniform and _is_border_clear(gray, background_level)):
            gray = isolate_drawing(gray) or (gray if is_uniform else _remove_shading(gray))
            histogram, background_level = _estimate_background(gray)
    distance = _GRAY_LEVELS - background_level
    # In the third moment, a few strong strokes outweigh much faint noise.
    if histogram @ distance**3 < 0:
        distance = -distance
    max_distance = max(1, int(distance[histogram > 0].max()))
    return gray, distance / max_distance


def isolate_drawing(gray: Image.Image) -> Image.Image | None:
    """Remove what surrounds a drawing, such as a desk, a shadow, a frame or a title bar.

    Args:
        gray: An image in mode L.

    Returns:
        The drawing as light strokes on black, or None unless background surrounds it.
    """
    pixels = np.asarray(gray)
    window_size = max(gray.size) // _ISOLATION.window_divisor
    for dark_on_light in (pixels, 255 - pixels):
        background = apply_closing(dark_on_light, window_size)
        contrast = subtract_noise_level(background - dark_on_light)
        box = _find_drawing_box(contrast, background)
        if box is not None:
            isolated = np.zeros_like(contrast)
            isolated[box] = contrast[box]
            return Image.fromarray(isolated)
    return None


def subtract_noise_level(contrast: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Subtract the median of a contrast map, saturating at 0.

    Args:
        contrast: Shape (height, width); mostly background.

    Returns:
        An array of the same shape.
    """
    noise_level = np.uint8(np.median(contrast[::4, ::4]))
    return np.maximum(contrast, noise_level) - noise_level


def _estimate_background(gray: Image.Image) -> tuple[NDArray[np.int64], int]:
    """Return the histogram, and a median in which the border has a third of the weight."""
    pixels = np.asarray(gray)
    histogram = np.array(gray.histogram())
    border = get_border_pixels(pixels)
    weights = 2 * histogram / pixels.size + np.bincount(border, minlength=256) / border.size
    return histogram, int(weights.cumsum().searchsorted(1.5))  # the weights sum to 3


def _is_uniform_background(histogram: NDArray[np.int64], background_level: int) -> bool:
    lowest = max(0, background_level - _BACKGROUND.uniform_tolerance)
    highest = background_level + _BACKGROUND.uniform_tolerance
    return bool(histogram[lowest : highest + 1].sum() > histogram.sum() / 2)


def _is_border_clear(gray: Image.Image, background_level: int) -> bool:
    deviations = get_border_pixels(np.asarray(gray)).astype(int) - background_level
    return bool(abs(deviations).max() < _BACKGROUND.border_tolerance)


def _remove_shading(gray: Image.Image) -> Image.Image:
    """Subtract the lighting of a photographed page, estimated as a wide local median."""
    grid = gray.resize((_BACKGROUND.lighting_grid_size,) * 2, Image.Resampling.BOX)
    grid = grid.filter(ImageFilter.MedianFilter(_BACKGROUND.lighting_median_size))
    lighting = np.asarray(grid.resize(gray.size, Image.Resampling.BILINEAR), np.int16)
    return Image.fromarray(((np.asarray(gray) - lighting) // 2 + 128).astype(np.uint8))


def _find_drawing_box(
    contrast: NDArray[np.uint8], background: NDArray[np.uint8]
) -> tuple[slice, slice] | None:
    """Return the drawing's rows and columns, or None if `background` may include part of it."""
    height, width = contrast.shape
    max_contrast = int(contrast.max())
    strokes = contrast > _ISOLATION.stroke_contrast * max_contrast
    left, top, right, bottom = Image.fromarray(strokes).getbbox() or (0, 0, 0, 0)
    margin = max(_ISOLATION.min_margin, max(height, width) // _ISOLATION.margin_divisor)
    if min(left, top, width - right, height - bottom) < margin:
        return None
    box = np.s_[top - margin : bottom + margin, left - margin : right + margin]
    stroke_width = measure_stroke_width(strokes[box])
    # For example, the hole in a bold letter.
    is_blob = max(right - left, bottom - top) < _ISOLATION.min_drawing_length * stroke_width
    is_beside_solid = np.ptp(background[box]) > _ISOLATION.max_background_range * max_contrast
    frame = background < background[top, left] - max_contrast / 2
    if is_blob or is_beside_solid or _is_frame_part_of_drawing(frame, stroke_width):
        return None
    return box


def _is_frame_part_of_drawing(frame: NDArray[np.bool_], stroke_width: float) -> bool:
    """Detect the outer strokes of a tightly cropped 回, which only their width tells apart."""
    spans_image = frame[[0, -1]].any(1).all() or frame[:, [0, -1]].any(0).all()
    if not spans_image:
        return False
    relative_width = measure_stroke_width(frame) / stroke_width
    return _ISOLATION.min_frame_width < relative_width < _ISOLATION.max_frame_width


def _find_extent(mass: NDArray[np.uint32]) -> tuple[int, int]:
    """Return the half-open range of indices that holds all of `mass` but the outliers."""
    cumulative = mass.cumsum()
    total = cumulative[-1]
    outlier_mass = _NORMALIZATION.outlier_mass
    first, last = cumulative.searchsorted([outlier_mass * total, (1 - outlier_mass) * total])
    return int(first), int(last) + 1
