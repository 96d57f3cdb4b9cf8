import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reptile.config import load_recipe
from reptile.sampling.batches import QUERY, create_batch_indexer, make_support_batches


@given(example_count=st.integers(1, 30), steps=st.integers(1, 8), batch_size=st.integers(1, 12))
def test_shuffled_indexer_finishes_epoch_before_repeating(example_count, steps, batch_size):
    indexer = create_batch_indexer("cross_entropy", steps=steps, shots=1, batch_size=batch_size)
    indices = indexer.make_batch_indices(np.zeros(example_count, int), np.random.default_rng(0))
    assert indices.shape == (steps, batch_size)
    epochs = np.split(indices.ravel(), range(example_count, indices.size, example_count))
    assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


def test_balanced_indexer_wraps_around_small_class():
    indexer = create_batch_indexer("prototypical", steps=2, shots=2, batch_size=99)
    indices = indexer.make_batch_indices(np.array([0, 0, 0, 0, 1, 1, 1]), np.random.default_rng(0))
    assert indices.tolist() == [[0, 1, 4, 5], [2, 3, 6, 4]]


def test_make_support_batches_uses_evaluation_settings():
    recipe = load_recipe("tutorial", {"evaluation": {"inner_steps": 3, "batch_size": 4}})
    batches = make_support_batches(np.eye(6), np.arange(6), recipe, np.random.default_rng(0))
    assert batches.labels.shape == (3, 4)
    assert (batches.inputs.argmax(-1) == batches.labels).all()


def test_make_support_batches_repeats_regression_support_set():
    recipe = load_recipe("paper-sines", {"evaluation.inner_steps": 3})
    targets = np.array([0.5, 2.0])
    batches = make_support_batches(np.eye(2), targets, recipe, np.random.default_rng(0))
    assert batches.labels.tolist() == [[[0.5, QUERY], [2.0, QUERY]]] * 3
