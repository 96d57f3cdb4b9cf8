"""Warps and color jitter, applied on the device with coefficients that the sampler drew."""

import numpy as np

from reptile.backend.runtime import tf
from reptile.sampling.augmentation import ELASTIC_GRID_SIZE
from reptile.system.arrays import Float32Array


def convert_to_float(inputs: tf.Tensor) -> tf.Tensor:
    """Cast `inputs` to float32, scaling uint8 pixels to the range 0 to 1."""
    floats = tf.cast(inputs, tf.float32)
    return floats / 255 if inputs.dtype == tf.uint8 else floats


def augment_images(
    images: tf.Tensor, warp_coefficients: tf.Tensor, color_jitter: tf.Tensor
) -> tf.Tensor:
    """Warp images by bilinear interpolation with edge replication, then jitter their colors.

    Args:
        images: Values from 0 to 1, shape (images, size, size, channels).
        warp_coefficients: For y and x, the weight of each term of the displacement field,
            shape (images, 2, WARP_TERM_COUNT).
        color_jitter: Log gains and offsets, shape (images, 2, channels).

    Returns:
        Values from 0 to 1, with the shape of `images`.
    """
    image_count, size, _, channel_count = images.shape
    basis = _create_warp_basis(size)
    displacements = tf.reshape(warp_coefficients, (2 * image_count, -1)) @ basis
    coordinates = basis[1:3] + tf.reshape(displacements, (image_count, 2, -1))  # from −1 to 1
    # The (y, x) that each output pixel samples, shape (images, 2, pixels).
    positions = tf.clip_by_value((coordinates + 1) * ((size - 1) / 2), 0, size - 1.001)
    corners = tf.cast(positions, tf.int32)
    fractions = (positions - tf.cast(corners, tf.float32))[..., None]
    top_left = (tf.range(image_count)[:, None] * size + corners[:, 0]) * size + corners[:, 1]
    pixels = tf.reshape(images, (-1, channel_count))

    def interpolate_row(left_indices: tf.Tensor) -> tf.Tensor:
        left = tf.gather(pixels, left_indices)
        right = tf.gather(pixels, left_indices + 1)
        return left + (right - left) * fractions[:, 1]

    top = interpolate_row(top_left)
    bottom = interpolate_row(top_left + size)
    warped = top + (bottom - top) * fractions[:, 0]  # (images, pixels, channels)
    jittered = warped * tf.exp(color_jitter[:, :1]) + color_jitter[:, 1:]
    return tf.reshape(tf.clip_by_value(jittered, 0, 1), images.shape)


def _create_warp_basis(size: int) -> Float32Array:
    """Return (terms, pixels): 1, y and x from −1 to 1, then a Gaussian at each control point."""
    axis = np.linspace(-1, 1, size)
    y, x = np.meshgrid(axis, axis, indexing="ij")
    centers = np.linspace(-0.75, 0.75, ELASTIC_GRID_SIZE)
    std = 1.2 / ELASTIC_GRID_SIZE
    gaussians = [
        np.exp(-((y - center_y) ** 2 + (x - center_x) ** 2) / (2 * std**2))
        for center_y in centers
        for center_x in centers
    ]
    return np.array([np.ones_like(y), y, x, *gaussians], np.float32).reshape(-1, size * size)
