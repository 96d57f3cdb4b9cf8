"""3×3 convolution by Winograd's minimal filtering (Toom and Cook; Lavin and Gray, 2016).

A filter of 3 taps gives m outputs from m + 2 multiplications instead of 3m. The image and the
kernel are evaluated at m + 2 points, multiplied there, and interpolated back. A 6×6 tile takes 64
multiplications for each pair of channels, where direct convolution takes 324. Every step is a
matrix product, so the gradients save as much.
"""

import math
from typing import NamedTuple

import numpy as np

from reptile.backend.runtime import tf
from reptile.system.arrays import Float64Array

# Infinity is the last point. More points would lose too much of float32's precision.
_FINITE_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_MAX_TILE_SIZE = len(_FINITE_POINTS) - 1


class WinogradTransforms(NamedTuple):
    """The transforms along one axis of an image that is divided into tiles."""

    input_transform: Float64Array  # (points × tiles, size)
    kernel_transform: Float64Array  # (points, 3)
    output_transform: Float64Array  # (size, points × tiles)


def convolve_winograd(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolve with stride 1 and "same" padding.

    Args:
        images: float32, shape (batch, size, size, channels).
        kernel: float32, shape (3, 3, channels, filters).

    Returns:
        Shape (batch, size, size, filters).
    """
    _, size, _, channel_count = images.shape
    filter_count = kernel.shape[-1]
    transforms = _create_transforms(size)
    point_count = len(transforms.kernel_transform)
    tile_count = len(transforms.input_transform) // point_count

    # With pixels outermost, each transform is a product with long rows.
    values = _transform_both_axes(transforms.input_transform, tf.transpose(images, (1, 2, 0, 3)))
    values = tf.reshape(values, (point_count, tile_count, point_count, -1, channel_count))
    kernel_transform = np.kron(transforms.kernel_transform, transforms.kernel_transform)
    weights = tf.constant(kernel_transform, tf.float32) @ tf.reshape(kernel, (9, -1))
    weights = tf.reshape(weights, (point_count, 1, point_count, channel_count, filter_count))
    outputs = _transform_both_axes(transforms.output_transform, values @ weights)
    return tf.transpose(tf.reshape(outputs, (size, size, -1, filter_count)), (2, 0, 1, 3))


def _create_transforms(size: int) -> WinogradTransforms:
    tile_count = math.ceil(size / _MAX_TILE_SIZE)
    tile_size = math.ceil(size / tile_count)
    point_count = tile_size + 2
    tile_input = np.linalg.inv(_create_vandermonde(point_count, point_count)).T
    tile_output = _create_vandermonde(point_count, tile_size).T
    input_transform = np.zeros((point_count, tile_count, tile_count * tile_size + 2))
    output_transform = np.zeros((tile_count * tile_size, point_count, tile_count))
    for tile_index in range(tile_count):
        start = tile_index * tile_size
        input_transform[:, tile_index, start : start + point_count] = tile_input
        output_transform[start : start + tile_size, :, tile_index] = tile_output
    return WinogradTransforms(
        # The padding is zero, so its columns are dropped.
        input_transform=input_transform[..., 1 : size + 1].reshape(-1, size),
        kernel_transform=_create_vandermonde(point_count, 3),
        output_transform=output_transform[:size].reshape(size, -1),
    )


def _create_vandermonde(point_count: int, term_count: int) -> Float64Array:
    """Map a polynomial's coefficients to its values. At infinity, that is the last coefficient."""
    finite_rows = np.vander(_FINITE_POINTS[: point_count - 1], term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


def _transform_both_axes(matrix: Float64Array, grid: tf.Tensor) -> tf.Tensor:
    """Apply a (new, old) matrix to both axes of (old, old, ...), giving (new, new, rest)."""
    new_size, old_size = matrix.shape
    transform = tf.constant(matrix, tf.float32)
    along_rows = transform @ tf.reshape(grid, (old_size, -1))
    return transform @ tf.reshape(along_rows, (new_size, old_size, -1))
