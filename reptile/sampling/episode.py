"""A few-shot episode, as row indices and as arrays of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.errors import UserError
from reptile.system.arrays import AnyArray, IndexArray

PADDING_INDEX = -1  # fills the unused cells of an index grid


@dataclass(frozen=True)
class Episode:
    """One few-shot problem: a labeled support set, and queries to predict.

    Attributes:
        support_inputs: Shape (ways × shots, ...).
        support_labels: Indices into `classes`, or regression targets, shape (ways × shots,).
        query_inputs: Shape (ways × queries, ...).
        query_labels: Indices into `classes`, or regression targets, shape (ways × queries,).
        classes: The original labels, shape (ways,). For regression, the one task ID.
        support_rows: Row indices in the dataset, shape (ways × shots,).
        query_rows: Row indices in the dataset, shape (ways × queries,).
        preprocessing: The preprocessing already applied to the inputs, or None for raw inputs.
        marks: Fingerprints of the support examples, shape (ways × shots,), if from a store.
    """

    support_inputs: AnyArray
    support_labels: AnyArray
    query_inputs: AnyArray
    query_labels: AnyArray
    classes: AnyArray
    support_rows: IndexArray
    query_rows: IndexArray
    preprocessing: InputSpec | None = None
    marks: Fingerprints | None = None

    def to_arrays(self) -> dict[str, AnyArray]:
        """Return the inputs, labels, classes and rows under their `tf.data` keys."""
        return {
            "support_inputs": self.support_inputs,
            "support_labels": self.support_labels,
            "query_inputs": self.query_inputs,
            "query_labels": self.query_labels,
            "classes": self.classes,
            "support_rows": self.support_rows,
            "query_rows": self.query_rows,
        }

    @classmethod
    def stack(cls, episodes: Sequence[Self]) -> Self:
        """Stack episodes along a new leading axis.

        Args:
            episodes: At least one episode.

        Returns:
            An episode whose arrays have shape (len(episodes), ...).

        Raises:
            UserError: If the episodes differ in ways, support size or query count.
        """
        sizes = {
            (len(episode.classes), len(episode.support_labels), len(episode.query_labels))
            for episode in episodes
        }
        if len(sizes) > 1:
            raise UserError(
                f"Cannot stack episodes of {len(sizes)} different sizes. Use a list of episodes."
            )
        arrays = [episode._get_array_fields() for episode in episodes]
        stacked = {name: np.stack([fields[name] for fields in arrays]) for name in arrays[0]}
        return episodes[0]._with_array_fields(stacked)

    def unstack(self) -> list[Self]:
        """Split stacked episodes along the leading axis. An unstacked episode gives `[self]`."""
        if self.support_labels.ndim == 1:
            return [self]
        arrays = self._get_array_fields()
        return [
            self._with_array_fields({name: array[index] for name, array in arrays.items()})
            for index in range(len(self.classes))
        ]

    def _get_array_fields(self) -> dict[str, AnyArray]:
        arrays = self.to_arrays()
        if self.marks is not None:
            arrays["marks"] = self.marks
        return arrays

    def _with_array_fields(self, arrays: dict[str, AnyArray]) -> Self:
        return replace(self, **arrays)  # type: ignore[arg-type]


class EpisodeIndices(NamedTuple):
    """An episode as indices into an array of inputs.

    Attributes:
        classes: The original labels, shape (ways,).
        support_indices: Shape (support examples,).
        support_labels: Indices into `classes`, or regression targets, shape (support examples,).
        query_indices: Shape (queries,).
        query_labels: Indices into `classes`, or regression targets, shape (queries,).
    """

    classes: AnyArray
    support_indices: IndexArray
    support_labels: AnyArray
    query_indices: IndexArray
    query_labels: AnyArray

    @classmethod
    def from_grid(
        cls, classes: AnyArray, grid: IndexArray, max_shots: int, targets: AnyArray | None
    ) -> Self:
        """Unpack a padded index grid.

        Args:
            classes: The original label of each grid row, shape (ways,).
            grid: Shape (ways, max_shots + queries), with PADDING_INDEX in unused cells.
                Trailing rows may be all padding.
            max_shots: Number of leading columns that hold the support set.
            targets: Regression targets, shape (examples,), or None for classification.

        Returns:
            The episode without padding.
        """
        support_grid = grid[:, :max_shots]
        query_grid = grid[:, max_shots:]
        support_cells = (support_grid != PADDING_INDEX).nonzero()
        query_cells = (query_grid != PADDING_INDEX).nonzero()
        support_indices = support_grid[support_cells]
        query_indices = query_grid[query_cells]
        if targets is None:
            support_labels = support_cells[0]
            query_labels = query_cells[0]
            classes = classes[: query_labels[-1] + 1]
        else:
            support_labels = targets[support_indices]
            query_labels = targets[query_indices]
        return cls(classes, support_indices, support_labels, query_indices, query_labels)

    def to_bytes(self) -> bytes:
        """Return bytes that identify this episode's examples and classes, for hashing."""
        class_bytes = ascii(self.classes.tolist()).encode()
        return self.support_indices.tobytes() + self.query_indices.tobytes() + class_bytes

    def gather_episode(
        self,
        inputs: AnyArray,
        rows: IndexArray | None = None,
        fingerprints: Fingerprints | None = None,
        input_spec: InputSpec | None = None,
    ) -> Episode:
        """Copy this episode's examples out of `inputs`.

        Args:
            inputs: Shape (examples, ...).
            rows: Dataset row index of each input, shape (examples,). Default: its own index.
            fingerprints: Shape (examples,), if known.
            input_spec: The preprocessing already applied to `inputs`, if any.

        Returns:
            The episode with its inputs.
        """
        return Episode(
            support_inputs=inputs.take(self.support_indices, axis=0),
            support_labels=self.support_labels,
            query_inputs=inputs.take(self.query_indices, axis=0),
            query_labels=self.query_labels,
            classes=self.classes,
            support_rows=self.support_indices if rows is None else rows[self.support_indices],
            query_rows=self.query_indices if rows is None else rows[self.query_indices],
            preprocessing=input_spec,
            marks=None if fingerprints is None else fingerprints[self.support_indices],
        )
