"""Detection of an image's type: drawing, photo or blank."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from .clean_drawing import make_clean_thumbnail
from .contrast import CONTRAST
from .ink import compute_contrast_table
from .morphology import apply_closing, apply_opening, dilate_image, get_border_pixels
from .segmentation import has_foreground, segment_page
from .transforms import may_be_page

ANALYSIS_SIZE = 400  # pixels; enough to tell a stroke from a ruled line


@dataclass(frozen=True)
class _TypeThresholds:
    """Limits on the fields of `ImageStatistics`, in their units."""

    max_drawing_noise: float = 0.07
    max_drawing_shading: float = 0.08
    max_drawing_solid: float = 0.15
    min_photo_noise: float = 0.12
    min_photo_shading: float = 0.2
    min_photo_solid: float = 0.15
    min_photo_solid_std: float = 0.05


@dataclass(frozen=True)
class _StatisticsThresholds:
    foreground_contrast: float = 0.15  # fraction of the stroke contrast
    solid_contrast: float = 0.3  # fraction of the stroke contrast
    stroke_margin_divisor: int = 40  # a stroke's margin is the drawing's length over this
    min_stroke_margin: int = 2  # pixels
    solid_width_divisor: int = 3  # a solid is wider than the drawing's length over this
    min_solid_width: int = 5  # pixels
    solid_margin: int = 2  # pixels
    image_noise_quantile: float = 0.25  # of all pixels
    background_noise_quantile: float = 0.9  # of the pixels away from strokes


@dataclass(frozen=True)
class _BackgroundThresholds:
    plain_border_quantile: float = 0.9  # of the border's deviations from its median
    max_plain_deviation: int = 3  # gray levels
    grid_size: int = 32  # cells on each side
    flat_window_size: int = 5  # cells
    max_flat_range: int = 15  # gray levels
    min_flat_fraction: float = 0.2  # of the cells
    min_bilevel_range: int = 64  # gray levels between the two colors


@dataclass(frozen=True)
class _BlankThresholds:
    thumbnail_width: int = 100  # pixels on the shorter side
    fine_blur_divisor: int = 100  # the blur radius is the shorter side over this
    coarse_blur_divisor: int = 8  # likewise
    max_relative_detail: float = 0.035  # fraction of the maximum brightness
    max_absolute_detail: int = 1  # gray levels


_TYPE = _TypeThresholds()
_STATISTICS = _StatisticsThresholds()
_BACKGROUND = _BackgroundThresholds()
_BLANK = _BlankThresholds()


@dataclass(frozen=True)
class ImageStatistics:
    """How an image differs from strokes on a plain background. A clean drawing has all zeros.

    Attributes:
        noise_level: Contrast between the strokes, as a fraction of the strokes' contrast.
        shading_fraction: Fraction of the foreground that is neither a stroke nor beside one.
        solid_fraction: Fraction of the foreground that is too wide for a stroke.
        solid_std: Standard deviation of the contrast in wide regions, which ink fills evenly.
    """

    noise_level: float = 0.0
    shading_fraction: float = 0.0
    solid_fraction: float = 0.0
    solid_std: float = 0.0

    @property
    def is_drawing(self) -> bool:
        """Whether the image is clearly a drawing."""
        return (
            self.noise_level < _TYPE.max_drawing_noise
            and self.shading_fraction < _TYPE.max_drawing_shading
            and self.solid_fraction < _TYPE.max_drawing_solid
        )

    @property
    def is_photo(self) -> bool:
        """Whether the image is clearly a photo. A few images are neither this nor a drawing."""
        has_textured_solid = (
            self.solid_fraction > _TYPE.min_photo_solid
            and self.solid_std > _TYPE.min_photo_solid_std
        )
        return (
            self.noise_level > _TYPE.min_photo_noise
            or self.shading_fraction > _TYPE.min_photo_shading
            or has_textured_solid
        )


def compute_image_statistics(image: Image.Image) -> ImageStatistics:
    """Compute the statistics that tell a drawing from a photo.

    Args:
        image: The result of `decode_image`.

    Returns:
        The statistics of the image at no more than `ANALYSIS_SIZE`.
    """
    thumbnail = make_clean_thumbnail(image)
    if thumbnail is not None:
        statistics = _measure_statistics(thumbnail.image)
        if statistics.is_drawing:  # otherwise the thumbnail may have blurred lines into shading
            return statistics
    return _measure_statistics(image)


def is_blank_image(image: Image.Image, kind: str) -> bool:
    """Test whether an image contains only smooth lighting and noise.

    Args:
        image: The result of `decode_image`.
        kind: "ink" or "photo". For "ink", an empty ruled page is blank too.

    Returns:
        Whether the image is blank.
    """
    thumbnail = make_clean_thumbnail(image)
    if thumbnail is not None and thumbnail.has_wide_margins:
        return False
    image = _reduce_to_analysis_size(image)
    if _is_bilevel(image):
        return False
    if kind == "ink" and may_be_page(image):
        return not has_foreground(image)
    image = image.reduce(max(1, min(image.size) // _BLANK.thumbnail_width))
    fine = image.filter(ImageFilter.BoxBlur(min(image.size) / _BLANK.fine_blur_divisor))
    coarse = image.filter(ImageFilter.BoxBlur(min(image.size) / _BLANK.coarse_blur_divisor))
    detail = np.asarray(ImageChops.difference(fine, coarse)).max()
    # The limit is relative, because an underexposed photo has little brightness and little detail.
    max_detail = _BLANK.max_relative_detail * np.asarray(fine).max()
    return bool(detail <= max(_BLANK.max_absolute_detail, max_detail))


def is_invalid_query(image: Image.Image, kind: str, *, reject_photos: bool) -> bool:
    """Test whether a query must be rejected, whatever the network's output.

    Args:
        image: The result of `decode_image`.
        kind: "ink" or "photo".
        reject_photos: Whether a photo is invalid, as it is when all classes are drawings.

    Returns:
        Whether the image is blank or a rejected photo.
    """
    if is_blank_image(image, kind):
        return True
    return reject_photos and compute_image_statistics(image).is_photo


def _measure_statistics(image: Image.Image) -> ImageStatistics:
    image = _reduce_to_analysis_size(image)
    if _is_bilevel(image):
        return ImageStatistics()
    contrast = _compute_relative_contrast(image)
    strokes = contrast > CONTRAST.stroke_fraction
    left, top, right, bottom = Image.fromarray(strokes).getbbox() or (0, 0, 1, 1)
    drawing_length = max(right - left, bottom - top)

    margin = max(_STATISTICS.min_stroke_margin, drawing_length // _STATISTICS.stroke_margin_divisor)
    background = contrast[~dilate_image(strokes, margin)]
    noise_level = np.quantile(contrast, _STATISTICS.image_noise_quantile)
    if background.size:
        background_noise = np.quantile(background, _STATISTICS.background_noise_quantile)
        noise_level = max(noise_level, background_noise)

    width = max(_STATISTICS.min_solid_width, drawing_length // _STATISTICS.solid_width_divisor)
    solid = apply_opening(np.pad(contrast > _STATISTICS.solid_contrast, 1), width)
    solid_interior = ~dilate_image(~solid[1:-1, 1:-1], _STATISTICS.solid_margin)

    foreground_area = max(1, int(np.count_nonzero(contrast > _STATISTICS.foreground_contrast)))
    shading_area = int(np.count_nonzero(background > _STATISTICS.foreground_contrast))
    return ImageStatistics(
        noise_level=float(noise_level),
        shading_fraction=shading_area / foreground_area,
        solid_fraction=int(np.count_nonzero(solid)) / foreground_area,
        solid_std=float(contrast[solid_interior].std()) if solid_interior.any() else 0.0,
    )


def _compute_relative_contrast(image: Image.Image) -> NDArray[np.float64]:
    """Return each pixel's contrast, shape (height, width): 0 is background and 1 is a stroke."""
    pixels = np.atleast_3d(np.asarray(image, np.int16))
    border = get_border_pixels(pixels)
    background_color = np.median(border, 0)
    deviation = np.quantile(abs(border - background_color), _BACKGROUND.plain_border_quantile)
    if deviation <= _BACKGROUND.max_plain_deviation:  # for example, a product photo on white
        difference = pixels - background_color
        # Strokes are either darker or lighter than the background; glare has the other sign.
        sign = 1 if difference.max() > -difference.min() else -1
        # A reduction over a short last axis is slow, so the channels are compared in turn.
        distance = reduce(np.maximum, np.moveaxis(sign * difference, 2, 0)).clip(0)
        return np.asarray(distance / max(1, distance.max()))
    # Searching a busy scene for ruled lines is slow, so it is ruled out first.
    if may_be_page(image) and _has_flat_region(image):
        segmentation = segment_page(image)
        if segmentation is not None:
            return segmentation.contrast[segmentation.box] / segmentation.stroke_contrast
    gray, contrast_table = compute_contrast_table(image.convert("L"))
    return np.asarray(abs(contrast_table[np.asarray(gray)]))


def _has_flat_region(image: Image.Image) -> bool:
    grid_shape = (_BACKGROUND.grid_size, _BACKGROUND.grid_size)
    grid = np.asarray(image.convert("L").resize(grid_shape, Image.Resampling.BOX))
    window_size = _BACKGROUND.flat_window_size
    local_range = apply_closing(grid, window_size) - apply_opening(grid, window_size)
    flat_range = np.quantile(local_range, _BACKGROUND.min_flat_fraction)
    return bool(flat_range < _BACKGROUND.max_flat_range)


def _reduce_to_analysis_size(image: Image.Image) -> Image.Image:
    if max(image.size) > ANALYSIS_SIZE:
        image = image.copy()
        image.thumbnail((ANALYSIS_SIZE, ANALYSIS_SIZE))
    return image


def _is_bilevel(image: Image.Image) -> bool:
    """Detect a clean scan or a mask, which is common and needs no further analysis."""
    colors = [color for _, color in image.getcolors(2) or []]
    return len(colors) == 2 and bool(np.ptp(colors, axis=0).max() > _BACKGROUND.min_bilevel_range)
