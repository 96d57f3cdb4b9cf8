"""Regression baselines that use no meta-learning."""

import math
from collections.abc import Sequence

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.system.arrays import AnyArray, Float64Array

# The keys are those of `baselines` in a regression score's JSON.
BASELINE_DESCRIPTIONS = {
    "task_mean": "the task mean",
    "pooled_with_offset": "the pooled model with a task offset",
}

_KNOTS = (-1.0, 0.0, 1.0)  # of the hinge terms, in standard deviations of a feature
_PENALTY_GRID = 10.0 ** np.arange(-4, 4)  # ridge penalties per row
_MAX_ROWS = 20_000
_FOLD_COUNT = 4


def predict_baselines(
    pooled_coefficients: Sequence[float],
    support_inputs: AnyArray,
    support_targets: AnyArray,
    query_inputs: AnyArray,
) -> dict[str, AnyArray]:
    """Predict an episode's queries with each baseline.

    With an empty support set, the task mean and the task offset are 0, the standardized mean.

    Args:
        pooled_coefficients: The result of `fit_pooled_model`.
        support_inputs: Shape (support rows, features).
        support_targets: Standardized, shape (support rows,).
        query_inputs: Shape (queries, features).

    Returns:
        Standardized predictions of shape (queries,), keyed like `BASELINE_DESCRIPTIONS`.
    """
    *coefficients, intercept = pooled_coefficients
    support_predictions = _expand_basis(support_inputs) @ coefficients + intercept
    query_predictions = _expand_basis(query_inputs) @ coefficients + intercept
    support_size = max(1, len(support_targets))
    task_offset = (support_targets - support_predictions).sum() / support_size
    return {
        "task_mean": np.full(len(query_inputs), support_targets.sum() / support_size),
        "pooled_with_offset": query_predictions + task_offset,
    }


def fit_pooled_model(
    inputs: AnyArray, targets: AnyArray, task_index: ClassIndex
) -> tuple[float, ...]:
    """Fit one piecewise-linear additive model to all tasks, with a fixed effect for each task.

    The ridge penalties of the linear and the hinge terms are cross-validated over tasks.

    Args:
        inputs: Standardized features, shape (rows, features).
        targets: Standardized targets, shape (rows,).
        task_index: Row indices of each training task.

    Returns:
        The coefficients of the linear terms and of the hinge terms, then the intercept.
    """
    # Each block has shape (task rows, terms + 1): the last column is the target.
    task_blocks = [
        np.column_stack([_expand_basis(inputs[rows]), targets[rows]])
        for rows in _subsample_tasks(task_index)
    ]
    all_rows = np.concatenate(task_blocks)
    # Subtracting each task's mean removes its fixed effect.
    centered_blocks = [block - block.mean(0) for block in task_blocks]
    fold_count = min(_FOLD_COUNT, len(task_blocks))
    folds = [np.concatenate(centered_blocks[index::_FOLD_COUNT]) for index in range(fold_count)]
    fold_grams = [fold.T @ fold for fold in folds]
    total_gram = np.sum(fold_grams, 0)
    feature_count = inputs.shape[1]
    term_counts = [feature_count, len(_KNOTS) * feature_count]

    def solve_ridge(gram: Float64Array, penalties: tuple[float, float]) -> AnyArray:
        ridge = np.diag(len(all_rows) * np.repeat(penalties, term_counts))
        return np.linalg.solve(gram[:-1, :-1] + ridge, gram[:-1, -1])

    def compute_validation_error(penalties: tuple[float, float]) -> float:
        squared_error = 0.0
        for gram in fold_grams:
            # With v = (w, −1) and G the Gram matrix of (X, y), |Xw − y|² = vᵀGv.
            weights = np.append(solve_ridge(total_gram - gram, penalties), -1)
            squared_error += float(weights @ gram @ weights)
        return squared_error

    linear_penalty = min(
        _PENALTY_GRID, key=lambda penalty: compute_validation_error((penalty, _PENALTY_GRID[-1]))
    )
    hinge_penalty = min(
        _PENALTY_GRID, key=lambda penalty: compute_validation_error((linear_penalty, penalty))
    )
    coefficients = solve_ridge(total_gram, (linear_penalty, hinge_penalty))
    intercept = float(np.mean(all_rows[:, -1] - all_rows[:, :-1] @ coefficients))
    return (*coefficients.tolist(), intercept)


def _subsample_tasks(task_index: ClassIndex) -> list[AnyArray]:
    """Return evenly spaced row indices of each task, about _MAX_ROWS in total at most."""
    max_rows_per_task = max(2, _MAX_ROWS // len(task_index))
    task_rows = map(task_index.get_class_rows, range(min(len(task_index), _MAX_ROWS)))
    return [rows[:: math.ceil(len(rows) / max_rows_per_task)] for rows in task_rows]


def _expand_basis(inputs: AnyArray) -> Float64Array:
    hinge_terms = [np.maximum(inputs - knot, 0) for knot in _KNOTS]
    return np.hstack([inputs, *hinge_terms], dtype=float)
