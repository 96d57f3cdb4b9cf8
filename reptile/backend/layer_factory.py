"""Creates a network's layers, from either Keras's built-in classes or faster equivalents."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reptile.backend.runtime import keras
from reptile.system.arrays import Float32Array

type Tensor = keras.KerasTensor

# The fixed stem's Gabor filters, chosen on validation.
_GABOR_SIZE = 6  # pixels
_GABOR_STD = 1.2  # pixels
_GABOR_FREQUENCY = 1.3  # radians per pixel


@dataclass(frozen=True)
class LayerFactory:
    """Each method applies a new layer to a symbolic tensor `x`, and returns the result.

    Every choice of classes gives the same weights in the same order.

    Attributes:
        seeds: One seed is consumed by each layer that has random initial weights.
        conv_class: The implementation of convolution.
        batch_norm_class: The implementation of batch normalization.
        max_pool_class: The implementation of max pooling.
        dtype: The Keras dtype policy of all but the dense layers.
    """

    seeds: Iterator[int]
    conv_class: type[keras.layers.Conv2D] = keras.layers.Conv2D
    batch_norm_class: type[keras.layers.BatchNormalization] = keras.layers.BatchNormalization
    max_pool_class: type[keras.layers.MaxPooling2D] = keras.layers.MaxPooling2D
    dtype: str = "float32"

    def apply_conv(
        self,
        x: Tensor,
        filter_count: int,
        *,
        kernel_size: int = 3,
        stride: int = 1,
        use_bias: bool = False,
    ) -> Tensor:
        """Apply a convolution with "same" padding."""
        layer = self.conv_class(
            filter_count,
            kernel_size,
            stride,
            "same",
            use_bias=use_bias,
            kernel_initializer=keras.initializers.GlorotUniform(next(self.seeds)),
            dtype=self.dtype,
        )
        return layer(x)

    def apply_gabor_conv(self, x: Tensor, filter_count: int) -> Tensor:
        """Apply frozen Gabor filters with stride 2, unpadded since drawings have a margin."""
        layer = self.conv_class(
            filter_count,
            _GABOR_SIZE,
            strides=2,
            use_bias=False,
            kernel_initializer="zeros",
            trainable=False,
            dtype=self.dtype,
        )
        outputs = layer(x)
        layer.set_weights([create_gabor_kernel(x.shape[-1], filter_count)])
        return outputs

    def apply_dense(self, x: Tensor, unit_count: int) -> Tensor:
        """Apply a float32 dense layer."""
        initializer = keras.initializers.GlorotUniform(next(self.seeds))
        return keras.layers.Dense(unit_count, kernel_initializer=initializer, dtype="float32")(x)

    def apply_batch_norm(self, x: Tensor) -> Tensor:
        """Apply batch normalization."""
        return self.batch_norm_class(momentum=0.9, dtype=self.dtype)(x)

    def apply_relu(self, x: Tensor) -> Tensor:
        """Apply a ReLU."""
        return keras.layers.Activation("relu", dtype=self.dtype)(x)

    def apply_max_pool(self, x: Tensor) -> Tensor:
        """Apply 2×2 max pooling, unless the feature map is a single pixel."""
        return self.max_pool_class(dtype=self.dtype)(x) if x.shape[1] > 1 else x


def create_gabor_kernel(channel_count: int, filter_count: int) -> Float32Array:
    """Create edge and line detectors of both signs, at evenly spaced angles.

    Each has zero mean and unit norm, and sees the mean of the channels.

    Returns:
        A convolution kernel, shape (size, size, channel_count, filter_count).
    """
    offsets = np.arange(_GABOR_SIZE) - (_GABOR_SIZE - 1) / 2
    y, x = np.meshgrid(offsets, offsets, indexing="ij")
    envelope = np.exp(-(x**2 + y**2) / (2 * _GABOR_STD**2))
    filters = []
    for angle in np.linspace(0, np.pi, math.ceil(filter_count / 4), endpoint=False):
        phase = _GABOR_FREQUENCY * (x * np.cos(angle) + y * np.sin(angle))
        for carrier in (np.sin(phase), np.cos(phase)):
            centered = envelope * (carrier - np.average(carrier, weights=envelope))
            normalized = centered / np.linalg.norm(centered)
            filters += [normalized, -normalized]  # the ReLU that follows keeps one sign of each
    kernel = np.stack(filters[:filter_count], -1)[:, :, None] / channel_count
    return np.asarray(kernel.repeat(channel_count, 2), np.float32)
