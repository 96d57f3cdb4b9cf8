"""Building the store of a table, in which each task takes the place of a class."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reptile.config import DataConfig
from reptile.data.fingerprints import Fingerprints, compute_fingerprints
from reptile.data.input_spec import ColumnSpec, InputSpec, TableSchema
from reptile.data.splits import assign_splits
from reptile.data.store import StoreContents, validate_name_lengths
from reptile.data.tabular.encoding import encode_features, fit_column, standardize_values
from reptile.data.tabular.frame import MAX_LISTED_COLUMNS, ColumnTable
from reptile.errors import UserError, format_list
from reptile.system.arrays import BoolArray, Float64Array, IndexArray

_MIN_TRAINING_TASKS = 6  # two for each split
_MIN_EVALUATION_TASKS = 2
_MAX_LISTED_FEATURES = 200
# The names that pandas and R give to a saved row index.
_ROW_INDEX_NAME = re.compile(r"Unnamed: \d+|__index_level_\d+__|\.\.\.\d+|(?i:row[._ ]?names?)")


class _KeyColumns(NamedTuple):
    task: str
    target: str
    order: str | None


class _TaskRows(NamedTuple):
    """A table's rows with their tasks. `task_indices` and `timestamps` have shape (rows,)."""

    table: ColumnTable
    task_ids: list[str]  # sorted
    task_indices: IndexArray
    timestamps: Float64Array  # zeros without an order column


def write_regression_store(
    table: ColumnTable,
    path: Path,
    data_config: DataConfig,
    schema: TableSchema | None,
    *,
    is_synthetic: bool,
) -> list[str]:
    """Split a table by task, encode its columns, and write its store.

    Args:
        table: The rows of all tasks.
        path: The store to write.
        data_config: The task, target, order and ignored columns, and the split.
        schema: A model's columns and their encoding. If None, it is fitted on the training tasks.
        is_synthetic: Whether `table` was generated.

    Returns:
        The messages to show the user.

    Raises:
        UserError: If a column is absent or invalid, or too few tasks have enough rows.
    """
    messages: list[str] = []
    key_columns = _resolve_key_columns(table, data_config, schema)
    table = _drop_incomplete_rows(table, key_columns, messages)
    min_task_count = _MIN_EVALUATION_TASKS if schema else _MIN_TRAINING_TASKS
    table, task_ids, task_indices, timestamps = _select_usable_tasks(
        table, key_columns, min_task_count, messages
    )
    validate_name_lengths(task_ids, f"{key_columns.task} value")
    assignment = assign_splits({(task_id, "") for task_id in task_ids}, data_config.split)
    splits = [assignment.splits[task_id] for task_id in task_ids]
    if schema is None:
        train_indices = np.flatnonzero(np.array(splits)[task_indices] == "train")
        schema = _fit_schema(table, key_columns, data_config.ignore, train_indices, messages)

    inputs = encode_features(table, schema.features)
    targets = table.get_numbers(key_columns.target)
    fingerprints = _compute_row_fingerprints(table, schema, task_ids, task_indices)
    # Fingerprints break ties, so that a shuffled file gives the same store.
    order = np.lexsort((fingerprints, timestamps, task_indices))
    task_sizes = np.bincount(task_indices).tolist()
    max_digit_count = len(str(table.row_numbers[-1]))
    contents = StoreContents(
        input_spec=InputSpec(kind="features", shape=inputs.shape[1:], table=schema),
        source=table.name,
        is_synthetic=is_synthetic,
        requested_split=data_config.split,
        is_random_split=assignment.is_random_split,
        messages=messages,
        names=task_ids,
        groups=[""] * len(task_ids),
        splits=splits,
        class_sizes=task_sizes,
        distinct_counts=task_sizes,
        inputs=inputs[order],
        fingerprints=fingerprints[order],
        paths=table.row_numbers[order].astype(f"S{max_digit_count}"),
        targets=standardize_values(targets[order], schema.target),
        timestamps=timestamps[order] if key_columns.order else None,
    )
    contents.write(path)
    return messages


def _resolve_key_columns(
    table: ColumnTable, data_config: DataConfig, schema: TableSchema | None
) -> _KeyColumns:
    """Return the validated names, as `table` spells them."""
    task = schema.task if schema else data_config.task
    target = schema.target.name if schema else data_config.target
    order = schema.order if schema else data_config.order
    if not task or not target:
        raise UserError(
            "A regression table needs both --task, the task ID column, and --target, the column "
            f"to predict.\n{table.name} has {format_list(list(table.columns), MAX_LISTED_COLUMNS)}."
        )
    task = table.resolve_column_name(task)
    target = table.resolve_column_name(target)
    order = order and table.resolve_column_name(order)
    if target in (task, order) or task == order:
        raise UserError(
            "--task, --target and --order must name different columns; "
            f"got {task!r}, {target!r} and {order!r}."
        )
    if table.infer_column_kind(target) != "number":
        first_cells = dict.fromkeys(table.get_text(target)[:9].tolist())
        raise UserError(
            f"--target {target} must contain numbers, but in {table.name} it has "
            f"{format_list([repr(cell) for cell in first_cells])}."
        )
    if order and table.infer_column_kind(order) == "text":
        raise UserError(f"--order {order} must contain numbers, or dates such as 2024-01-31.")
    return _KeyColumns(task, target, order)


def _parse_numeric_column(table: ColumnTable, name: str) -> Float64Array:
    return table.get_numbers(name, table.infer_column_kind(name))


def _drop_incomplete_rows(
    table: ColumnTable, key_columns: _KeyColumns, messages: list[str]
) -> ColumnTable:
    missing_masks = {key_columns.task: table.get_task_ids(key_columns.task) == ""}
    for name in filter(None, (key_columns.target, key_columns.order)):
        missing_masks[name] = np.isnan(_parse_numeric_column(table, name))
    return table.select_rows(table.find_complete_rows(missing_masks, messages.append))


def _select_usable_tasks(
    table: ColumnTable, key_columns: _KeyColumns, min_task_count: int, messages: list[str]
) -> _TaskRows:
    """Keep the tasks that can provide a support row and a query row."""
    task_ids, task_indices = np.unique(table.get_task_ids(key_columns.task), return_inverse=True)
    if key_columns.order:
        timestamps = _parse_numeric_column(table, key_columns.order)
        is_usable = _find_tasks_with_several_timestamps(task_indices, timestamps, len(task_ids))
        reason = f"only one value of {key_columns.order}"
    else:
        timestamps = np.zeros(len(table))
        is_usable = np.bincount(task_indices, minlength=len(task_ids)) > 1
        reason = "only one row"
    if is_usable.sum() < min_task_count:
        raise UserError(
            f"{table.name} has {is_usable.sum():,} tasks with enough rows, of {len(task_ids):,} "
            f"values of {key_columns.task}.\nTraining needs {_MIN_TRAINING_TASKS} and evaluation "
            f"{_MIN_EVALUATION_TASKS}, each with at least 2 rows."
        )
    if not is_usable.all():
        skipped_ids = format_list(task_ids[~is_usable].tolist())
        messages.append(f"Skipped tasks with {reason}: {key_columns.task} {skipped_ids}.")
    row_mask = is_usable[task_indices]
    new_task_indices = is_usable.cumsum() - 1
    return _TaskRows(
        table.select_rows(row_mask),
        task_ids[is_usable].tolist(),
        new_task_indices[task_indices[row_mask]],
        timestamps[row_mask],
    )


def _find_tasks_with_several_timestamps(
    task_indices: IndexArray, timestamps: Float64Array, task_count: int
) -> BoolArray:
    earliest = np.full(task_count, np.inf)
    np.minimum.at(earliest, task_indices, timestamps)
    return np.bincount(task_indices, timestamps > earliest[task_indices], task_count) > 0


def _fit_schema(
    table: ColumnTable,
    key_columns: _KeyColumns,
    ignored_names: Sequence[str],
    train_indices: IndexArray,
    messages: list[str],
) -> TableSchema:
    task, target, order = key_columns
    excluded_names = {task, target, *map(table.resolve_column_name, ignored_names)}
    excluded_names |= set(filter(_ROW_INDEX_NAME.fullmatch, table.columns)) - {order}
    fitted_columns = {
        name: fit_column(table, name, train_indices)
        for name in table.columns
        if name not in excluded_names
    }
    features = tuple(column for column in fitted_columns.values() if column is not None)
    target_column = fit_column(table, target, train_indices)
    if target_column is None:
        raise UserError(f"--target {target} does not vary in the training tasks.")
    if not features:
        raise UserError(f"{table.name} has no feature column that varies, to predict {target}.")

    feature_list = format_list(list(map(_describe_column, features)), _MAX_LISTED_FEATURES)
    messages.append(f"Predicting {target} for each {task} from {feature_list}.")
    unused_names = [name for name, column in fitted_columns.items() if column is None]
    if unused_names:
        unused_list = format_list(unused_names, _MAX_LISTED_FEATURES)
        messages.append(f"Skipped columns that are constant or never repeat: {unused_list}.")
    return TableSchema(task=task, target=target_column, order=order, features=features)


def _describe_column(column: ColumnSpec) -> str:
    return column.name if column.kind == "number" else f"{column.name} ({column.kind})"


def _compute_row_fingerprints(
    table: ColumnTable, schema: TableSchema, task_ids: Sequence[str], task_indices: IndexArray
) -> Fingerprints:
    """Hash each row's task ID and raw numbers, which do not depend on the standardization."""
    columns = [column for column in (schema.target, *schema.features) if column.kind != "text"]
    columns.sort(key=lambda column: column.name)
    # 24 bits, which float32 represents exactly.
    task_hashes = np.array([zlib.crc32(task_id.encode()) % 2**24 for task_id in task_ids])
    rows = np.zeros((len(table), 1 + len(columns)), np.float32)
    rows[:, 0] = task_hashes[task_indices]
    for index, column in enumerate(columns, 1):
        rows[:, index] = table.get_numbers(column.name, column.kind)
    return compute_fingerprints(rows)
