"""Sums a meta-step's deltas in a binary tree that the task indices fix.

Tasks 0 and 1 are added, then 2 and 3, then those two sums, and so on. Floating-point addition is
not associative, so this is what keeps the weights bit-identical on any number of workers.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters


class PartialSum(NamedTuple):
    """The summed deltas and losses of `task_count` consecutive tasks from `first_task_index`."""

    first_task_index: int
    task_count: int
    delta: Parameters
    loss: float


def merge_partial_sums(*groups: Iterable[PartialSum]) -> list[PartialSum]:
    """Add every pair of partial sums that are siblings in the tree, until none is left.

    Args:
        *groups: Partial sums that are in task order when chained.

    Returns:
        The remaining partial sums, in task order.
    """
    stack: list[PartialSum] = []
    for partial_sum in chain(*groups):
        while stack and _are_siblings(stack[-1], partial_sum):
            partial_sum = _add_partial_sums(stack.pop(), partial_sum)
        stack.append(partial_sum)
    return stack


def compute_mean(partial_sums: Sequence[PartialSum]) -> tuple[Parameters, float]:
    """Return the mean delta and mean loss, from the merged sums of all of a step's tasks."""
    total = reduce(_add_partial_sums, partial_sums)
    mean_delta = Parameters(*(vector / np.float32(total.task_count) for vector in total.delta))
    return mean_delta, total.loss / total.task_count


def _add_partial_sums(left: PartialSum, right: PartialSum) -> PartialSum:
    return PartialSum(
        first_task_index=left.first_task_index,
        task_count=left.task_count + right.task_count,
        delta=Parameters(*map(np.add, left.delta, right.delta, strict=True)),
        loss=left.loss + right.loss,
    )


def _are_siblings(left: PartialSum, right: PartialSum) -> bool:
    is_adjacent = left.first_task_index + left.task_count == right.first_task_index
    is_left_child = left.first_task_index % (2 * left.task_count) == 0
    return is_adjacent and is_left_child and left.task_count == right.task_count
