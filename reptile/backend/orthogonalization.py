"""The orthogonal meta-update from matrix products alone, which a GPU computes fastest."""

import math
from collections.abc import Callable

import numpy as np

from reptile.algorithm.meta_optimizer import EIGENVALUE_DAMPING, WeightShapes
from reptile.backend.runtime import disable_tf32, tf
from reptile.system.arrays import Float32Array

# k squarings overestimate the largest of n eigenvalues by a factor of at most n^(1 / 2^(k + 1)).
SQUARING_COUNT = 4
# Each iteration multiplies a small eigenvalue by 2.25, and the smallest is EIGENVALUE_DAMPING.
NEWTON_SCHULZ_ITERATIONS = 15


class DeviceOrthogonalizer:
    """Computes `meta_optimizer.orthogonalize_kernels` on the device, approximately.

    Attributes:
        compiled_function: The `tf.function` of the direction and the target.
    """

    def __init__(self, weight_shapes: WeightShapes) -> None:
        """Prepare for flat vectors of variables of `weight_shapes`. It compiles on first use."""
        self._weight_shapes = weight_shapes
        self.compiled_function: Callable[..., tf.Tensor] = tf.function(
            self._orthogonalize_vector, jit_compile=True, autograph=False
        )

    @disable_tf32()
    def orthogonalize_kernels(self, direction: Float32Array, target_rms: float) -> Float32Array:
        """Return `direction` with equal singular values and `target_rms` in each kernel."""
        return np.asarray(self.compiled_function(direction, target_rms))

    def _orthogonalize_vector(self, direction: tf.Tensor, target_rms: float) -> tf.Tensor:
        parts = tf.split(direction, [math.prod(shape) for shape in self._weight_shapes])
        for index, shape in enumerate(self._weight_shapes):
            if len(shape) > 1:
                matrix = _orthogonalize_matrix(tf.reshape(parts[index], (-1, shape[-1])))
                target_norm = target_rms * math.sqrt(math.prod(shape))
                parts[index] = target_norm * tf.reshape(_normalize_matrix(matrix), [-1])
        return tf.concat(parts, 0)


def _orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Return a multiple of M (MᵀM + δλI)^(−1/2), where λ is the largest eigenvalue of MᵀM."""
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(_orthogonalize_matrix(tf.transpose(matrix)))
    matrix = _normalize_matrix(matrix)
    gram = tf.matmul(matrix, matrix, transpose_a=True)
    identity = tf.eye(gram.shape[0])
    gram = tf.math.divide_no_nan(gram, _bound_largest_eigenvalue(gram))
    # The coupled Newton-Schulz iteration converges to A^(1/2) and A^(−1/2).
    root = gram + EIGENVALUE_DAMPING * identity
    inverse_root = identity
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        correction = 1.5 * identity - 0.5 * inverse_root @ root
        root = root @ correction
        inverse_root = correction @ inverse_root
    return matrix @ inverse_root


def _bound_largest_eigenvalue(matrix: tf.Tensor) -> tf.Tensor:
    """Return |A^p|^(1/p) in the Frobenius norm for p = 2^SQUARING_COUNT, without underflow."""
    bound = tf.norm(matrix)
    for index in range(SQUARING_COUNT):
        normalized = _normalize_matrix(matrix)
        matrix = normalized @ normalized
        bound *= tf.norm(matrix) ** (0.5 ** (index + 1))
    return bound


def _normalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(matrix, tf.norm(matrix))
