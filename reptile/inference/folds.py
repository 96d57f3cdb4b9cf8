"""Cross-validation folds that keep near-duplicates together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.modeling.calibration import Calibration
from reptile.system.arrays import BoolArray, Float32Array, IndexArray

FOLD_COUNT = 5
SUFFICIENT_VALIDATION_SIZE = 400  # held-out examples; more add little to a calibration

_DUPLICATE_DISTANCE_FRACTION = 0.1  # of the mean cosine distance within a class
_MIN_DUPLICATE_DISTANCE = 1e-5  # absorbs rounding
_COMPARISON_WINDOW = 2000  # preceding examples of its class that an example is compared with
_BLOCK_SIZE = 256  # examples compared in one matrix product


class Fold(NamedTuple):
    """The example indices on the two sides of one split."""

    train_indices: IndexArray
    validation_indices: IndexArray


def find_duplicate_groups(
    embeddings: Float32Array, labels: IndexArray, indices: IndexArray, calibration: Calibration
) -> IndexArray:
    """Group the near-duplicates within each class, such as frames of one video.

    Args:
        embeddings: Unit embeddings, shape (examples, width).
        labels: Class indices, shape (examples,).
        indices: Sorted indices of the examples to group. Each other one is its own group.
        calibration: The model's calibration, which sets the distance threshold.

    Returns:
        For each example, the index of the first example of its group, shape (examples,).
    """
    max_distance = _DUPLICATE_DISTANCE_FRACTION * (1 - calibration.mean_similarity)
    min_similarity = 1 - max(max_distance, _MIN_DUPLICATE_DISTANCE)
    group_ids = np.arange(len(labels))
    class_index = ClassIndex.from_labels(labels[indices])
    for members in np.split(indices[class_index.rows], class_index.starts[1:]):
        group_ids[members] = members[_group_embeddings(embeddings[members], min_similarity)]
    return group_ids


def _group_embeddings(embeddings: Float32Array, min_similarity: float) -> IndexArray:
    """Label the connected components of the similarity graph by their first index.

    This is union-find in which every example inside the window points directly at its root, so
    the cost of an example is bounded by the window and not by the size of its class.
    """
    parents = np.arange(len(embeddings))
    for index, is_neighbor in enumerate(_find_preceding_neighbors(embeddings, min_similarity)):
        window_roots = parents[index - len(is_neighbor) : index]  # a view
        neighbor_roots = window_roots[is_neighbor]
        if len(neighbor_roots) == 0:
            continue
        root = neighbor_roots.min()
        parents[index] = root
        merged_roots = neighbor_roots[neighbor_roots != root]
        if len(merged_roots) > 0:  # this example connects several groups
            window_roots[np.isin(window_roots, merged_roots)] = root
            parents[merged_roots] = root
    for index, parent in enumerate(parents.tolist()):  # a parent precedes its children
        parents[index] = parents[parent]
    return parents


def _find_preceding_neighbors(
    embeddings: Float32Array, min_similarity: float
) -> Iterator[BoolArray]:
    """Yield, for each example, which of those in the window before it are its near-duplicates."""
    for start in range(0, len(embeddings), _BLOCK_SIZE):
        stop = start + _BLOCK_SIZE
        first_compared = max(0, start - _COMPARISON_WINDOW)
        is_neighbor = embeddings[start:stop] @ embeddings[first_compared:stop].T > min_similarity
        for own_column, row in enumerate(is_neighbor, start - first_compared):
            yield row[max(0, own_column - _COMPARISON_WINDOW) : own_column]


def assign_folds(labels: IndexArray, group_ids: IndexArray, indices: IndexArray) -> list[Fold]:
    """Split examples into stratified folds by duplicate group.

    Args:
        labels: Class indices, shape (examples,).
        group_ids: The result of `find_duplicate_groups`, shape (examples,).
        indices: The examples to split.

    Returns:
        Up to FOLD_COUNT folds, each with every class on its training side. A class with only
        one group is never held out, so the list is empty if all classes are such.
    """
    representatives = np.unique(group_ids[indices])
    # Consecutive files are often similar, so they are shuffled within their class.
    representatives = np.random.default_rng(0).permutation(representatives)
    representatives = representatives[np.argsort(labels[representatives], kind="stable")]
    group_labels = labels[representatives]
    representatives = representatives[np.bincount(group_labels)[group_labels] > 1]

    fold_by_group = np.full(len(labels), -1)
    fold_by_group[representatives] = np.arange(len(representatives)) % FOLD_COUNT
    fold_ids = fold_by_group[group_ids[indices]]
    return [
        Fold(indices[fold_ids != fold_id], indices[fold_ids == fold_id])
        for fold_id in range(min(FOLD_COUNT, len(representatives)))
    ]


def select_folds(folds: Sequence[Fold], validation_size: int) -> list[Fold]:
    """Select the first folds that together hold out enough examples.

    Args:
        folds: The result of `assign_folds`.
        validation_size: Number of held-out examples after which no further fold is selected.

    Returns:
        The selected folds, each subsampled to under twice SUFFICIENT_VALIDATION_SIZE.
    """
    selected_folds = []
    selected_size = 0
    for fold in folds:
        if selected_size >= validation_size:
            break
        stride = 1 + len(fold.validation_indices) // (2 * SUFFICIENT_VALIDATION_SIZE)
        validation_indices = fold.validation_indices[::stride]
        selected_folds.append(Fold(fold.train_indices, validation_indices))
        selected_size += len(validation_indices)
    return selected_folds
