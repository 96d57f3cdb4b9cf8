"""The compiled inner loop against an eager Keras loop on built-in layers."""

import numpy as np
import pytest

from reptile.backend import network_builder
from reptile.backend.inner_loop import InnerLoop
from reptile.backend.runtime import keras, tf
from reptile.backend.stateless_network import read_parameters
from reptile.config import Recipe
from reptile.sampling.batches import create_batch_indexer, make_classification_batches

INPUT_SHAPE = (14, 14, 1)


def make_recipe(backbone, head, optimizer, overrides=None):
    network = {"backbone": backbone, "head": head, "widths": [6, 8], "precision": "float32"}
    inner = {"optimizer": optimizer, "rate": 0.01, "steps": 3, "batch_size": 6}
    recipe = Recipe.from_dict({"network": network, "task": {"ways": 3, "shots": 3}, "inner": inner})
    return recipe.with_overrides(overrides or {})


def make_task(recipe, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.integers(0, 256, (18, *INPUT_SHAPE), np.uint8)
    labels = np.arange(18) % 3
    indexer = create_batch_indexer(
        recipe.network.objective, steps=recipe.inner.steps, shots=3, batch_size=6
    )
    batch_indices = indexer.make_batch_indices(labels, rng)
    return make_classification_batches(inputs, labels, batch_indices, recipe.augment, rng)


def compute_delta(recipe, meta_step=0, initial_moment=0.0):
    """Return the initial parameters and their delta on `make_task(recipe)`."""
    inner_loop = InnerLoop(recipe, INPUT_SHAPE)
    initial = inner_loop.create_initial_parameters()
    initial = initial._replace(moments=initial.moments + initial_moment)
    [result] = inner_loop.compute_deltas(initial, meta_step, [make_task(recipe)])
    return initial, result.delta


def compute_prototype_logits_by_loop(embeddings, labels, scale):
    normalized = tf.math.l2_normalize(embeddings, 1)
    rows = []
    for index in range(len(labels)):
        masks = [(labels == way) & (np.arange(len(labels)) != index) for way in range(3)]
        means = tf.stack([tf.reduce_mean(normalized[mask], 0) for mask in masks])
        rows.append(scale * tf.linalg.matvec(tf.math.l2_normalize(means, 1), normalized[index]))
    return tf.stack(rows)


def train_eagerly(recipe, optimizer_step=0, initial_moment=0.0):
    """Return the parameters before and after each step, and Adam's final moments."""
    network = network_builder.build_portable_network(recipe, INPUT_SHAPE)
    variables = network.trainable_variables
    if recipe.inner.optimizer == "adam":
        optimizer = keras.optimizers.Adam(recipe.inner.rate, beta_1=0.0, epsilon=1e-8)
    else:
        optimizer = keras.optimizers.SGD(recipe.inner.rate)
    optimizer.build(variables)
    optimizer.iterations.assign(optimizer_step)
    moments = getattr(optimizer, "_velocities", [])
    for moment in moments:
        moment.assign(np.full(moment.shape, initial_moment))
    trajectory = [read_parameters(network)]
    batches = make_task(recipe)
    for inputs, labels in zip(batches.inputs, batches.labels, strict=True):
        with tf.GradientTape() as tape:
            logits = network(inputs.astype(np.float32) / 255, training=True)
            if recipe.network.head == "prototype":
                logits = compute_prototype_logits_by_loop(logits, labels, recipe.network.scale)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)
        optimizer.apply(tape.gradient(loss, variables), variables)
        trajectory.append(read_parameters(network))
    return trajectory, np.concatenate([[], *(np.ravel(moment.numpy()) for moment in moments)])


def assert_deltas_close(actual, expected):
    assert np.abs(expected).max() > 1e-4
    np.testing.assert_allclose(actual, expected, rtol=0.01, atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(
    ("backbone", "head", "stem"),
    [
        ("paper", "linear", "strided"),
        ("resnet", "prototype", "strided"),
        ("resnet", "prototype", "fixed"),
        ("tutorial", "prototype", "strided"),
    ],
)
def test_compute_deltas_matches_eager_keras(backbone, head, stem, optimizer):
    recipe = make_recipe(backbone, head, optimizer, {"network.stem": stem})
    # From zero moments, Adam would turn the rounding error of a zero gradient into a full step.
    initial, delta = compute_delta(recipe, meta_step=7, initial_moment=1e-4)
    (first, *_, last), moments = train_eagerly(recipe, optimizer_step=7 * 3, initial_moment=1e-4)
    np.testing.assert_array_equal(initial.weights, first.weights)
    assert_deltas_close(delta.weights, last.weights - first.weights)
    assert_deltas_close(delta.statistics, last.statistics - first.statistics)
    np.testing.assert_allclose(initial.moments + delta.moments, moments, rtol=0.01)


def test_compute_deltas_matches_adam_formula():
    _, sgd_delta = compute_delta(make_recipe("mlp", "linear", "sgd", {"inner.steps": 1}))
    gradient = -sgd_delta.weights / 0.01
    recipe = make_recipe("mlp", "linear", "adam", {"inner.steps": 1})
    initial, delta = compute_delta(recipe, meta_step=9, initial_moment=0.01)
    moments = 0.999 * 0.01 + 0.001 * gradient**2
    expected = -0.01 * gradient / np.sqrt(moments / (1 - 0.999**10))  # this is the tenth step
    np.testing.assert_allclose(initial.moments + delta.moments, moments, rtol=1e-3)
    np.testing.assert_allclose(delta.weights, expected, rtol=1e-2, atol=1e-6)


def test_compute_deltas_approximates_float32_in_bfloat16(monkeypatch):
    monkeypatch.setattr(network_builder, "has_native_bfloat16", lambda: True)
    recipe = make_recipe("resnet", "prototype", "sgd")
    _, expected = compute_delta(recipe)
    _, actual = compute_delta(recipe.with_overrides({"network.precision": "auto"}))
    error = np.linalg.norm(actual.weights - expected.weights)
    assert 0 < error < 0.3 * np.linalg.norm(expected.weights)


def test_compute_deltas_returns_last_step_for_first_order_maml():
    recipe = make_recipe("mlp", "linear", "sgd", {"meta.first_order_maml": True})
    (*_, penultimate, last), _ = train_eagerly(recipe)
    _, delta = compute_delta(recipe)
    assert_deltas_close(delta.weights, last.weights - penultimate.weights)


def test_compute_deltas_is_independent_of_other_tasks():
    overrides = {"network.precision": "auto", "augment.affine": 0.1}
    recipe = make_recipe("resnet", "prototype", "adam", overrides)
    inner_loop = InnerLoop(recipe, INPUT_SHAPE)
    initial = inner_loop.create_initial_parameters()
    tasks = [make_task(recipe, seed) for seed in range(3)]
    first_two, third = inner_loop.compute_deltas(initial, 5, tasks)
    [alone] = inner_loop.compute_deltas(initial, 5, tasks[2:], first_task_index=2)
    np.testing.assert_equal(alone.delta, third.delta)
    assert (first_two.delta.weights != 2 * third.delta.weights).any()
