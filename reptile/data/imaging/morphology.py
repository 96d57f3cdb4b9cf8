"""Morphological operations and measurements on 2-D arrays, in NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEIGHBOR_OFFSETS = (-1, 0, 1)


def apply_closing(values: NDArray[Any], window_size: int) -> NDArray[Any]:
    """Remove dark features that are narrower than the window and do not lie along the border.

    Args:
        values: Shape (height, width).
        window_size: Side of the square structuring element, in pixels.

    Returns:
        An array of the same shape and dtype.
    """
    padded = np.pad(values, window_size - 1, "edge")
    dilated = _reduce_windows(np.maximum, padded, window_size)
    return _reduce_windows(np.minimum, dilated, window_size)


def apply_opening(values: NDArray[Any], window_size: int) -> NDArray[Any]:
    """Remove light features that are narrower than the window and do not lie along the border.

    Args:
        values: Shape (height, width).
        window_size: Side of the square structuring element, in pixels.

    Returns:
        An array of the same shape and dtype.
    """
    padded = np.pad(values, window_size - 1, "edge")
    eroded = _reduce_windows(np.minimum, padded, window_size)
    return _reduce_windows(np.maximum, eroded, window_size)


def dilate_image(values: NDArray[Any], radius: int) -> NDArray[Any]:
    """Replace each value by the maximum of its square neighborhood.

    Args:
        values: Shape (height, width).
        radius: Half the side of the neighborhood, in pixels.

    Returns:
        An array of the same shape and dtype.
    """
    return _reduce_windows(np.maximum, np.pad(values, radius, "edge"), 2 * radius + 1)


def measure_stroke_width(mask: NDArray[np.bool_]) -> float:
    """Estimate the width of the strokes in a mask, as twice its area over its perimeter.

    Args:
        mask: Shape (height, width).

    Returns:
        The width in pixels; 0 for an empty mask.
    """
    padded = np.pad(mask, 1)
    perimeter = sum(np.count_nonzero(np.diff(padded, axis=axis)) for axis in (0, 1))
    return float(2 * np.count_nonzero(mask) / max(1, perimeter))


def get_border_pixels(pixels: NDArray[Any]) -> NDArray[Any]:
    """Concatenate the first and last rows and columns of an image.

    Args:
        pixels: Shape (height, width, ...).

    Returns:
        Shape (2 * height + 2 * width, ...).
    """
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def find_connected_components(mask: NDArray[np.bool_]) -> list[NDArray[np.int64]]:
    """Find the 8-connected components of a small mask, by breadth-first search.

    Args:
        mask: Shape (height, width).

    Returns:
        For each component, the row and column of its cells, shape (cells, 2).
    """
    unvisited = {(row, column) for row, column in np.argwhere(mask).tolist()}
    components = []
    while unvisited:
        queue = [unvisited.pop()]
        for row, column in queue:  # the loop appends to the queue
            neighbors = unvisited & {
                (row + row_offset, column + column_offset)
                for row_offset in _NEIGHBOR_OFFSETS
                for column_offset in _NEIGHBOR_OFFSETS
            }
            unvisited -= neighbors
            queue += neighbors
        components.append(np.array(queue))
    return components


def _reduce_windows(operation: np.ufunc, values: NDArray[Any], window_size: int) -> NDArray[Any]:
    """Return the minimum or maximum of each full square window, in O(log window_size) passes."""
    for _ in range(2):  # rows, then columns
        span = 1
        while span < window_size:
            shift = min(span, window_size - span)
            values = operation(values[:-shift], values[shift:])
            span += shift
        values = values.T
    return values
