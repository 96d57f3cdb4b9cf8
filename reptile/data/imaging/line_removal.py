"""Detection and removal of the printed lines of ruled and squared paper."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .morphology import apply_opening, dilate_image

# Shape (height, width): the fraction of the light that the foreground absorbs, scaled to 255.
ContrastMap: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True)
class _HoughThresholds:
    angle_count: int = 540  # over half a turn
    bin_width: int = 3  # pixels between parallel candidate lines
    max_edge_points: int = 4000  # pixels sampled to vote
    min_votes: int = 6  # edge points
    fit_tolerances: tuple[int, ...] = (4, 3)  # pixels from the line, in each least-squares pass
    min_fit_points: int = 3  # edge points
    inlier_distance: int = 4  # pixels; nearer edge points do not vote again
    max_lines: int = 250
    max_consecutive_rejections: int = 24  # candidate lines


@dataclass(frozen=True)
class _LineThresholds:
    min_half_width: int = 3  # pixels
    half_width_divisor: int = 250  # the half-width is the image's length over this
    extent_quantiles: tuple[float, float] = (0.002, 0.998)  # of the edge points' coordinates
    extent_margin: int = 2  # pixels
    min_length: float = 0.125  # fraction of the image's shorter side
    min_extent_coverage: float = 0.7  # fraction of the line within the foreground's extent
    min_image_coverage: float = 0.9  # fraction of the line, for it to span the image
    center_tolerance: int = 2  # pixels; a line may be fitted to the edge of a stroke


@dataclass(frozen=True)
class _RemovalThresholds:
    sample_spacing: float = 0.5  # pixels across the line
    profile_quantile: float = 0.6  # of the contrast along the line
    profile_tolerance: int = 2  # samples; a printed line deviates by a pixel
    min_profile_contrast: float = 0.25  # fraction of the profile's peak
    min_stroke_contrast: float = 1.4  # multiple of the profile's peak


_HOUGH = _HoughThresholds()
_LINE = _LineThresholds()
_REMOVAL = _RemovalThresholds()
_ANGLES = np.linspace(0, np.pi, _HOUGH.angle_count, endpoint=False)


@dataclass(frozen=True)
class RuledLine:
    """A thin straight line.

    Attributes:
        points: Rows and columns at intervals of one pixel, shape (length, 2).
        normal: Unit normal, shape (2,).
        spans_image: Whether the line is visible from one border of the image to the other.
    """

    points: NDArray[np.float64]
    normal: NDArray[np.float64]
    spans_image: bool


def find_lines(
    contrast: ContrastMap, min_contrast: int, max_edge_points: int | None = None
) -> list[RuledLine]:
    """Find the thin straight lines that cross most of the foreground, by Hough transform.

    Args:
        contrast: Shape (height, width).
        min_contrast: Contrast up to which a pixel is background.
        max_edge_points: Number of pixels that vote, which sets the time. Default: enough for
            a noisy page.

    Returns:
        The lines, in descending order of votes.
    """
    wide_features = apply_opening(contrast, 2 * _compute_half_width(contrast) + 1)
    thin_pixels = np.argwhere(contrast - wide_features > min_contrast)
    if len(thin_pixels) < min(contrast.shape):
        return []
    extent_start, extent_end = np.quantile(thin_pixels, _LINE.extent_quantiles, axis=0)
    extent_start -= _LINE.extent_margin
    extent_end += _LINE.extent_margin
    edge_point_count = max_edge_points or _HOUGH.max_edge_points
    edge_points = np.random.default_rng(0).permutation(thin_pixels)[:edge_point_count]
    foreground = dilate_image(contrast > min_contrast, 1)
    min_length = _LINE.min_length * min(contrast.shape)

    lines: list[RuledLine] = []
    rejection_count = 0
    for center, normal in _generate_candidates(edge_points, max_distance=sum(contrast.shape)):
        points = _trace_line(center, normal, contrast.shape)
        is_foreground = _sample_pixels(foreground, points)
        is_in_extent = ((points >= extent_start) & (points <= extent_end)).all(1)
        is_long = is_in_extent.sum() > min_length
        if is_long and is_foreground[is_in_extent].mean() > _LINE.min_extent_coverage:
            spans_image = bool(is_foreground.mean() > _LINE.min_image_coverage)
            lines.append(RuledLine(points, normal, spans_image))
            rejection_count = 0
        else:
            rejection_count += 1
        if len(lines) == _HOUGH.max_lines or rejection_count == _HOUGH.max_consecutive_rejections:
            break
    return lines


def remove_lines(contrast: ContrastMap, lines: list[RuledLine]) -> ContrastMap:
    """Erase each line's typical cross-section, and keep the strokes that cross it.

    Args:
        contrast: Shape (height, width).
        lines: The lines to erase.

    Returns:
        A new contrast map of the same shape.
    """
    radius = _compute_half_width(contrast) + 1
    offsets = np.arange(-radius, radius + _REMOVAL.sample_spacing, _REMOVAL.sample_spacing)
    cleaned = contrast.copy()
    for line in lines:
        band = line.points + offsets[:, None, None] * line.normal  # (offsets, length, 2)
        samples = _sample_pixels(contrast, band)  # (offsets, length)
        profile = np.quantile(samples, _REMOVAL.profile_quantile, axis=1, method="lower")
        profile = dilate_image(profile[:, None], _REMOVAL.profile_tolerance).astype(int)
        peak = profile.max()
        line_offsets = np.flatnonzero(profile > _REMOVAL.min_profile_contrast * peak)
        if len(line_offsets) == 0:
            continue
        samples = samples[line_offsets]
        # A crossing stroke is present on both sides of the line.
        crossing_contrast = np.minimum(samples[0], samples[-1])
        is_stroke = samples > _REMOVAL.min_stroke_contrast * peak
        retained = np.where(is_stroke, samples, np.minimum(samples, crossing_contrast))
        np.minimum.at(cleaned, _round_to_indices(band[line_offsets], contrast.shape), retained)
    return cleaned


def measure_line_contrast(contrast: ContrastMap, lines: list[RuledLine]) -> float:
    """Measure the median contrast along the centers of some lines.

    Args:
        contrast: Shape (height, width).
        lines: At least one line.

    Returns:
        The contrast, from 0 to 255.
    """
    dilated = dilate_image(contrast, _LINE.center_tolerance)
    points = np.concatenate([line.points for line in lines])
    return float(np.median(_sample_pixels(dilated, points)))


def measure_off_line_fraction(
    contrast: ContrastMap, lines: list[RuledLine], min_contrast: float
) -> float:
    """Measure how much of the foreground lies on none of some lines.

    Args:
        contrast: Shape (height, width).
        lines: At least one line.
        min_contrast: Contrast up to which a pixel is background.

    Returns:
        The fraction of the foreground pixels; 0 if there are none.
    """
    points = np.concatenate([line.points for line in lines])
    line_mask = np.zeros(contrast.shape, bool)
    line_mask[_round_to_indices(points, contrast.shape)] = True
    line_mask = dilate_image(line_mask, _compute_half_width(contrast))
    foreground = contrast > min_contrast
    return int((foreground & ~line_mask).sum()) / max(1, int(foreground.sum()))


def _generate_candidates(
    edge_points: NDArray[np.int64], max_distance: int
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
    """Yield a point and the normal of the line with most votes, then withdraw its votes."""
    normals = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
    # Not a matrix product, after which BLAS threads would spin for longer than this function runs.
    distances = edge_points[:, :1] * normals[:, 0] + edge_points[:, 1:] * normals[:, 1]
    # (edge points, angles): the accumulator cell of the line through each point at each angle
    distance_bins = ((distances + max_distance) / _HOUGH.bin_width).astype(int)
    accumulator_indices = distance_bins * _HOUGH.angle_count + np.arange(_HOUGH.angle_count)
    accumulator = np.bincount(accumulator_indices.ravel())
    while True:
        peak_index = int(accumulator.argmax())
        if accumulator[peak_index] < _HOUGH.min_votes:
            return
        distance_bin, angle_index = divmod(peak_index, _HOUGH.angle_count)
        normal = normals[angle_index]
        center = normal * (_HOUGH.bin_width * (distance_bin + 0.5) - max_distance)
        for tolerance in _HOUGH.fit_tolerances:
            center, normal = _fit_line(edge_points, center, normal, tolerance)
        yield center, normal

        is_used = abs((edge_points - center) @ normal) < _HOUGH.inlier_distance
        is_used |= accumulator_indices[:, angle_index] == peak_index
        np.subtract.at(accumulator, accumulator_indices[is_used].ravel(), 1)
        edge_points = edge_points[~is_used]
        accumulator_indices = accumulator_indices[~is_used]


def _fit_line(
    points: NDArray[np.int64],
    center: NDArray[np.float64],
    normal: NDArray[np.float64],
    tolerance: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Refine a line by total least squares on the points within `tolerance` pixels of it."""
    inliers = points[abs((points - center) @ normal) < tolerance]
    if len(inliers) < _HOUGH.min_fit_points:
        return center, normal
    _, eigenvectors = np.linalg.eigh(np.cov(inliers.T))
    return inliers.mean(0), eigenvectors[:, 0]


def _trace_line(
    center: NDArray[np.float64], normal: NDArray[np.float64], shape: tuple[int, ...]
) -> NDArray[np.float64]:
    """Return the (length, 2) points of a line that lie in an image, one pixel apart."""
    max_distance = sum(shape)
    points = center + np.arange(-max_distance, max_distance)[:, None] * (normal[1], -normal[0])
    is_in_image = ((points >= 0) & (points <= np.array(shape) - 1)).all(1)
    return np.asarray(points[is_in_image])


def _compute_half_width(contrast: ContrastMap) -> int:
    return max(_LINE.min_half_width, max(contrast.shape) // _LINE.half_width_divisor)


def _round_to_indices(
    points: NDArray[np.float64], shape: tuple[int, ...]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    indices = points.round().astype(int).clip(0, np.array(shape) - 1)
    return indices[..., 0], indices[..., 1]


def _sample_pixels(pixels: NDArray[np.uint8], points: NDArray[np.float64]) -> NDArray[np.uint8]:
    return pixels[_round_to_indices(points, pixels.shape)]
