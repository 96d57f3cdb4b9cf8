from dataclasses import replace

import numpy as np
import pytest

from reptile.config import AugmentationConfig, TaskConfig, load_recipe
from reptile.data.class_index import ClassIndex
from reptile.sampling.batches import BalancedBatchIndexer
from reptile.sampling.task_samplers import ClassificationTaskSampler, create_task_sampler
from tests.support.datasets import VISIT_COLUMNS, make_visit_table


def sample_task_rows(sampler):
    """Return the rows of 100 tasks, from a sampler whose inputs hold their own row index."""
    return [sampler.sample_task(step, 0).inputs.ravel().astype(int) for step in range(100)]


def create_indexed_sampler(class_index, task, inner_steps=2):
    return ClassificationTaskSampler(
        np.arange(len(class_index.rows))[:, None],
        class_index,
        task=task,
        augmentation=AugmentationConfig(),
        batch_indexer=BalancedBatchIndexer(inner_steps, task.shots),
        seed=0,
    )


def get_row_classes(store):
    return np.arange(len(store.names)).repeat(np.diff(store.offsets))


@pytest.fixture(scope="module", params=["quick", "paper-5way"])
def store_task_rows(store, request):
    indexed_store = replace(store, inputs=np.arange(len(store.inputs)).reshape(-1, 1, 1, 1))
    recipe = load_recipe(request.param, {"task.ways": 5})
    return sample_task_rows(create_task_sampler(indexed_store, recipe))


def test_task_sampler_covers_exactly_the_train_split(store, store_task_rows):
    sampled_classes = get_row_classes(store)[np.ravel(store_task_rows)]
    assert set(sampled_classes) == set(np.flatnonzero(store.splits == "train"))


def test_task_sampler_samples_without_replacement(store, store_task_rows):
    for rows in store_task_rows:
        assert len(set(rows)) == len(rows)
        assert len(set(get_row_classes(store)[rows])) == 5


def test_task_sampler_repeats_examples_of_small_class_only():
    class_index = ClassIndex.from_labels(np.arange(10).repeat([2] + [20] * 9))
    sampler = create_indexed_sampler(class_index, TaskConfig(ways=10), inner_steps=4)
    assert {len(set(rows)) for rows in sample_task_rows(sampler)} == {2 + 9 * 8}


@pytest.mark.parametrize(("grouped", "group_counts"), [(1, {2}), (0, {3, 4, 5, 6})])
def test_task_sampler_uses_fewest_groups_when_grouped(grouped, group_counts):
    labels = np.arange(30).repeat(8)
    class_index = replace(ClassIndex.from_labels(labels), groups=np.arange(30) // 5)
    sampler = create_indexed_sampler(class_index, TaskConfig(ways=8, grouped=grouped))
    assert {len(set(labels[rows] // 5)) for rows in sample_task_rows(sampler)} <= group_counts


def test_sample_task_depends_only_on_seed_step_and_index(store):
    def serialize_task(seed, step, task_index):
        sampler = create_task_sampler(store, load_recipe("quick", {"task.ways": 5, "seed": seed}))
        return b"".join(array.tobytes() for array in sampler.sample_task(step, task_index))

    arguments = [(1, 2, 3), (0, 2, 3), (1, 3, 2), (1, 2, 0)]
    assert serialize_task(1, 2, 3) == serialize_task(1, 2, 3)
    assert len({serialize_task(*values) for values in arguments}) == 4


def test_regression_task_sampler_pads_with_rows_of_same_train_task(build_store):
    store = build_store(make_visit_table(), **VISIT_COLUMNS)
    indexed_store = replace(store, inputs=np.arange(len(store.inputs), dtype=np.float32)[:, None])
    sampler = create_task_sampler(indexed_store, load_recipe("table", {"augment.task_shift": 0}))
    for rows in sample_task_rows(sampler):
        [task] = set(get_row_classes(store)[rows])
        assert store.splits[task] == "train"
