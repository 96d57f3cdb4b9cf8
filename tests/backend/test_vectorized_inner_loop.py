"""The GPU's program, compiled by XLA for the CPU, against the CPU's own inner loop."""

import numpy as np
import pytest

from reptile.algorithm.reduction import compute_mean
from reptile.backend import vectorized_inner_loop
from reptile.backend.inner_loop import InnerLoop
from reptile.backend.vectorized_inner_loop import VectorizedInnerLoop, create_inner_loop
from reptile.config import load_recipe
from reptile.sampling.batches import (
    QUERY,
    SUPPORT,
    make_classification_batches,
    make_regression_batches,
)

# SGD, because Adam turns the rounding error of a zero gradient into a full step.
SMALL_SETTINGS = {
    "network": {"widths": [4, 6], "precision": "float32"},
    "task": {"ways": 3, "shots": 2},
    "inner": {"optimizer": "sgd", "rate": 0.01, "steps": 2},
}
# For each built-in backbone and stem: a recipe that uses it, and the shape of an example.
CASES = {
    "resnet-fixed": ("quick", (16, 16, 1)),
    "resnet-strided": ("wide", (12, 12, 1)),
    "resnet-pooled": ("photos", (12, 12, 3)),
    "paper": ("paper-5way", (12, 12, 1)),
    "tutorial": ("tutorial", (12, 12, 1)),
    "mlp": ("features", (5,)),
    "gated": ("table", (5,)),
    "plain": ("paper-sines", (5,)),
    "encoder": ("pretrained", (9, 384)),
}


def make_task(recipe, input_shape, seed, example_count=6):
    rng = np.random.default_rng(seed)
    inputs = rng.random((2 * example_count, *input_shape), np.float32)
    indices = np.arange(len(inputs)).reshape(2, example_count)  # (steps, batch)
    if recipe.network.is_regression:
        roles = np.where(indices % example_count < 2, SUPPORT, QUERY)
        return make_regression_batches(inputs[indices], rng.normal(size=roles.shape), roles, rng)
    return make_classification_batches(inputs, indices.ravel() % 3, indices, recipe.augment, rng)


def assert_inner_loops_agree(recipe, input_shape, tasks):
    sequential = InnerLoop(recipe, input_shape)
    initial = sequential.create_initial_parameters()
    noise = np.random.default_rng(0).normal(0, 0.02, len(initial.weights))  # the encoder's are 0
    initial = initial._replace(
        weights=np.float32(initial.weights + noise), moments=initial.moments + 1e-4
    )
    expected, expected_loss = compute_mean(sequential.compute_deltas(initial, 3, tasks))
    partial_sums = VectorizedInnerLoop(recipe, input_shape).compute_deltas(initial, 3, tasks)
    actual, actual_loss = compute_mean(partial_sums)
    assert actual_loss == pytest.approx(expected_loss, rel=1e-3)
    for actual_vector, expected_vector in zip(actual, expected, strict=True):
        # A relative error of 0.02 implies a cosine above 0.9997.
        error = np.linalg.norm(actual_vector - expected_vector)
        assert error <= 0.02 * np.linalg.norm(expected_vector)
    assert np.linalg.norm(expected.weights) > 1e-4
    return partial_sums


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_vectorized_deltas_match_sequential_deltas(case):
    recipe_name, input_shape = CASES[case]
    recipe = load_recipe(recipe_name, SMALL_SETTINGS)
    tasks = [make_task(recipe, input_shape, seed) for seed in range(3)]
    [partial_sum] = assert_inner_loops_agree(recipe, input_shape, tasks)
    assert partial_sum.task_count == 3


def test_vectorized_deltas_match_for_adam_and_first_order_maml():
    overrides = {"inner.optimizer": "adam", "meta.first_order_maml": True}
    recipe = load_recipe("features", SMALL_SETTINGS).with_overrides(overrides)
    assert_inner_loops_agree(recipe, (5,), [make_task(recipe, (5,), seed) for seed in range(2)])


def test_vectorized_inner_loop_splits_tasks_by_shape_and_memory(monkeypatch):
    monkeypatch.setattr(vectorized_inner_loop, "MAX_VALUES_PER_STEP", 2 * 6 * 5)
    recipe = load_recipe("paper-sines", SMALL_SETTINGS)
    tasks = [make_task(recipe, (5,), seed, size) for seed, size in enumerate([9, 6, 6, 6])]
    partial_sums = assert_inner_loops_agree(recipe, (5,), tasks)
    assert [partial_sum.task_count for partial_sum in partial_sums] == [1, 2, 1]


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, VectorizedInnerLoop), (False, InnerLoop)])
def test_create_inner_loop_vectorizes_only_on_gpu(monkeypatch, has_gpu, expected):
    monkeypatch.setattr(vectorized_inner_loop, "is_gpu_visible", lambda: has_gpu)
    assert type(create_inner_loop(load_recipe("features"), (5,))) is expected
