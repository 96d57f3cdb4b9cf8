"""Encoding a table's columns as network inputs: fitted on training rows, applied to any rows."""

from collections.abc import Sequence

import numpy as np

from reptile.data.input_spec import ColumnKind, ColumnSpec
from reptile.data.tabular.frame import ColumnTable
from reptile.data.tabular.parsing import find_missing_cells
from reptile.errors import format_list
from reptile.system.arrays import AnyArray, Float32Array, Float64Array, IndexArray, StringArray

_MAX_CATEGORIES = 32
_MIN_CATEGORY_FRACTION = 0.002  # of the training rows; a rarer category gets no input
_MAX_Z_SCORE = 10  # standardized features are clipped here
_BOOLEAN_SPELLINGS = (("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0"))


def fit_column(table: ColumnTable, name: str, train_indices: IndexArray) -> ColumnSpec | None:
    """Fit the encoding of one column.

    Args:
        table: The table.
        name: The column.
        train_indices: The rows of the training tasks.

    Returns:
        The encoding, or None if the training rows are constant or repeat no text.
    """
    kind = table.infer_column_kind(name)
    if kind == "text":
        return _fit_text_column(name, _get_categories(table, name)[train_indices])
    return _fit_numeric_column(name, kind, table.get_numbers(name, kind)[train_indices])


def encode_features(table: ColumnTable, columns: Sequence[ColumnSpec]) -> Float32Array:
    """Encode rows as network inputs.

    A missing number becomes the training mean, and unknown text activates no category.

    Args:
        table: The rows.
        columns: The fitted feature columns.

    Returns:
        Shape (rows, sum of the columns' widths).

    Raises:
        UserError: If a column is absent, or a cell cannot be parsed.
    """
    inputs = np.zeros((len(table), sum(column.width for column in columns)), np.float32)
    input_index = 0
    for column in columns:
        for values in _encode_column(table, column):
            inputs[:, input_index] = values
            input_index += 1
    return inputs


def describe_unusable_cells(table: ColumnTable, columns: Sequence[ColumnSpec]) -> list[str]:
    """Return a message for each of `columns` that has cells of a kind that training never had."""
    messages = (
        _describe_unknown_categories(table, column)
        if column.kind == "text"
        else _describe_unexpected_missing_cells(table, column)
        for column in columns
    )
    return list(filter(None, messages))


def _describe_unknown_categories(table: ColumnTable, column: ColumnSpec) -> str | None:
    categories = set(np.unique(_get_aligned_categories(table, column)).tolist()) - {""}
    if not categories or not categories.isdisjoint(column.categories):
        return None
    return (
        f"In {table.name}, {column.name} has no effect: it has {format_list(sorted(categories))}, "
        f"and the model was trained on {format_list(column.categories)}."
    )


def _describe_unexpected_missing_cells(table: ColumnTable, column: ColumnSpec) -> str | None:
    if column.has_missing_values:
        return None
    rows = table.row_numbers[np.isnan(table.get_numbers(column.name, column.kind))].tolist()
    if not rows:
        return None
    return (
        f"In {table.name}, {column.name} has no value in rows {format_list(rows)}, unlike in "
        "training. Using its training mean."
    )


def standardize_values(values: AnyArray, column: ColumnSpec) -> Float32Array:
    """Return `values` as z-scores under the training mean and scale of `column`."""
    return np.asarray((values - column.mean) / column.scale, np.float32)


def unstandardize_values(z_scores: AnyArray, column: ColumnSpec) -> Float64Array:
    """Return `z_scores` in the original units of `column`."""
    return np.asarray(np.asarray(z_scores, float) * column.scale + column.mean)


def _fit_text_column(name: str, cells: StringArray) -> ColumnSpec | None:
    texts, counts = np.unique(cells, return_counts=True)
    min_count = max(2, _MIN_CATEGORY_FRACTION * len(cells))
    is_informative = (counts >= min_count) & (counts < len(cells))
    most_common = np.argsort(-counts[is_informative], stable=True)[:_MAX_CATEGORIES]
    categories = tuple(sorted(texts[is_informative][most_common].tolist()))
    return ColumnSpec(name=name, kind="text", categories=categories) if categories else None


def _fit_numeric_column(name: str, kind: ColumnKind, values: Float64Array) -> ColumnSpec | None:
    # Sorted, so that the row order does not affect the rounding of the mean and scale.
    present_values = np.sort(values[~np.isnan(values)])
    if len(present_values) == 0:
        return None
    has_missing_values = len(present_values) < len(values)
    is_constant = present_values[0] == present_values[-1]
    if is_constant and not has_missing_values:
        return None
    return ColumnSpec(
        name=name,
        kind=kind,
        mean=present_values.mean(),
        scale=1 if is_constant else present_values.std(),
        has_missing_values=has_missing_values,
    )


def _encode_column(table: ColumnTable, column: ColumnSpec) -> list[AnyArray]:
    """Return `column.width` arrays of shape (rows,)."""
    if column.kind == "text":
        cells = _get_aligned_categories(table, column)
        return [cells == category for category in column.categories]
    z_scores = standardize_values(table.get_numbers(column.name, column.kind), column)
    clipped = np.nan_to_num(z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
    return [clipped, np.isnan(z_scores)] if column.has_missing_values else [clipped]


def _get_aligned_categories(table: ColumnTable, column: ColumnSpec) -> StringArray:
    """Return a column's categories, with booleans spelled as they were in training."""
    cells = _get_categories(table, column.name, column.categories)
    trained_spellings = [
        [spelling for spelling in spellings if spelling in column.categories]
        for spellings in _BOOLEAN_SPELLINGS
    ]
    if not all(trained_spellings):  # not a boolean column, so "f" or "n" means something else
        return cells
    for spellings, trained in zip(_BOOLEAN_SPELLINGS, trained_spellings, strict=True):
        for spelling in set(spellings) - set(trained):
            cells[cells == spelling] = trained[0]
    return cells


def _get_categories(table: ColumnTable, name: str, known_values: Sequence[str] = ()) -> StringArray:
    """Return a column's text in lowercase, with "" for missing cells. "None" is a category."""
    cells = table.get_text(name, known_values)
    lowercase_cells = np.strings.lower(cells)
    is_missing = find_missing_cells(cells) & (lowercase_cells != "none")
    return np.where(is_missing, "", lowercase_cells)
