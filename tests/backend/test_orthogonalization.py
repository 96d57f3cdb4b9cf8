import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile.algorithm.meta_optimizer import orthogonalize_kernels
from reptile.backend.orthogonalization import DeviceOrthogonalizer

WEIGHT_SHAPES = [(3, 3, 4, 12), (12,), (6, 20)]


@pytest.fixture(scope="module")
def orthogonalizer():
    return DeviceOrthogonalizer(WEIGHT_SHAPES)


def make_matrix(rng, row_count, column_count, condition_number):
    left, _, right = np.linalg.svd(rng.normal(size=(row_count, column_count)), full_matrices=False)
    return left * np.geomspace(1, 1 / condition_number, len(right)) @ right


@given(seed=st.integers(0, 99), log_condition=st.floats(0, 6), log_scale=st.floats(-8, 2))
def test_device_orthogonalizer_matches_eigendecomposition(
    orthogonalizer, seed, log_condition, log_scale
):
    rng = np.random.default_rng(seed)
    tall = make_matrix(rng, 36, 12, 10**log_condition)
    wide = make_matrix(rng, 6, 20, 10**log_condition)
    direction = np.concatenate([tall.ravel(), rng.normal(size=12), wide.ravel()])
    direction = np.float32(10**log_scale * direction)
    expected = orthogonalize_kernels(direction, 0.01, WEIGHT_SHAPES)
    actual = orthogonalizer.orthogonalize_kernels(direction, 0.01)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_device_orthogonalizer_keeps_zero_direction(orthogonalizer):
    assert not orthogonalizer.orthogonalize_kernels(np.zeros(564, np.float32), 0.01).any()
