"""The random part of augmentation. The backend applies the sampled warps and color jitter."""

import numpy as np

from reptile.config import AugmentationConfig
from reptile.system.arrays import AnyArray, Float32Array, IndexArray

ELASTIC_GRID_SIZE = 4  # control points along each side of an image
WARP_TERM_COUNT = 3 + ELASTIC_GRID_SIZE**2  # 1, y and x, then a basis function per control point

# An orientation is 0 to 3 quarter turns, plus MIRRORED if the image is mirrored first.
MIRRORED = 4
_CHANNEL_JITTER_STD = 0.3  # relative to the jitter that all channels share


def list_orientations(config: AugmentationConfig) -> list[int]:
    """Return the orientations that `config` treats as distinct classes."""
    rotations = range(4) if config.rotated_classes else [0]
    reflections = [0, MIRRORED] if config.mirrored_classes else [0]
    return [rotation + reflection for rotation in rotations for reflection in reflections]


def orient_images(images: AnyArray, orientation: int) -> AnyArray:
    """Mirror and rotate images.

    Args:
        images: Shape (..., height, width, channels).
        orientation: 0 to 3 counterclockwise quarter turns, plus MIRRORED to mirror first.

    Returns:
        A view of `images`.
    """
    if orientation >= MIRRORED:
        images = images[..., ::-1, :]
    return np.rot90(images, orientation, axes=(-3, -2))


def sample_warp_coefficients(
    labels: IndexArray, config: AugmentationConfig, rng: np.random.Generator
) -> Float32Array:
    """Sample a displacement field for each example: its own, plus one shared by its class.

    Args:
        labels: Shape (steps, batch).
        config: The standard deviations of the shift, affine and elastic terms.
        rng: Source of randomness.

    Returns:
        Coefficients of the y and x displacements, shape (steps, batch, 2, WARP_TERM_COUNT).
    """
    term_stds = np.repeat(
        [config.shift, config.affine, config.elastic], [1, 2, ELASTIC_GRID_SIZE**2]
    )
    example_warps = rng.normal(size=(*labels.shape, 2, WARP_TERM_COUNT))
    class_warps = config.class_warp * rng.normal(size=(labels.max() + 1, 2, WARP_TERM_COUNT))
    class_warps[..., 0] = 0  # a translation must not identify a class
    return np.asarray((example_warps + class_warps[labels]) * term_stds, np.float32)


def sample_color_jitter(
    batch_shape: tuple[int, ...],
    channel_count: int,
    config: AugmentationConfig,
    rng: np.random.Generator,
) -> Float32Array:
    """Sample a contrast and a brightness change for each example, with a slight color cast.

    Args:
        batch_shape: (steps, batch).
        channel_count: Number of image channels.
        config: The standard deviations of contrast and brightness.
        rng: Source of randomness.

    Returns:
        Gains and offsets, shape (steps, batch, 2, channel_count).
    """
    shared_jitter = rng.normal(size=(*batch_shape, 2, 1))
    channel_jitter = rng.normal(0, _CHANNEL_JITTER_STD, (*batch_shape, 2, channel_count))
    stds = np.array([[config.contrast], [config.brightness]])
    return np.asarray((shared_jitter + channel_jitter) * stds, np.float32)


def drop_patch_tokens(tokens: AnyArray, drop_fraction: float, rng: np.random.Generator) -> AnyArray:
    """Keep each example's class token and a random subset of its patch tokens.

    Args:
        tokens: Shape (steps, batch, tokens, width), with the class token first.
        drop_fraction: Fraction of the patch tokens to drop. At least one is kept.
        rng: Source of randomness.

    Returns:
        Shape (steps, batch, retained tokens, width).
    """
    step_count, batch_size, token_count, _ = tokens.shape
    patch_count = max(1, round((1 - drop_fraction) * (token_count - 1)))
    sort_keys = rng.random((step_count, batch_size, token_count))
    sort_keys[..., 0] = -1  # keeps the class token first
    token_indices = sort_keys.argsort()[..., : 1 + patch_count]
    step_indices = np.arange(step_count)[:, None, None]
    example_indices = np.arange(batch_size)[:, None]
    return np.asarray(tokens[step_indices, example_indices, token_indices])
