"""Custom Keras layers. All but `FeatureScale` are faster equivalents of a built-in layer."""

import math
from collections.abc import Callable
from typing import override

from reptile.backend.runtime import keras, tf, xla
from reptile.backend.winograd import convolve_winograd

GradientFunction = Callable[[tf.Tensor], tuple[tf.Tensor, ...]]

# Scales must change by orders of magnitude while the other weights change a little.
LOG_SCALE_MULTIPLIER = 4.0
# The largest image for Winograd's method, by compute dtype; its transforms grow with the size.
# It computes in float32, so it replaces bfloat16 only where it more than halves the time.
_MAX_WINOGRAD_SIZES = {"float32": 16, "bfloat16": 6}


class FeatureScale(keras.layers.Layer):
    """Multiplies each feature by a positive weight, which is learned as its logarithm."""

    def __init__(self, initial_scale: float) -> None:
        """Create a layer whose scales all start at `initial_scale`."""
        super().__init__(dtype="float32")
        self._initial_scale = initial_scale

    @override
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.log_scales = self.add_weight(shape=input_shape[-1:], initializer="zeros")

    @override
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs * self._initial_scale * tf.exp(LOG_SCALE_MULTIPLIER * self.log_scales)


class FusedBatchNorm(keras.layers.BatchNormalization):
    """Trains with one oneDNN or cuDNN kernel, where Keras makes a dozen passes over the batch."""

    @override
    def call(self, inputs: tf.Tensor, training: bool = False, mask: None = None) -> tf.Tensor:
        if not training:
            return super().call(inputs)
        outputs, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        sample_count = inputs.shape[:-1].num_elements()
        variance = unbiased_variance * ((sample_count - 1) / sample_count)
        _update_moving_statistics(self, mean, variance)
        return outputs


class CustomGradientBatchNorm(keras.layers.BatchNormalization):
    """For XLA: the analytic gradient needs half as many reductions as the automatic one."""

    @override
    def call(self, inputs: tf.Tensor, training: bool = False, mask: None = None) -> tf.Tensor:
        if not training:
            return super().call(inputs)
        samples = tf.cast(tf.reshape(inputs, (-1, inputs.shape[-1])), tf.float32)
        sample_count = samples.shape[0]
        mean = tf.reduce_mean(samples, 0)
        variance = tf.maximum(tf.reduce_mean(samples * samples, 0) - mean * mean, 0)
        _update_moving_statistics(self, mean, variance)
        inverse_std = tf.math.rsqrt(variance + self.epsilon)

        def normalize_samples(
            samples: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor
        ) -> tuple[tf.Tensor, GradientFunction]:
            normalized = (samples - mean) * inverse_std

            def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
                gamma_gradient = tf.reduce_sum(upstream * normalized, 0)
                beta_gradient = tf.reduce_sum(upstream, 0)
                centered = upstream - beta_gradient / sample_count
                centered -= normalized * (gamma_gradient / sample_count)
                return gamma * inverse_std * centered, gamma_gradient, beta_gradient

            return normalized * gamma + beta, compute_gradients

        outputs = tf.custom_gradient(normalize_samples)(samples, self.gamma.value, self.beta.value)
        return tf.cast(tf.reshape(outputs, inputs.shape), inputs.dtype)


class WinogradConv2D(keras.layers.Conv2D):
    """For CPUs: Winograd's method for 3×3 kernels on small images. Assumes "same" padding."""

    @override
    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        is_supported = self.kernel_size == (3, 3) and self.strides == (1, 1)
        if not is_supported or inputs.shape[1] > _MAX_WINOGRAD_SIZES[self.compute_dtype]:
            return super().convolution_op(inputs, kernel)
        outputs = convolve_winograd(tf.cast(inputs, tf.float32), tf.cast(kernel, tf.float32))
        return tf.cast(outputs, inputs.dtype)


class Im2ColConv2D(keras.layers.Conv2D):
    """Convolves square images by strided slices and one matrix product.

    Unlike a convolution, that can be vectorized over tasks that each have their own kernel.
    """

    @override
    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        input_size = inputs.shape[1]
        kernel_size = self.kernel_size[0]
        stride = self.strides[0]
        position_count = input_size if self.padding == "same" else input_size - kernel_size + 1
        output_size = math.ceil(position_count / stride)
        slice_size = (output_size - 1) * stride + 1
        total_padding = max(slice_size + kernel_size - 1 - input_size, 0)
        padding = (total_padding // 2, total_padding - total_padding // 2)
        padded = tf.pad(inputs, [(0, 0), padding, padding, (0, 0)])
        slices = [
            padded[:, y : y + slice_size : stride, x : x + slice_size : stride]
            for y in range(kernel_size)
            for x in range(kernel_size)
        ]
        kernel_matrix = tf.reshape(kernel, (-1, self.filters))
        patches = tf.reshape(tf.concat(slices, -1), (-1, kernel_matrix.shape[0]))
        outputs = self._multiply_patches(patches, kernel_matrix)
        return tf.reshape(outputs, (-1, output_size, output_size, self.filters))

    def _multiply_patches(self, patches: tf.Tensor, kernel_matrix: tf.Tensor) -> tf.Tensor:
        return patches @ kernel_matrix


class CpuIm2ColConv2D(Im2ColConv2D):
    """For XLA on CPUs, whose own convolution is slow, as are its transposed products."""

    @override
    def _multiply_patches(self, patches: tf.Tensor, kernel_matrix: tf.Tensor) -> tf.Tensor:
        return tf.custom_gradient(_multiply_matrices)(patches, kernel_matrix)


class CustomGradientMaxPool(keras.layers.MaxPooling2D):
    """2×2 pooling. The built-in gradient costs as much as two convolutions."""

    @override
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        def pool_images(images: tf.Tensor) -> tuple[tf.Tensor, GradientFunction]:
            pooled = tf.nn.max_pool2d(images, 2, 2, "VALID")
            return pooled, lambda upstream: (_compiled_max_pool_gradient(images, upstream),)

        return tf.custom_gradient(pool_images)(inputs)


def _compute_max_pool_gradient(images: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """Route each 2×2 window's gradient to its first maximum."""
    batch_size, row_count, column_count, channel_count = upstream.shape
    cropped = images[:, : 2 * row_count, : 2 * column_count]
    windows = tf.reshape(cropped, (batch_size * row_count, 2, column_count, 2, channel_count))
    top_left, top_right, bottom_left, bottom_right = (
        windows[:, y, :, x] for y in range(2) for x in range(2)
    )
    is_top = tf.maximum(top_left, top_right) >= tf.maximum(bottom_left, bottom_right)
    is_maximum = [
        [is_top & (top_left >= top_right), is_top & (top_left < top_right)],
        [~is_top & (bottom_left >= bottom_right), ~is_top & (bottom_left < bottom_right)],
    ]
    upstream = tf.reshape(upstream, top_left.shape)
    zeros = tf.zeros_like(upstream)
    rows = [tf.stack([tf.where(mask, upstream, zeros) for mask in row], 2) for row in is_maximum]
    gradient = tf.reshape(tf.stack(rows, 1), cropped.shape)
    padding = [(0, full - part) for full, part in zip(images.shape, cropped.shape, strict=True)]
    return tf.pad(gradient, padding)


_compiled_max_pool_gradient = tf.function(
    _compute_max_pool_gradient, jit_compile=True, autograph=False
)


def _multiply_matrices(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, GradientFunction]:
    def materialize_transpose(matrix: tf.Tensor) -> tf.Tensor:
        # The barrier stops XLA from folding the transpose into a slower product.
        return xla.optimization_barrier(tf.transpose(matrix))[0]

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return upstream @ materialize_transpose(right), materialize_transpose(left) @ upstream

    return left @ right, compute_gradients


def _update_moving_statistics(
    layer: keras.layers.BatchNormalization, mean: tf.Tensor, variance: tf.Tensor
) -> None:
    for variable, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        variable.assign(layer.momentum * variable.value + (1 - layer.momentum) * value)
