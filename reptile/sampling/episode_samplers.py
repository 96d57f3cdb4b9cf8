"""Samplers of the classes and rows of an episode. They handle indices only, never inputs."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.errors import UserError, format_list, validate_integer
from reptile.sampling.episode import PADDING_INDEX
from reptile.system.arrays import AnyArray, IndexArray

type IntOrRange = int | tuple[int, int] | range  # a pair is (minimum, maximum), inclusive


class IntRange(NamedTuple):
    """An inclusive range of integers."""

    minimum: int
    maximum: int

    @classmethod
    def parse(cls, name: str, value: IntOrRange, lowest: int) -> Self:
        """Validate a user's integer, (minimum, maximum) pair or `range`.

        Args:
            name: The parameter's name, for error messages.
            value: The parameter's value.
            lowest: Smallest valid minimum.

        Returns:
            The equivalent inclusive range.

        Raises:
            UserError: If a bound is not an integer, is below `lowest`, or is out of order.
        """
        minimum: Any
        maximum: Any
        if isinstance(value, range) and value.step == 1:
            minimum = value.start
            maximum = value.stop - 1
        elif isinstance(value, tuple | list) and len(value) == 2:
            minimum, maximum = value
        else:
            minimum = value
            maximum = value
        validate_integer(name, minimum, minimum=lowest)
        validate_integer(name, maximum, minimum=minimum)
        return cls(minimum, maximum)

    @property
    def is_variable(self) -> bool:
        """Whether the range holds more than one value."""
        return self.minimum < self.maximum


def sample_classes(
    rng: np.random.Generator, class_count: int, ways: int, groups: Sequence[IndexArray] = ()
) -> tuple[IndexArray, list[int]]:
    """Sample the classes of an episode or a training task, without replacement.

    Args:
        rng: Source of randomness.
        class_count: Number of classes to sample from.
        ways: Number of classes to sample.
        groups: The class indices of each group. If given, groups are taken in random order, and
            each is exhausted before the next. Otherwise each class is a group of one.

    Returns:
        The class indices, shape (ways,), and the sizes of the sampled groups in the same order.
        The sizes may sum to more than `ways`.
    """
    if not groups:
        return rng.choice(class_count, ways, replace=False), [1] * ways
    sampled_groups = [groups[index] for index in rng.permutation(len(groups))[:ways]]
    classes = np.concatenate([rng.permutation(members) for members in sampled_groups])
    return classes[:ways], [len(members) for members in sampled_groups]


class ClassificationEpisodeSampler:
    """Samples N-way K-shot episodes."""

    def __init__(
        self,
        class_index: ClassIndex,
        ways: IntRange,
        shots: IntRange,
        queries: int,
        *,
        within_group: bool = False,
    ) -> None:
        """Validate that every episode can be sampled.

        Args:
            class_index: The rows of each class.
            ways: Classes per episode.
            shots: Support examples per class. Each class samples its own count.
            queries: Query examples per class.
            within_group: Whether all classes of an episode come from one group.

        Raises:
            UserError: If there are too few classes, or a class or every group is too small.
        """
        if len(class_index) < ways.maximum:
            raise UserError(
                f"{ways.maximum}-way episodes need {ways.maximum} classes; "
                f"there are {len(class_index)}. Reduce ways."
            )
        _validate_class_sizes(class_index, shots.minimum + queries)
        self.class_index = class_index
        self.ways = ways
        self.shots = shots
        self.queries = queries
        self._groups = _select_eligible_groups(class_index, ways.maximum) if within_group else []

    def sample_grid(self, rng: np.random.Generator) -> tuple[IndexArray, IndexArray]:
        """Sample one episode.

        Args:
            rng: Source of randomness.

        Returns:
            The class indices, shape (ways,), and their rows, shape (ways, max shots + queries),
            with PADDING_INDEX in unused cells.
        """
        min_shots, max_shots = self.shots
        ways = self.ways.maximum
        if self.ways.is_variable:
            ways = int(rng.integers(*self.ways, endpoint=True))
        classes, _ = sample_classes(rng, len(self.class_index), ways, self._groups)
        column_count = max_shots + self.queries
        if not self.shots.is_variable:
            rows = self.class_index.sample_rows(rng, classes, np.full(ways, column_count))
            return classes, rows.reshape(ways, column_count)

        available_shots = np.minimum(self.class_index.sizes[classes] - self.queries, max_shots)
        shots = rng.integers(min_shots, available_shots, endpoint=True)  # shape (ways,)
        columns = np.arange(column_count)
        is_filled = (columns < shots[:, None]) | (columns >= max_shots)
        grid = np.full(is_filled.shape, PADDING_INDEX)
        grid[is_filled] = self.class_index.sample_rows(rng, classes, shots + self.queries)
        return classes, grid


class RegressionEpisodeSampler:
    """Samples support rows and query rows from one task of a table."""

    ways = IntRange(1, 1)

    def __init__(
        self, task_index: ClassIndex, timestamps: AnyArray | None, shots: IntRange, queries: int
    ) -> None:
        """Select the tasks that have `shots.minimum` support rows and at least one query row.

        Args:
            task_index: Row indices of each task, sorted by time.
            timestamps: Shape (rows,). If given, support rows strictly precede query rows.
            shots: Support rows per episode.
            queries: Maximum query rows per episode. A small task has fewer.

        Raises:
            UserError: If no task is eligible.
        """
        max_shots = count_max_support_rows(task_index, timestamps)  # shape (tasks,)
        is_eligible = max_shots >= shots.minimum
        if not is_eligible.any():
            raise UserError(
                f"shots={shots.minimum} exceeds the largest support set of the {len(task_index)} "
                f"tasks ({max_shots.max(initial=0)} rows). Reduce shots."
            )
        self.class_index = task_index.select_classes(is_eligible)
        self.shots = shots
        self.queries = queries
        self._timestamps = timestamps

    def sample_grid(self, rng: np.random.Generator) -> tuple[IndexArray, IndexArray]:
        """Sample one episode.

        Args:
            rng: Source of randomness.

        Returns:
            The task's index, shape (1,), and its rows, shape (1, max shots + queries), with
            PADDING_INDEX in unused cells.
        """
        task = rng.integers(len(self.class_index), size=1)
        return task, self.sample_task_rows(rng, task.item())[None]

    def sample_task_rows(self, rng: np.random.Generator, task: int) -> IndexArray:
        """Sample support rows and query rows from one task.

        Args:
            rng: Source of randomness.
            task: Index of the task in `class_index`.

        Returns:
            Row indices, shape (max shots + queries,), with PADDING_INDEX in unused cells.
        """
        rows = self.class_index.get_class_rows(task)
        if self._timestamps is None:
            support_rows, query_rows = self._split_randomly(rng, rows)
        else:
            support_rows, query_rows = self._split_by_time(rng, rows, self._timestamps)
        max_shots = self.shots.maximum
        grid = np.full(max_shots + self.queries, PADDING_INDEX)
        grid[: len(support_rows)] = support_rows
        grid[max_shots : max_shots + len(query_rows)] = query_rows
        return grid

    def _split_randomly(
        self, rng: np.random.Generator, rows: IndexArray
    ) -> tuple[IndexArray, IndexArray]:
        shots = self._sample_shot_count(rng, len(rows) - 1)
        sampled_rows = rng.choice(rows, min(len(rows), shots + self.queries), replace=False)
        return sampled_rows[:shots], sampled_rows[shots:]

    def _split_by_time(
        self, rng: np.random.Generator, rows: IndexArray, timestamps: AnyArray
    ) -> tuple[IndexArray, IndexArray]:
        """Sample a cutoff time, support rows strictly before it, and query rows from it on."""
        # Binary search keeps an episode's cost logarithmic in the size of its task.
        get_time = timestamps.__getitem__
        shots = self._sample_shot_count(rng, bisect_left(rows, get_time(rows[-1]), key=get_time))
        min_cutoff = bisect_right(rows, get_time(rows[shots - 1]), key=get_time) if shots else 0
        cutoff_time = get_time(rows[rng.integers(min_cutoff, len(rows))])
        cutoff = bisect_left(rows, cutoff_time, key=get_time)
        query_count = min(len(rows) - cutoff, self.queries)
        support_rows = rng.choice(rows[:cutoff], shots, replace=False)
        query_rows = rng.choice(rows[cutoff:], query_count, replace=False)
        return np.sort(support_rows), np.sort(query_rows)

    def _sample_shot_count(self, rng: np.random.Generator, available_count: int) -> int:
        max_shots = min(available_count, self.shots.maximum)
        return int(rng.integers(self.shots.minimum, max_shots, endpoint=True))


def count_max_support_rows(task_index: ClassIndex, timestamps: AnyArray | None) -> IndexArray:
    """Count the rows of each task that can be support rows while one query row remains.

    Args:
        task_index: Row indices of each task, sorted by time.
        timestamps: Shape (rows,). If given, support rows must strictly precede query rows.

    Returns:
        Shape (tasks,).
    """
    sizes = task_index.sizes
    if timestamps is None or not len(task_index):
        return sizes - 1
    last_times = timestamps[task_index.rows[task_index.starts + sizes - 1]]
    is_before_last = timestamps[task_index.all_rows] < last_times.repeat(sizes)
    return np.add.reduceat(is_before_last.astype(int), sizes.cumsum() - sizes)


def _validate_class_sizes(class_index: ClassIndex, min_size: int) -> None:
    small_classes = class_index.select_classes(class_index.sizes < min_size)
    if len(small_classes):
        sizes = zip(small_classes.names.tolist(), small_classes.sizes, strict=True)
        details = format_list([f"{name!r} has {size}" for name, size in sizes])
        raise UserError(
            f"An episode needs {min_size} examples of each class, but {details}. "
            "Reduce shots or queries."
        )


def _select_eligible_groups(class_index: ClassIndex, ways: int) -> list[IndexArray]:
    if not class_index.groups.astype(bool).any():
        raise UserError(
            "within_group needs class groups, but this data has no groups. "
            "Groups come from two levels of class directories."
        )
    groups = [members for members in class_index.group_members if len(members) >= ways]
    if not groups:
        max_size = max(len(members) for members in class_index.group_members)
        raise UserError(f"No group has {ways} classes; the largest has {max_size}. Reduce ways.")
    return groups
