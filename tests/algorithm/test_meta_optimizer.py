from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reptile import RunError
from reptile.algorithm.meta_optimizer import MetaState, apply_meta_update, orthogonalize_kernels
from reptile.config import MetaOptimizerConfig
from tests.support.parameters import make_parameters


def test_apply_meta_update_decays_learning_rate_linearly():
    config = MetaOptimizerConfig(steps=4, rate=0.5)
    state = MetaState.create(make_parameters([1, 2]), config)
    state = apply_meta_update(state, make_parameters([3, -2]), config)  # ε = 0.5
    assert state.parameters.weights.tolist() == [2.5, 1]
    state = apply_meta_update(state, make_parameters([8, 8]), config)  # ε = 0.375
    assert state.parameters.weights.tolist() == [5.5, 4]
    assert state.step == 2


def test_apply_meta_update_adds_whole_delta_to_running_averages():
    config = MetaOptimizerConfig(rate=0.5)
    state = MetaState.create(make_parameters([0], [10], [4]), config)
    state = apply_meta_update(state, make_parameters([0], [2], [-1]), config)
    assert state.parameters.statistics.item() == 12
    assert state.parameters.moments.item() == 3


def test_apply_meta_update_follows_nesterov_momentum():
    config = MetaOptimizerConfig(rate=1, final_rate=1, momentum=0.5)
    state = MetaState.create(make_parameters([0]), config)
    state = apply_meta_update(state, make_parameters([2]), config)
    assert (state.velocity.item(), state.parameters.weights.item()) == (2, 3)
    state = apply_meta_update(state, make_parameters([4]), config)
    assert (state.velocity.item(), state.parameters.weights.item()) == (5, 9.5)


@given(arrays(np.float32, (2, 3), elements=st.floats(-9, 9, width=32)))
def test_apply_meta_update_keeps_weights_after_last_step(vectors):
    weights, delta = vectors
    state = MetaState(step=1, parameters=make_parameters(weights), velocity=np.zeros(0))
    updated = apply_meta_update(state, make_parameters(delta), MetaOptimizerConfig(steps=1))
    np.testing.assert_array_equal(updated.parameters.weights, weights)


@pytest.mark.parametrize(
    "delta", [([np.nan], [0], [0]), ([0], [np.inf], [0]), ([0], [0], [np.nan])]
)
def test_apply_meta_update_rejects_non_finite_delta(delta):
    config = MetaOptimizerConfig()
    state = MetaState.create(make_parameters([1], [1], [1]), config)
    with pytest.raises(RunError, match="not finite"):
        apply_meta_update(state, make_parameters(*delta), config)
    assert state.parameters.weights.item() == 1


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_apply_meta_update_orthogonalizes_only_matrices(shape):
    config = MetaOptimizerConfig(orthogonal=0.1)
    matrix = np.eye(*shape) * [4, -1, 0][: shape[1]]
    state = MetaState.create(make_parameters(np.zeros(8)), config)
    delta = make_parameters([5, 6, *matrix.ravel()])
    orthogonalize = partial(orthogonalize_kernels, weight_shapes=[(2,), shape])
    state = apply_meta_update(state, delta, config, orthogonalize)
    expected = [5, 6, *(0.1 * np.sqrt(3) * np.sign(matrix).ravel())]
    np.testing.assert_allclose(state.parameters.weights, expected, atol=1e-3)
