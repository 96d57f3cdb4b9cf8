import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reptile.algorithm.meta_optimizer import MetaState
from reptile.algorithm.meta_step import run_meta_step
from reptile.algorithm.reduction import PartialSum, merge_partial_sums
from reptile.config import MetaOptimizerConfig
from tests.support.parameters import make_parameters


class ConvergingExecutor:
    """Adapts to task i by jumping to `optima[i]`, with a loss of i."""

    orthogonalize_kernels = None

    def __init__(self, optima):
        self.optima = optima

    def compute_deltas(self, state):
        return merge_partial_sums(
            PartialSum(index, 1, make_parameters(optimum - state.parameters.weights), index)
            for index, optimum in enumerate(self.optima)
        )


@given(arrays(np.float32, (4, 3), elements=st.floats(-9, 9, width=32)))
def test_run_meta_step_reaches_mean_of_adapted_weights_at_rate_one(points):
    initial, *optima = points
    config = MetaOptimizerConfig(rate=1)
    state = MetaState.create(make_parameters(initial), config)
    state, loss = run_meta_step(state, ConvergingExecutor(optima), config)
    np.testing.assert_allclose(state.parameters.weights, np.mean(optima, 0), atol=1e-5)
    assert loss == 1
