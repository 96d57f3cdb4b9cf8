from concurrent.futures import ThreadPoolExecutor

import numpy as np

from reptile import Model
from reptile.backend.predictor import create_predictor


def test_compute_outputs_uses_each_threads_own_model():
    model = Model.load()
    rng = np.random.default_rng(0)
    weights = model.parameters.weights + rng.normal(0, 0.05, len(model.parameters.weights))
    other_model = model.with_parameters(model.parameters._replace(weights=weights.astype("f")))
    inputs = rng.integers(0, 256, (2, *model.preprocessing.shape), np.uint8)
    predictor = create_predictor(model)

    def compute_outputs(model):
        return predictor.compute_outputs(model, inputs)

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(compute_outputs, [model, other_model] * 10))
    expected = [compute_outputs(model), compute_outputs(other_model)]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_array_equal(actual, expected * 10)


def test_compute_outputs_is_the_same_for_lone_example():
    model = Model.load()
    inputs = np.random.default_rng(0).integers(0, 256, (3, *model.preprocessing.shape), np.uint8)
    predictor = create_predictor(model)
    expected = predictor.compute_outputs(model, inputs)[:1]
    np.testing.assert_allclose(predictor.compute_outputs(model, inputs[:1]), expected, atol=1e-6)
