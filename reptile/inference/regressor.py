"""A few-shot regressor for tables, with the scikit-learn interface."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.data.input_spec import TableSchema
from reptile.data.tabular.encoding import (
    describe_unusable_cells,
    encode_features,
    standardize_values,
    unstandardize_values,
)
from reptile.data.tabular.frame import ColumnTable
from reptile.data.tabular.parsing import normalize_integer_spellings
from reptile.data.tabular.reader import TEXT_DTYPE
from reptile.errors import UserError, format_list
from reptile.inference.estimator import BaseEstimator, validate_sample_weight
from reptile.modeling.calibration import Z_90
from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs, InferenceMode
from reptile.system.arrays import (
    Float32Array,
    Float64Array,
    IndexArray,
    StringArray,
    split_into_batches,
)
from reptile.system.files import PathLike
from reptile.system.log import suppress_messages

logger = logging.getLogger(__name__)

_QUERY_BATCH_SIZE = 20_000


class RegressionPredictions(NamedTuple):
    """The columns that `reptile predict` prints. Each has shape (rows,).

    Attributes:
        row: Row number below the header, from 1.
        task: Task ID.
        value: Predicted target.
        low: Lower bound of the 90% prediction interval.
        high: Upper bound of the 90% prediction interval.
        known: Number of support rows of the task. With 0, the prediction is the prior's.
    """

    row: IndexArray
    task: StringArray
    value: Float64Array
    low: Float64Array
    high: Float64Array
    known: IndexArray


@dataclass(frozen=True)
class _SupportRows:
    """The encoded support table.

    Attributes:
        inputs: Encoded features, shape (rows, width).
        targets: Standardized targets, shape (rows,).
        indices_by_task: Row indices by task ID as the table spells it; "" without a task column.
        has_task_column: Whether the table named its tasks.
    """

    inputs: Float32Array
    targets: Float32Array
    indices_by_task: dict[str, IndexArray]
    has_task_column: bool


class Regressor(BaseEstimator):
    """Predicts a numeric target for new tasks from a few of their rows.

    A table `X` is a path, a data frame, a mapping of columns, or rows of the model's features.
    If it has the task column, each query is predicted from the support rows of its own task.
    Otherwise all rows belong to one task.

    Prediction is thread-safe, on one instance or several. `fit` and `set_params` must not run
    concurrently with another call on the same instance.

    Attributes:
        model_: The loaded model. This and the other attributes exist only after `fit`.
        n_features_in_: Number of feature columns.
        feature_names_in_: Their names.

    Example:
        >>> regressor = reptile.Regressor("runs/visits").fit("known.csv")
        >>> regressor.predict_interval("new.csv")
    """

    def __init__(self, model: PathLike | Model, *, quiet: bool = False) -> None:
        """Store the parameters. Nothing is loaded until `fit`.

        Args:
            model: A model that was trained on a table, its path or its run directory.
            quiet: Whether to suppress messages.
        """
        self.model = model
        self.quiet = quiet

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Set the support rows. Rows with no target or no task ID are skipped with a message.

        Args:
            X: The support table. If None, every query is predicted by the prior.
            y: Targets, shape (rows,). Default: the target column of `X`.

        Returns:
            This regressor.

        Raises:
            UserError: If the model is a classifier or a checkpoint, or the table is invalid.
        """
        model = Model.load(self.model)
        schema = model.preprocessing.table
        if schema is None:
            raise UserError(
                "Regressor requires a regression model; this is a classification model. "
                "Train one with --task and --target."
            )
        if not model.calibration.interval_scales:
            raise UserError(
                "This model is a checkpoint, whose prediction intervals are not calibrated. "
                "Finish the run."
            )
        with suppress_messages(enabled=self.quiet):
            self._support = _load_support_rows(schema, X, y)
        self._schema = schema
        self.model_ = model
        self.n_features_in_ = len(schema.features)
        self.feature_names_in_ = np.array([column.name for column in schema.features], object)
        return self

    def predict(
        self,
        X: Any,
        return_std: bool = False,  # noqa: FBT001, FBT002 (scikit-learn's signature)
    ) -> Float64Array | tuple[Float64Array, Float64Array]:
        """Predict the target.

        Args:
            X: The query table.
            return_std: Whether to return the predictive standard deviations too.

        Returns:
            The predicted values, shape (rows,); or those and their standard deviations.

        Raises:
            UserError: As `estimate`.
        """
        predictions = self.estimate(X)
        if return_std:
            return predictions.value, (predictions.high - predictions.value) / Z_90
        return predictions.value

    def predict_interval(self, X: Any) -> Float64Array:
        """Compute 90% prediction intervals.

        Args:
            X: The query table.

        Returns:
            The lower and upper bounds, shape (rows, 2).

        Raises:
            UserError: As `estimate`.
        """
        predictions = self.estimate(X)
        return np.column_stack([predictions.low, predictions.high])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination, R².

        Args:
            X: The query table.
            y: True targets, shape (rows,).
            sample_weight: Shape (rows,). Default: equal weights.

        Returns:
            The fraction of the variance of `y` that the predictions explain. As in
            scikit-learn, a constant `y` scores 1 if it is predicted exactly and otherwise 0,
            and a single row scores NaN.

        Raises:
            UserError: As `estimate`, or if `y` has the wrong length or a missing value.
        """
        predicted_values = self.estimate(X).value
        targets = _parse_targets(y, len(predicted_values))
        if missing_rows := np.flatnonzero(np.isnan(targets)).tolist():
            raise UserError(f"y has missing values at indices {format_list(missing_rows)}.")
        weights = validate_sample_weight(sample_weight, len(targets))
        return _compute_r2(targets, predicted_values, weights)

    def estimate(self, X: Any) -> RegressionPredictions:
        """Predict values and intervals, as `reptile predict` does.

        Args:
            X: The query table.

        Returns:
            One prediction for each row.

        Raises:
            UserError: If the regressor is not fitted, a column is missing or invalid, or the
                queries cannot be matched to the support rows' tasks.
        """
        if not self.__sklearn_is_fitted__():
            raise self._create_not_fitted_error()
        with suppress_messages(enabled=self.quiet):
            table = _load_table(X, self._schema)
            inputs = encode_features(table, self._schema.features)
        task_ids, indices_by_task = _match_task_ids(self._get_query_task_ids(table), self._support)
        support_task_ids = task_ids if self._support.has_task_column else np.zeros_like(task_ids)

        outputs = np.zeros((len(table), 2))  # standardized mean and standard deviation
        support_sizes = np.zeros(len(table), int)
        for task_id, query_indices in _group_by_task(support_task_ids).items():
            support_indices = indices_by_task.get(task_id, np.zeros(0, int))
            support_sizes[query_indices] = len(support_indices)
            for batch_indices in split_into_batches(query_indices, _QUERY_BATCH_SIZE):
                outputs[batch_indices] = self._predict_task(support_indices, inputs[batch_indices])

        values = unstandardize_values(outputs[:, 0], self._schema.target)
        half_widths = Z_90 * self._schema.target.scale * outputs[:, 1]
        return RegressionPredictions(
            row=table.row_numbers,
            task=task_ids,
            value=values,
            low=values - half_widths,
            high=values + half_widths,
            known=support_sizes,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags, Tags, TargetTags

        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())

    def _get_query_task_ids(self, table: ColumnTable) -> StringArray:
        """If only one of the two tables has the task column, it must contain a single task."""
        column_name = self._schema.task
        support = self._support
        if column_name in table:
            task_ids = table.get_literal_text(column_name)
            has_unassigned_support = len(support.targets) > 0 and not support.has_task_column
            if has_unassigned_support and len(np.unique(task_ids)) > 1:
                raise UserError(
                    f"The queries have several tasks, but the support table has no column "
                    f"{column_name!r}. Add it."
                )
            return task_ids
        if len(support.indices_by_task) > 1:
            raise UserError(
                f"The support table has several tasks ({format_list([*support.indices_by_task])}), "
                f"but {table.name} has no column {column_name!r}. Add it."
            )
        only_task_id = next(iter(support.indices_by_task), "")
        return np.full(len(table), only_task_id, TEXT_DTYPE)

    def _predict_task(
        self, support_indices: IndexArray, query_inputs: Float32Array
    ) -> Float32Array:
        """Return the standardized mean and standard deviation, shape (queries, 2)."""
        model = self.model_
        predictor = self._get_predictor(model)
        support_inputs = self._support.inputs[support_indices]
        targets = self._support.targets[support_indices]
        if model.inference_mode is not InferenceMode.EMBEDDING:
            episode = EpisodeInputs(support_inputs, targets, query_inputs)
            return predictor.predict_episodes(model, [episode])[0]
        outputs = predictor.compute_outputs(model, np.concatenate([support_inputs, query_inputs]))
        support_outputs, query_outputs = np.split(outputs, [len(support_inputs)])
        return model.head.predict_queries(
            support_outputs, targets, query_outputs, model.calibration
        )


def _load_table(source: Any, schema: TableSchema) -> ColumnTable:
    table = ColumnTable.from_source(source, [column.name for column in schema.features])
    for message in describe_unusable_cells(table, schema.features):
        logger.warning("%s", message)
    return table


def _load_support_rows(schema: TableSchema, source: Any, y: Any) -> _SupportRows:
    if source is None:
        width = sum(column.width for column in schema.features)
        no_inputs = np.zeros((0, width), np.float32)
        return _SupportRows(no_inputs, np.zeros(0, np.float32), {}, has_task_column=False)
    table = _load_table(source, schema)
    if y is None:
        targets = table.get_numbers(schema.target.name, "number")
    else:
        targets = _parse_targets(y, len(table))
    missing_masks = {schema.target.name: np.isnan(targets)}
    has_task_column = schema.task in table
    if has_task_column:
        task_ids = table.get_literal_text(schema.task)
        missing_masks[schema.task] = table.get_task_ids(schema.task) == ""
    else:
        task_ids = np.full(len(table), "", TEXT_DTYPE)
    is_complete = table.find_complete_rows(missing_masks)
    return _SupportRows(
        inputs=encode_features(table, schema.features)[is_complete],
        targets=standardize_values(targets[is_complete], schema.target),
        indices_by_task=_group_by_task(task_ids[is_complete]),
        has_task_column=has_task_column,
    )


def _match_task_ids(
    query_task_ids: StringArray, support: _SupportRows
) -> tuple[StringArray, dict[str, IndexArray]]:
    """Return the queries' IDs and the support rows by ID, with 3.0 spelled 3 as in one table."""
    query_ids, query_indices = np.unique(query_task_ids, return_inverse=True)
    all_ids = list({*query_ids.tolist(), *support.indices_by_task} - {""})
    spellings = dict(zip(all_ids, normalize_integer_spellings(all_ids, ()), strict=True))
    indices_by_task: dict[str, IndexArray] = {}
    for task_id, indices in support.indices_by_task.items():
        spelling = spellings.get(task_id, "")
        indices_by_task[spelling] = np.union1d(indices_by_task.get(spelling, indices), indices)
    query_spellings = [spellings.get(task_id, "") for task_id in query_ids.tolist()]
    return np.array(query_spellings, TEXT_DTYPE)[query_indices], indices_by_task


def _parse_targets(y: Any, row_count: int) -> Float64Array:
    targets = ColumnTable.from_source({"y": np.ravel(y)}).get_numbers("y", "number")
    if len(targets) != row_count:
        raise UserError(f"X has {row_count:,} rows, but y has {len(targets):,} values.")
    return targets


def _compute_r2(targets: Float64Array, predicted: Float64Array, weights: Float64Array) -> float:
    if len(targets) < 2:
        return np.nan
    mean_squared_error = np.average((targets - predicted) ** 2, weights=weights)
    if np.ptp(targets[weights != 0]) == 0:  # the variance itself may round to a tiny nonzero value
        return float(mean_squared_error == 0)
    variance = np.average((targets - np.average(targets, weights=weights)) ** 2, weights=weights)
    return float(1 - mean_squared_error / variance)


def _group_by_task(task_ids: StringArray) -> dict[str, IndexArray]:
    task_index = ClassIndex.from_labels(task_ids)
    return {
        task_id: task_index.get_class_rows(index)
        for index, task_id in enumerate(task_index.names.tolist())
    }
