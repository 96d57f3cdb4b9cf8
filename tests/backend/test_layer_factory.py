import numpy as np
import pytest

import reptile
from reptile.backend.layer_factory import create_gabor_kernel
from tests.support.commands import TINY_SETTINGS


@pytest.mark.parametrize("filter_count", [4, 6, 16])
def test_gabor_filters_have_zero_mean_and_unit_norm(filter_count):
    filters = create_gabor_kernel(3, filter_count).sum(2).reshape(-1, filter_count)
    np.testing.assert_allclose(filters.sum(0), 0, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(filters, axis=0), 1, rtol=1e-5)


def test_gabor_line_filters_respond_most_to_their_own_angle():
    kernel = create_gabor_kernel(1, 16)[:, :, 0]
    vertical = np.zeros(kernel.shape[:2])
    vertical[:, 2:4] = 1
    diagonal = np.eye(len(kernel))
    responses = np.einsum("syx,yxf->sf", [vertical, diagonal[::-1], vertical.T, diagonal], kernel)
    assert responses.argmax(1).tolist() == [2, 6, 10, 14]


@pytest.mark.slow
def test_gabor_filters_are_unchanged_by_training(store):
    learner = reptile.Learner("quick", steps=2, settings=TINY_SETTINGS, quiet=True)
    learner.step(reptile.EpisodeLoader.from_store(store, shots=2, queries=2, seed=0).batch(2))
    kernel = create_gabor_kernel(1, 8).ravel()
    np.testing.assert_array_equal(learner.model.parameters.statistics[: kernel.size], kernel)
