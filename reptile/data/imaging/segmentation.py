"""Segmentation of a drawing from a page with uneven lighting, ruled lines and stray marks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from .contrast import CONTRAST, measure_stroke_contrast, remove_border_texture, separate_background
from .line_removal import (
    ContrastMap,
    find_lines,
    measure_line_contrast,
    measure_off_line_fraction,
    remove_lines,
)
from .morphology import find_connected_components, measure_stroke_width


@dataclass(frozen=True)
class _ExtractionThresholds:
    min_margin: int = 2  # pixels around the drawing
    margin_divisor: int = 12  # the margin is the drawing's length over this
    noise_quantile: float = 0.998  # of the contrast outside the drawing
    min_noise_floor: float = 0.2  # fraction of the stroke contrast


@dataclass(frozen=True)
class _BlankPageThresholds:
    min_mark_length: float = 0.02  # image lengths of a one-pixel line
    max_solid_brightness: float = 0.3  # fraction of the brightest background
    min_solid_range: int = 64  # gray levels
    min_stroke_contrast: float = 1.3  # multiple of the ruled lines' contrast


@dataclass(frozen=True)
class _RuledPaperThresholds:
    min_line_count: int = 5
    min_residual_contrast: int = 2 * CONTRAST.min_foreground  # after the lines are removed
    min_off_line_fraction: float = 0.15  # of the strokes that remain
    max_fainter_contrast: float = 0.8  # multiple of the stroke contrast
    min_stronger_contrast: float = 1.2  # multiple of the stroke contrast
    min_indicator_count: int = 2  # of three


@dataclass(frozen=True)
class _ComponentThresholds:
    grid_size: int = 160  # cells along the image's length
    blur_radii: tuple[int, ...] = (0, 2, 4)  # pixels
    max_uncluttered_count: int = 8  # components
    max_distance: float = 0.7  # lengths of the drawing; the dot of an i is nearer
    min_near_mass: float = 0.004  # fraction of the main component's mass
    min_far_length: float = 0.3  # lengths of the drawing
    min_far_mass: float = 0.1  # fraction of the main component's mass


@dataclass(frozen=True)
class _LeakageThresholds:
    min_dark_contrast: float = 0.75  # fraction of the stroke contrast
    max_black_brightness: float = 0.25  # fraction of the paper's; a shadow is brighter
    min_drawing_length: int = 9  # stroke widths
    min_frame_width: float = 0.6  # stroke widths; a frame in this range is part of the drawing
    max_frame_width: float = 1.6  # stroke widths
    max_strip_width: int = 4  # stroke widths


_EXTRACTION = _ExtractionThresholds()
_BLANK_PAGE = _BlankPageThresholds()
_RULED_PAPER = _RuledPaperThresholds()
_COMPONENT = _ComponentThresholds()
_LEAKAGE = _LeakageThresholds()


@dataclass(frozen=True)
class ConnectedComponent:
    """The bounding box and the mass of connected strokes.

    Attributes:
        start: First row and column, shape (2,).
        end: One past the last row and column, shape (2,).
        mass: Sum of the squared contrast of its grid cells.
    """

    start: NDArray[np.int64]
    end: NDArray[np.int64]
    mass: float

    @property
    def length(self) -> int:
        """The longer side of the bounding box, in pixels."""
        return int((self.end - self.start).max())

    def measure_distance(self, other: "ConnectedComponent") -> float:
        """Return the Euclidean distance in pixels between this bounding box and `other`'s."""
        separation = np.maximum(self.start - other.end, other.start - self.end)
        return float(np.linalg.norm(separation.clip(0)))

    def merge_with(self, other: "ConnectedComponent") -> "ConnectedComponent":
        """Return the union of this component and `other`."""
        start = np.minimum(self.start, other.start)
        end = np.maximum(self.end, other.end)
        return ConnectedComponent(start, end, self.mass + other.mass)


@dataclass(frozen=True)
class Segmentation:
    """A drawing located on a page.

    Attributes:
        contrast: The page without its ruled lines, shape (height, width).
        stroke_contrast: The contrast of the drawing's strokes.
        box: The drawing's rows and columns.
    """

    contrast: ContrastMap
    stroke_contrast: float
    box: tuple[slice, ...]

    def render_foreground(self) -> Image.Image:
        """Return an image of the page's size with only the drawing, as light strokes on black."""
        # A pattern on the rest of the page, such as a grid of dots, is under the drawing too.
        outside = self.contrast.copy()
        outside[self.box] = 0
        noise_floor = np.quantile(outside, _EXTRACTION.noise_quantile) / self.stroke_contrast
        noise_floor = np.clip(noise_floor, _EXTRACTION.min_noise_floor, CONTRAST.stroke_fraction)
        relative_contrast = self.contrast[self.box] / self.stroke_contrast
        opacity = (relative_contrast - noise_floor) / (1 - noise_floor)
        foreground = np.zeros_like(self.contrast)
        foreground[self.box] = 255 * opacity.clip(0, 1)
        return Image.fromarray(foreground)


def segment_page(image: Image.Image, max_edge_points: int | None = None) -> Segmentation | None:
    """Locate the drawing on a page.

    Args:
        image: An image in mode L or RGB.
        max_edge_points: As in `find_lines`.

    Returns:
        The segmentation, or None unless there is a drawing with background all around it.
    """
    contrast, background = separate_background(image)
    contrast = _remove_ruled_lines(remove_border_texture(contrast), max_edge_points)
    stroke_contrast = measure_stroke_contrast(contrast)
    if stroke_contrast < CONTRAST.min_foreground:
        return None
    drawing = _locate_drawing(contrast)
    if drawing is None:
        return None
    margin = max(_EXTRACTION.min_margin, drawing.length // _EXTRACTION.margin_divisor)
    box = tuple(map(slice, (drawing.start - margin).clip(0), drawing.end + margin))
    segmentation = Segmentation(contrast, stroke_contrast, box)
    return None if _is_drawing_in_background(segmentation, background) else segmentation


def has_foreground(image: Image.Image) -> bool:
    """Test whether a page contains anything but ruled lines.

    Args:
        image: An image in mode L or RGB.

    Returns:
        False for an empty page, whether plain, ruled or squared.
    """
    contrast, background = separate_background(image)
    if measure_stroke_contrast(contrast, _BLANK_PAGE.min_mark_length) < CONTRAST.max_noise:
        return _contains_solid_shape(background)
    lines = find_lines(contrast, CONTRAST.min_foreground)
    has_many_lines = len(lines) >= _RULED_PAPER.min_line_count
    if not (has_many_lines and any(line.spans_image for line in lines)):
        return True
    residual = remove_lines(contrast, lines)
    stroke_contrast = measure_stroke_contrast(residual)
    if stroke_contrast <= CONTRAST.max_noise:
        return False
    line_contrast = measure_line_contrast(contrast, lines)
    is_stronger_than_lines = stroke_contrast > _BLANK_PAGE.min_stroke_contrast * line_contrast
    return is_stronger_than_lines or _locate_drawing(residual) is not None


def _contains_solid_shape(background: NDArray[np.uint8]) -> bool:
    """Detect a shape that is wider than the closing window, and so has no contrast."""
    is_dark = background.min() < _BLANK_PAGE.max_solid_brightness * background.max()
    return bool(is_dark and np.ptp(background) > _BLANK_PAGE.min_solid_range)


def _remove_ruled_lines(contrast: ContrastMap, max_edge_points: int | None) -> ContrastMap:
    """Remove straight lines if several indicators agree that they are not the drawing."""
    lines = find_lines(contrast, CONTRAST.min_foreground, max_edge_points)
    if not lines:
        return contrast
    residual = remove_lines(contrast, lines)
    stroke_contrast = measure_stroke_contrast(residual)
    # A drawing that consists of straight lines leaves only their edges and corners.
    if stroke_contrast < _RULED_PAPER.min_residual_contrast:
        return contrast
    min_contrast = CONTRAST.stroke_fraction * stroke_contrast
    off_line_fraction = measure_off_line_fraction(residual, lines, min_contrast)
    if off_line_fraction < _RULED_PAPER.min_off_line_fraction:
        return contrast
    has_many_lines = len(lines) >= _RULED_PAPER.min_line_count
    spans_image = any(line.spans_image for line in lines)
    relative_contrast = measure_line_contrast(contrast, lines) / stroke_contrast
    is_fainter = relative_contrast < _RULED_PAPER.max_fainter_contrast
    is_stronger = relative_contrast > _RULED_PAPER.min_stronger_contrast
    differs_from_strokes = is_fainter or (spans_image and is_stronger)
    indicator_count = sum([has_many_lines, spans_image, differs_from_strokes])
    return residual if indicator_count >= _RULED_PAPER.min_indicator_count else contrast


def _locate_drawing(contrast: ContrastMap) -> ConnectedComponent | None:
    """Return the drawing's merged components, or None if they reach the image's border."""
    best_drawing = None
    min_component_count = contrast.size
    # Blurring suppresses what is thinner than the strokes; it increases only while clutter remains.
    for blur_radius in _COMPONENT.blur_radii:
        blurred = Image.fromarray(contrast).filter(ImageFilter.BoxBlur(blur_radius))
        components = _find_stroke_components(np.asarray(blurred))
        drawing = _merge_drawing_components(components)
        is_inside_image = (drawing.start > 0).all() and (drawing.end < contrast.shape).all()
        if is_inside_image and len(components) < min_component_count:
            best_drawing = drawing
            min_component_count = len(components)
        if len(components) <= _COMPONENT.max_uncluttered_count:
            break
    return best_drawing


def _find_stroke_components(contrast: ContrastMap) -> list[ConnectedComponent]:
    cell_size = math.ceil(max(contrast.shape) / _COMPONENT.grid_size)
    is_stroke = contrast > CONTRAST.stroke_fraction * measure_stroke_contrast(contrast)
    strokes = np.where(is_stroke, contrast, 0).astype(np.float32)
    cell_masses = np.asarray(Image.fromarray(strokes).reduce(cell_size)) ** 2
    return [
        ConnectedComponent(
            start=cells.min(0) * cell_size,
            end=(cells.max(0) + 1) * cell_size,
            mass=float(cell_masses[*cells.T].sum()),
        )
        for cells in find_connected_components(cell_masses > 0)
    ]


def _merge_drawing_components(components: list[ConnectedComponent]) -> ConnectedComponent:
    """Merge the main component with all others except small ones that are far from it."""
    main_component = max(components, key=lambda component: component.mass * component.length)
    drawing = main_component
    for component in sorted(components, key=main_component.measure_distance):
        if _is_part_of_drawing(component, drawing, main_component.mass):
            drawing = drawing.merge_with(component)
    return drawing


def _is_part_of_drawing(
    component: ConnectedComponent, drawing: ConnectedComponent, main_mass: float
) -> bool:
    is_long = component.length > _COMPONENT.min_far_length * drawing.length
    if is_long and component.mass > _COMPONENT.min_far_mass * main_mass:
        return True
    is_near = component.measure_distance(drawing) < _COMPONENT.max_distance * drawing.length
    return is_near and component.mass > _COMPONENT.min_near_mass * main_mass


def _is_drawing_in_background(segmentation: Segmentation, background: NDArray[np.uint8]) -> bool:
    """Test whether `background` includes a solid part of the drawing, or strokes on the border."""
    box = segmentation.box
    stroke_contrast = segmentation.stroke_contrast
    paper_level = int(background[box].max())
    is_dark = background < paper_level * (1 - _LEAKAGE.min_dark_contrast * stroke_contrast / 255)
    if not is_dark.any():
        return False
    is_black = background < _LEAKAGE.max_black_brightness * paper_level
    strokes = segmentation.contrast[box] > CONTRAST.stroke_fraction * stroke_contrast
    stroke_width = measure_stroke_width(strokes)
    # For example, the hole in a bold letter.
    is_blob = is_black.any() and max(strokes.shape) < _LEAKAGE.min_drawing_length * stroke_width
    # A shadow enters from outside the image.
    touches_border = is_dark[[0, -1]].any() or is_dark[:, [0, -1]].any()
    has_solid_part = is_black[box].any() or (is_dark[box].any() and not touches_border)
    return bool(is_blob or has_solid_part or _resembles_strokes(is_dark, stroke_width))


def _resembles_strokes(mask: NDArray[np.bool_], stroke_width: float) -> bool:
    """Tell the outer strokes of a tightly cropped 回 from a frame or a scanner's edge."""
    relative_width = measure_stroke_width(mask) / stroke_width
    has_stroke_width = _LEAKAGE.min_frame_width < relative_width < _LEAKAGE.max_frame_width
    strip_width = min(mask.any(0).sum(), mask.any(1).sum())
    is_single_strip = strip_width < _LEAKAGE.max_strip_width * stroke_width
    return has_stroke_width and not is_single_strip
