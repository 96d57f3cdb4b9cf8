"""`EpisodeLoader`: seeded episodes, sampled on demand."""

import copy
import itertools
import operator
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.labels import validate_labels
from reptile.data.store import Store
from reptile.errors import UserError, format_list, validate_integer
from reptile.sampling.episode import PADDING_INDEX, Episode, EpisodeIndices
from reptile.sampling.episode_samplers import (
    ClassificationEpisodeSampler,
    IntOrRange,
    IntRange,
    RegressionEpisodeSampler,
)
from reptile.sampling.episode_set import EpisodeSet
from reptile.system.arrays import AnyArray, IndexArray
from reptile.system.files import PathLike
from reptile.system.rng import RandomStream, create_rng

if TYPE_CHECKING:
    import tensorflow as tf

type Dataset = tf.data.Dataset  # lazy, so that a signature can be inspected without TensorFlow

DEFAULT_WAYS = 5


class EpisodeLoader:
    """Seeded N-way K-shot episodes. Episode i depends only on the data, the seed and i.

    Example:
        >>> loader = EpisodeLoader(features, labels, ways=5, shots=1, seed=0)
        >>> next(loader).support_labels
        array([0, 1, 2, 3, 4])
    """

    def __init__(
        self,
        features: Any,
        labels: Any,
        ways: IntOrRange | None = None,
        shots: IntOrRange = 5,
        queries: int = 15,
        seed: int | None = None,
        *,
        episodes: int | None = None,
        within_group: bool = False,
        targets: Any = None,
        order: Any = None,
    ) -> None:
        """Index the labels, and validate that every episode can be sampled.

        Args:
            features: Feature rows or images, shape (examples, ...).
            labels: Integer or string class labels, shape (examples,). With `targets`, task IDs.
                Given a `ClassIndex` instead, the arrays are used without validation or copying.
            ways: Classes per episode, or a (minimum, maximum) pair. Default: 5.
            shots: Support examples per class, or a pair from which each class samples its own.
            queries: Query examples per class.
            seed: Random seed. Default: a new random one.
            episodes: Number of episodes. Default: unbounded.
            within_group: Whether all classes of an episode come from one group of a store.
            targets: Regression targets, shape (examples,). An episode is then rows of one task,
                and its labels are their targets.
            order: Timestamps, shape (examples,). Support rows then strictly precede query rows.

        Raises:
            UserError: If an argument is invalid, or the data is too small for such episodes.
        """
        validate_integer("queries", queries, minimum=1)
        if episodes is not None:
            validate_integer("episodes", episodes, minimum=1)
        if seed is not None:
            validate_integer("seed", seed, minimum=0)
        if isinstance(labels, ClassIndex):
            class_index = labels
        else:
            features = _validate_features(features)
            targets = _validate_numeric_column("targets", targets, len(features))
            order = _validate_numeric_column("order", order, len(features))
            class_index = ClassIndex.from_labels(validate_labels(labels, len(features)), order)

        self._sampler: ClassificationEpisodeSampler | RegressionEpisodeSampler
        if targets is None and order is None:
            ways = DEFAULT_WAYS if ways is None else ways
            way_range = IntRange.parse("ways", ways, 2)
            shot_range = IntRange.parse("shots", shots, 1)
            self._sampler = ClassificationEpisodeSampler(
                class_index, way_range, shot_range, queries, within_group=within_group
            )
        else:
            _validate_regression_options(targets, ways, within_group=within_group)
            ways = 1
            shot_range = IntRange.parse("shots", shots, 0)
            self._sampler = RegressionEpisodeSampler(class_index, order, shot_range, queries)

        self.inputs: AnyArray = features
        self.ways = ways
        self.shots = shots
        self.queries = queries
        self.episodes = episodes
        self.seed = secrets.randbits(63) if seed is None else seed
        self.within_group = within_group
        self.split = ""
        self._targets: AnyArray | None = targets
        self._input_spec: InputSpec | None = None
        self._fingerprints: Fingerprints | None = None
        # Episode i of this loader is episode `_offset + i * _stride` of the seed's sequence.
        self._offset = 0
        self._stride = 1
        self._next_index = 0

    @classmethod
    def from_store(cls, store: Store | PathLike, split: str = "train", **options: Any) -> Self:
        """Create a loader on one split of a store.

        Args:
            store: A store, or its path.
            split: "train", "validation", "test" or "all".
            **options: The constructor's `ways`, `shots`, `queries`, `seed`, `episodes` and
                `within_group`.

        Returns:
            A loader whose episodes record the store's preprocessing.

        Raises:
            UserError: If the split is unknown, or too small for such episodes.
        """
        if not isinstance(store, Store):
            store = Store.open(store)
        return cls.from_class_index(
            store.inputs,
            store.get_class_index(split),
            split=split,
            input_spec=store.preprocessing,
            fingerprints=store.fingerprints,
            targets=store.targets,
            order=store.timestamps,
            **options,
        )

    @classmethod
    def from_class_index(
        cls,
        inputs: AnyArray,
        class_index: ClassIndex,
        *,
        split: str,
        input_spec: InputSpec | None = None,
        fingerprints: Fingerprints | None = None,
        **options: Any,
    ) -> Self:
        """Create a loader on indexed inputs, which are neither validated nor read up front.

        Args:
            inputs: Shape (examples, ...).
            class_index: The rows of `inputs` that may be sampled, by class or task.
            split: The split's name, which scores and saved episodes record.
            input_spec: The preprocessing already applied to `inputs`, if any.
            fingerprints: Shape (examples,), if known.
            **options: The constructor's arguments from `ways` on.

        Returns:
            The loader.

        Raises:
            UserError: If the classes are too few or too small for such episodes.
        """
        loader = cls(inputs, class_index, **options)
        loader.split = split
        loader._input_spec = input_spec
        loader._fingerprints = fingerprints
        return loader

    def __getitem__(self, episode_index: int) -> Episode:
        if self.episodes is not None:
            episode_index = range(self.episodes)[operator.index(episode_index)]
        elif episode_index < 0:
            raise IndexError(f"Index {episode_index} is negative, but this loader is unbounded.")
        indices = self.get_indices(episode_index)
        return indices.gather_episode(self.inputs, None, self._fingerprints, self._input_spec)

    def __next__(self) -> Episode:
        if self._next_index == self.episodes:
            raise StopIteration
        self._next_index += 1
        return self[self._next_index - 1]

    def __iter__(self) -> Iterator[Episode]:
        """Iterate from episode 0, without advancing `next(loader)`."""
        episode_indices = itertools.count() if self.episodes is None else range(self.episodes)
        return (self[episode_index] for episode_index in episode_indices)

    def __len__(self) -> int:
        if self.episodes is None:
            raise TypeError("This loader is unbounded; pass episodes=N to give it a length.")
        return self.episodes

    def __bool__(self) -> bool:
        return True

    def get_indices(self, episode_index: int) -> EpisodeIndices:
        """Return episode `episode_index` as indices into `inputs`, without copying examples."""
        classes, grid = self._sample_grid(episode_index)
        class_names = self._sampler.class_index.names[classes]
        max_shots = self._sampler.shots.maximum
        return EpisodeIndices.from_grid(class_names, grid, max_shots, self._targets)

    def batch(self, size: int) -> Episode:
        """Take the next episodes, stacked along a leading axis.

        Args:
            size: Number of episodes. The last batch of a bounded loader may be smaller.

        Returns:
            An episode whose arrays have shape (size, ...).

        Raises:
            StopIteration: If the loader is exhausted.
            UserError: If `size` is not a positive integer, or the episodes differ in size.
        """
        validate_integer("size", size, minimum=1)
        if self.episodes is not None:
            size = min(size, self.episodes - self._next_index)
        if size == 0:
            raise StopIteration
        return Episode.stack([next(self) for _ in range(size)])

    def reset(self) -> None:
        """Make `next` and `batch` start again from episode 0."""
        self._next_index = 0

    def streams(self, count: int) -> list[Self]:
        """Partition the episodes round-robin, for parallel workers.

        Args:
            count: Number of loaders.

        Returns:
            Independent loaders. Loader i yields episodes i, i + count, i + 2 × count and so on.
        """
        validate_integer("count", count, minimum=1)
        streams = [copy.copy(self) for _ in range(count)]
        for stream_index, stream in enumerate(streams):
            stream._offset = self._offset + stream_index * self._stride
            stream._stride = self._stride * count
            if self.episodes is not None:
                stream.episodes = len(range(stream_index, self.episodes, count))
            stream.reset()
        return streams

    def take(self, count: int | None = None) -> EpisodeSet:
        """Copy the first episodes into a set that can be saved or evaluated.

        Args:
            count: Maximum number of episodes. Default: all episodes of a bounded loader.

        Returns:
            The episodes, with each distinct example stored once.
        """
        if count is None:
            count = len(self)
        validate_integer("count", count, minimum=1)
        if self.episodes is not None:
            count = min(count, self.episodes)
        max_shots = self._sampler.shots.maximum
        classes = np.zeros((count, self._sampler.ways.maximum), int)
        grids = np.full((*classes.shape, max_shots + self.queries), PADDING_INDEX)
        for episode_index in range(count):
            episode_classes, grid = self._sample_grid(episode_index)
            classes[episode_index, : len(grid)] = episode_classes
            grids[episode_index, : len(grid)] = grid
        is_filled = grids != PADDING_INDEX
        rows = np.unique(grids[is_filled])
        return EpisodeSet(
            inputs=self.inputs[rows],
            rows=rows,
            positions=np.where(is_filled, rows.searchsorted(grids), PADDING_INDEX),
            classes=self._sampler.class_index.names[classes],
            shots=max_shots,
            split=self.split,
            within_group=self.within_group,
            preprocessing=self._input_spec,
            fingerprints=None if self._fingerprints is None else self._fingerprints[rows],
            targets=None if self._targets is None else self._targets[rows],
        )

    def as_dataset(self) -> Dataset:
        """Return the episodes as a `tf.data.Dataset` with the keys of `Episode.to_arrays`."""
        from reptile.sampling.tf_dataset import create_tf_dataset

        template = self.get_indices(0).gather_episode(self.inputs).to_arrays()
        is_regression = self._targets is not None  # small tasks have fewer queries
        sampler = self._sampler
        is_ragged = is_regression or sampler.ways.is_variable or sampler.shots.is_variable
        return create_tf_dataset(
            lambda: map(Episode.to_arrays, self), template, self.episodes, is_ragged=is_ragged
        )

    def _sample_grid(self, episode_index: int) -> tuple[IndexArray, IndexArray]:
        sequence_index = self._offset + episode_index * self._stride
        rng = create_rng(self.seed, RandomStream.EPISODES, sequence_index)
        return self._sampler.sample_grid(rng)


def _validate_regression_options(
    targets: AnyArray | None, ways: IntOrRange | None, *, within_group: bool
) -> None:
    if targets is None:
        raise UserError("order applies to regression episodes only. Pass targets too.")
    if within_group or ways not in (None, 1):
        option = "within_group" if within_group else f"ways={ways}"
        raise UserError(f"A regression episode has one task, so {option} does not apply. Omit it.")


def _validate_numeric_column(name: str, column: Any, row_count: int) -> AnyArray | None:
    if column is None:
        return None
    values = np.asarray(column)
    if values.shape != (row_count,) or values.dtype.kind not in "iufM" or np.isnan(values).any():
        raise UserError(
            f"{name} must hold one number for each of the {row_count:,} rows, with none missing; "
            f"got {values.dtype} of shape {values.shape}."
        )
    return values


def _validate_features(features: Any) -> AnyArray:
    try:
        inputs = np.ascontiguousarray(features)
        if inputs.dtype == object:
            inputs = inputs.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"features must be numbers of one shape, with none missing: {error}"
        ) from None
    if inputs.ndim < 2 or inputs.dtype.kind not in "buif":
        raise UserError(
            "features must be numbers, one row or image for each example; "
            f"got {inputs.dtype} of shape {inputs.shape}."
        )
    if inputs.dtype.kind == "f":
        is_finite = np.isfinite(inputs).all(axis=tuple(range(1, inputs.ndim)))
        if not is_finite.all():
            invalid_rows = format_list(np.flatnonzero(~is_finite).tolist())
            raise UserError(f"features has missing or infinite values in rows {invalid_rows}.")
    return inputs
