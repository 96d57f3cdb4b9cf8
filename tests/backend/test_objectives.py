import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile.backend.objectives import create_objective
from reptile.backend.runtime import tf
from reptile.config import load_recipe
from reptile.sampling.batches import PADDING, QUERY, SUPPORT
from tests.support.gaussian_process import make_gaussian_process_case


@given(st.integers(0, 6), st.integers(1, 9), st.integers(0, 99))
def test_gaussian_process_loss_is_posterior_negative_log_likelihood(support_count, width, seed):
    case = make_gaussian_process_case(support_count, width, seed)
    roles = np.repeat([SUPPORT, PADDING, QUERY], [support_count, 6 - support_count, 4])
    labels = tf.constant(np.column_stack([case.targets, roles]), tf.float32)
    objective = create_objective(load_recipe("table", {"task.shots": 6}))
    loss = objective.compute_loss(tf.constant(case.outputs, tf.float32), labels)
    squared_errors = (case.targets[6:] - case.means) ** 2
    expected = np.mean(squared_errors / case.variances + np.log(case.variances)) / 2
    assert float(loss) == pytest.approx(expected, rel=1e-2)


def test_squared_error_loss_ignores_padding():
    labels = tf.constant([[1, SUPPORT], [3, QUERY], [100, PADDING]], tf.float32)
    loss = create_objective(load_recipe("paper-sines")).compute_loss(tf.zeros((3, 1)), labels)
    assert float(loss) == 5
