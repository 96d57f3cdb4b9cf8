"""The mapping from classes, or a table's tasks, to row indices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from reptile.system.arrays import AnyArray, BoolArray, IndexArray


@dataclass(frozen=True)
class ClassIndex:
    """The row indices of each class.

    Attributes:
        names: Class names, shape (classes,).
        groups: The group of each class, such as its alphabet, shape (classes,).
        starts: Where each class begins in `rows`, shape (classes,).
        sizes: The number of rows of each class, shape (classes,).
        rows: Row indices in class order. It may also hold rows of unselected classes.
    """

    names: AnyArray
    groups: AnyArray
    starts: IndexArray
    sizes: IndexArray
    rows: IndexArray

    @classmethod
    def from_labels(cls, labels: AnyArray, order: AnyArray | None = None) -> Self:
        """Index rows by their labels.

        Args:
            labels: The class of each row, shape (rows,).
            order: Sort key within a class, shape (rows,). By default rows keep their order.

        Returns:
            An index with sorted class names and no groups.
        """
        names, sizes = np.unique(labels, return_counts=True)
        rows = np.argsort(labels, kind="stable") if order is None else np.lexsort((order, labels))
        return cls(names, np.full(len(names), ""), sizes.cumsum() - sizes, sizes, rows)

    def __len__(self) -> int:
        return len(self.names)

    def select_classes(self, mask: BoolArray) -> Self:
        """Return the index of the classes for which `mask`, shape (classes,), is true."""
        return type(self)(
            self.names[mask], self.groups[mask], self.starts[mask], self.sizes[mask], self.rows
        )

    @cached_property
    def group_members(self) -> list[IndexArray]:
        """The class indices of each group, with groups sorted by name."""
        _, group_sizes = np.unique(self.groups, return_counts=True)
        return np.split(np.argsort(self.groups, kind="stable"), group_sizes.cumsum()[:-1])

    @cached_property
    def all_rows(self) -> IndexArray:
        """The row indices of all classes, in class order."""
        return np.concatenate([self.get_class_rows(index) for index in range(len(self))])

    def get_class_rows(self, class_index: int) -> IndexArray:
        """Return the row indices of the class at `class_index`."""
        start = self.starts[class_index]
        return self.rows[start : start + self.sizes[class_index]]

    def sample_rows(
        self, rng: np.random.Generator, class_indices: IndexArray, counts: IndexArray
    ) -> IndexArray:
        """Sample rows without replacement, in time independent of the class sizes.

        Args:
            rng: The source of randomness.
            class_indices: The classes to sample from, shape (ways,).
            counts: The number of rows to sample from each, shape (ways,).

        Returns:
            Row indices, class by class, shape (counts.sum(),).
        """
        class_sizes = self.sizes[class_indices].tolist()
        offsets = [
            rng.choice(class_size, count, replace=False)
            for class_size, count in zip(class_sizes, counts.tolist(), strict=True)
        ]
        positions: IndexArray = self.starts[class_indices].repeat(counts) + np.concatenate(offsets)
        return self.rows[positions]
