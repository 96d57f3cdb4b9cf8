import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from reptile.backend.runtime import tf
from reptile.backend.winograd import convolve_winograd

SMALL_COUNTS = st.integers(1, 5)


def convolve_directly(images, kernel):
    return tf.nn.conv2d(images, kernel, 1, "SAME")


def compute_outputs_and_gradients(convolve, images, kernel, upstream):
    with tf.GradientTape() as tape:
        tape.watch([images, kernel])
        outputs = convolve(images, kernel)
    return outputs, *tape.gradient(outputs, [images, kernel], upstream)


@given(st.integers(1, 16), SMALL_COUNTS, SMALL_COUNTS, SMALL_COUNTS)
@example(size=12, batch_size=8, channel_count=16, filter_count=64)
def test_convolve_winograd_matches_direct_convolution(
    size, batch_size, channel_count, filter_count
):
    rng = np.random.default_rng([size, batch_size, channel_count, filter_count])
    shapes = [
        (batch_size, size, size, channel_count),
        (3, 3, channel_count, filter_count),
        (batch_size, size, size, filter_count),
    ]
    tensors = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
    for actual, expected in zip(
        compute_outputs_and_gradients(convolve_winograd, *tensors),
        compute_outputs_and_gradients(convolve_directly, *tensors),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * max(1, np.abs(expected).max()))
