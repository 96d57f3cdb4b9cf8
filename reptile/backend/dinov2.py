"""DINOv2's vision transformer in built-in Keras layers: frozen first blocks, trainable last ones.

`python -m reptile.backend.dinov2 PATH` writes the frozen blocks as a LiteRT file.
"""

import sys
from pathlib import Path

import numpy as np

from reptile.backend.layer_factory import Tensor
from reptile.backend.litert import convert_to_litert
from reptile.backend.runtime import keras
from reptile.data.encoder.weights import (
    FROZEN_BLOCKS,
    GRID_SIZE,
    HEAD_COUNT,
    HIDDEN_SIZE,
    IMAGE_SIZE,
    PATCH_SIZE,
    TRAINABLE_BLOCKS,
    load_block_weights,
    load_stem_weights,
)
from reptile.system.files import write_file

layers = keras.layers
ops = keras.ops

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])
HEAD_SIZE = HIDDEN_SIZE // HEAD_COUNT
NORM_EPSILON = 1e-6


def build_frozen_blocks() -> keras.Model:
    """Build the model from RGB pixels of 0 to 255 to tokens, with the published weights."""
    patch_kernel, patch_bias, position_embeddings = load_stem_weights()
    pixels = keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3), name="inputs")
    x = layers.Normalization(mean=255 * IMAGENET_MEAN, variance=(255 * IMAGENET_STD) ** 2)(pixels)
    x = layers.Reshape((GRID_SIZE, PATCH_SIZE, GRID_SIZE, PATCH_SIZE * 3))(x)
    x = layers.Permute((1, 3, 2, 4))(x)
    x = layers.Reshape((GRID_SIZE**2, -1))(x)  # (patches, pixels × channels)
    x = layers.Dense(HIDDEN_SIZE)(x)
    x = layers.ZeroPadding1D((1, 0))(x)  # the class token, whose value is in its position's
    # Normalization is the built-in layer that can add a constant.
    unit_variance = np.ones_like(position_embeddings)
    x = layers.Normalization((1, 2), mean=-position_embeddings, variance=unit_variance)(x)
    for _ in FROZEN_BLOCKS:
        x = _apply_transformer_block(x, "float32")
    model = keras.Model(pixels, x, name="frozen")
    values = [patch_kernel, patch_bias, *load_block_weights(FROZEN_BLOCKS)]
    for variable, value in zip(model.trainable_variables, values, strict=True):
        variable.assign(value)
    return model


def apply_trainable_blocks(tokens: Tensor, dtype: str) -> Tensor:
    """Apply the last blocks. Their weights start at zero, to be replaced by a model's.

    Args:
        tokens: The frozen blocks' output, shape (batch, tokens, HIDDEN_SIZE).
        dtype: The Keras dtype policy.

    Returns:
        The unit class token beside the unit mean of the patches, shape (batch, 2 × HIDDEN_SIZE).
    """
    for _ in TRAINABLE_BLOCKS:
        tokens = _apply_transformer_block(tokens, dtype)
    tokens = layers.LayerNormalization(epsilon=NORM_EPSILON, dtype="float32")(tokens)
    pooled = (tokens[:, 0], ops.mean(tokens[:, 1:], axis=1))
    return ops.concatenate([layers.UnitNormalization()(vector) for vector in pooled], axis=1)


def _apply_transformer_block(x: Tensor, dtype: str) -> Tensor:
    """`load_block_weights` folds the norms' parameters and the layer scales into the kernels."""

    def apply_dense(x: Tensor, unit_count: int, activation: str | None = None) -> Tensor:
        return layers.Dense(unit_count, activation, kernel_initializer="zeros", dtype=dtype)(x)

    def apply_rms_norm(x: Tensor) -> Tensor:
        return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + NORM_EPSILON)

    add = layers.Add(dtype=dtype)
    projections = apply_dense(apply_rms_norm(x), 3 * HIDDEN_SIZE)
    projections = layers.Reshape((-1, 3 * HEAD_COUNT, HEAD_SIZE), dtype=dtype)(projections)
    # Each is (batch, heads, tokens, HEAD_SIZE).
    query, key, value = ops.split(ops.transpose(projections, (0, 2, 1, 3)), 3, axis=1)
    scores = ops.matmul(query * HEAD_SIZE**-0.5, ops.transpose(key, (0, 1, 3, 2)))
    attended = ops.transpose(ops.matmul(ops.softmax(scores), value), (0, 2, 1, 3))
    attended = layers.Reshape((-1, HIDDEN_SIZE), dtype=dtype)(attended)
    x = add([x, apply_dense(attended, HIDDEN_SIZE)])
    hidden = apply_dense(apply_rms_norm(x), 4 * HIDDEN_SIZE, "gelu")
    return add([x, apply_dense(hidden, HIDDEN_SIZE)])


if __name__ == "__main__":
    write_file(Path(sys.argv[1]), convert_to_litert(build_frozen_blocks(), quantize=True))
