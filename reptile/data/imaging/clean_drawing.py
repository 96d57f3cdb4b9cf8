"""Fast paths for large digital drawings, which have no noise and no uneven lighting."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from PIL import Image, ImageChops

from .contrast import measure_stroke_contrast
from .ink import extract_foreground
from .line_removal import ContrastMap
from .morphology import dilate_image, get_border_pixels
from .segmentation import segment_page


@dataclass(frozen=True)
class _CleanDrawingThresholds:
    min_image_length: int = 800  # pixels on the longer side
    min_thumbnail_length: int = 300  # pixels on the longer side
    min_thumbnail_width: int = 128  # pixels on the shorter side
    sample_size: int = 32  # pixels on each side of the grid that is searched for the background
    min_background_fraction: float = 0.5  # of the samples, which have exactly one color
    max_border_transitions: int = 2  # one stroke may reach the border; a ruled line makes four
    min_stroke_contrast: int = 48  # gray levels, in the thumbnail
    max_drawing_extent: float = 0.85  # fraction of each side; a ruled line spans more
    visible_contrast: float = 0.2  # fraction of the maximum; `extract_foreground` drops the rest
    stroke_margin: int = 2  # pixels of the thumbnail
    max_edge_points: int = 500  # pixels that vote for lines; without noise, few are needed


_CLEAN = _CleanDrawingThresholds()


@dataclass(frozen=True)
class CleanThumbnail:
    """A reduced copy of a large image that has distinct marks on a background of one color.

    Attributes:
        image: The thumbnail, in mode L if it has no color.
        background_color: A pixel value in the mode of `image`.
        contrast: Each pixel's difference from the background, shape (height, width).
    """

    image: Image.Image
    background_color: Any
    contrast: ContrastMap

    @property
    def has_wide_margins(self) -> bool:
        """Whether the marks are too compact to be the lines of a ruled page."""
        left, top, right, bottom = Image.fromarray(self.contrast).getbbox() or (0, 0, 0, 0)
        extent = max((right - left) / self.image.width, (bottom - top) / self.image.height)
        return extent < _CLEAN.max_drawing_extent


def make_clean_thumbnail(image: Image.Image) -> CleanThumbnail | None:
    """Reduce a large clean image by an integer factor.

    Args:
        image: An image in mode L or RGB.

    Returns:
        The thumbnail; or None if the image is small, faint, noisy, unevenly lit or ruled.
    """
    factor = min(
        max(image.size) // _CLEAN.min_thumbnail_length,
        min(image.size) // _CLEAN.min_thumbnail_width,
    )
    if factor < 2 or max(image.size) < _CLEAN.min_image_length:
        return None
    sample_count = _CLEAN.sample_size**2
    samples = image.resize((_CLEAN.sample_size, _CLEAN.sample_size), Image.Resampling.NEAREST)
    color_counts: Any = samples.getcolors(sample_count)
    background_count, background_color = max(color_counts)
    if background_count <= _CLEAN.min_background_fraction * sample_count:
        return None
    thumbnail = image.reduce(factor)
    if thumbnail.mode == "RGB":
        red, green, blue = thumbnail.split()
        if red == green == blue:
            thumbnail = red
            background_color = background_color[0]
    contrast = np.asarray(_subtract_color(thumbnail, background_color))
    border_transitions = np.count_nonzero(np.diff(get_border_pixels(contrast) > 0))
    is_faint = measure_stroke_contrast(contrast) < _CLEAN.min_stroke_contrast
    if is_faint or border_transitions > _CLEAN.max_border_transitions:
        return None
    return CleanThumbnail(thumbnail, background_color, contrast)


def extract_clean_drawing(image: Image.Image) -> Image.Image | None:
    """Extract a large clean drawing, if segmenting its thumbnail finds nothing to remove.

    Args:
        image: An image in mode L or RGB.

    Returns:
        Light strokes on black at the size of `image`, or None if it needs full segmentation.
    """
    thumbnail = make_clean_thumbnail(image)
    if thumbnail is None:
        return None
    segmentation = segment_page(thumbnail.image, _CLEAN.max_edge_points)
    if segmentation is None:
        return extract_foreground(image.convert("L"))
    retained = dilate_image(np.asarray(segmentation.render_foreground()), _CLEAN.stroke_margin)
    is_visible = thumbnail.contrast > _CLEAN.visible_contrast * thumbnail.contrast.max()
    if not retained[is_visible].all():
        return None
    if image.mode != thumbnail.image.mode:
        image = image.convert(thumbnail.image.mode)
    return extract_foreground(_subtract_color(image, thumbnail.background_color))


def _subtract_color(image: Image.Image, color: Any) -> Image.Image:
    """Return each pixel's largest absolute difference from `color` in any channel, in mode L."""
    levels = np.arange(256)
    differences = [
        channel.point(abs(levels - level).astype(np.uint8).tobytes())
        for channel, level in zip(image.split(), np.atleast_1d(color), strict=True)
    ]
    return reduce(ImageChops.lighter, differences)
