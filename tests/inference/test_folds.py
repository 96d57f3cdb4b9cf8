import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from reptile.inference import folds as folds_module
from reptile.inference.folds import assign_folds, find_duplicate_groups
from reptile.modeling.calibration import Calibration

# Each example is (label, variant); equal pairs are duplicates.
EXAMPLES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), min_size=1, max_size=40)


def create_folds(examples):
    labels = np.array([label for label, _ in examples])
    group_ids = np.array([examples.index(example) for example in examples])
    return labels, group_ids, assign_folds(labels, group_ids, np.arange(len(examples)))


@given(EXAMPLES)
def test_assign_folds_trains_on_every_class(examples):
    labels, _, folds = create_folds(examples)
    for fold in folds:
        assert set(labels[fold.train_indices]) == set(labels)


@given(EXAMPLES)
def test_assign_folds_keeps_duplicate_groups_together(examples):
    _, group_ids, folds = create_folds(examples)
    for fold in folds:
        assert set(group_ids[fold.train_indices]).isdisjoint(group_ids[fold.validation_indices])


@given(EXAMPLES)
def test_assign_folds_holds_out_each_example_at_most_once(examples):
    _, _, folds = create_folds(examples)
    indices = [index for fold in folds for index in fold.validation_indices]
    assert len(indices) == len(set(indices))


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 15)), min_size=1, max_size=60))
def test_find_duplicate_groups_equals_connected_components(examples):
    labels, steps = np.array(examples).T
    # One step of 0.1 radians is a cosine distance of 0.005, and two steps are 0.02.
    embeddings = np.column_stack([np.cos(0.1 * steps), np.sin(0.1 * steps)]).astype(np.float32)
    calibration = Calibration(mean_similarity=0.9)  # a threshold of 0.01
    indices = np.arange(len(labels))
    window = 6
    class_positions = np.array([(labels[:index] == labels[index]).sum() for index in indices])
    is_edge = (
        (abs(steps[:, None] - steps) <= 1)
        & (labels[:, None] == labels)
        & (abs(class_positions[:, None] - class_positions) <= window)
    )
    _, components = connected_components(is_edge)
    expected = [components.tolist().index(component) for component in components]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folds_module, "_COMPARISON_WINDOW", window)
        patch.setattr(folds_module, "_BLOCK_SIZE", 4)
        group_ids = find_duplicate_groups(embeddings, labels, indices, calibration)
    assert group_ids.tolist() == expected
