"""Predicting any number of queries in batches of bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from reptile.backend.runner import LocalRunner, Runner
from reptile.data.input_spec import InputSpec
from reptile.data.parallel_reader import LazyInput
from reptile.data.preprocessors import LoadedQuery, create_preprocessor
from reptile.errors import UserError
from reptile.inference.classifier_state import ClassifierState
from reptile.modeling.calibration import log_softmax
from reptile.modeling.model import Model
from reptile.system.arrays import AnyArray, BoolArray, Float32Array, Float64Array

_MAX_BATCH_SIZE = 512
_MAX_BATCH_BYTES = 1 << 22


class Prediction(NamedTuple):
    """The prediction for one query, with open-set rejection.

    Attributes:
        label: The most probable class.
        probability: Probability that `label` is correct, allowing for an unknown class.
        match: Whether the query belongs to that class; False if it is rejected.
        top: The most probable labels with their probabilities, in descending order.
    """

    label: Any
    probability: float
    match: bool
    top: list[tuple[Any, float]]


class QueryBatch(NamedTuple):
    """Network outputs for consecutive queries.

    Attributes:
        inputs: The queries that could be read.
        outputs: Network outputs, shape (len(inputs), width).
        is_valid: False for a blank image or one of the wrong kind, shape (len(inputs),).
        errors: One error for each query that could not be read.
    """

    inputs: list[LazyInput]
    outputs: Float32Array
    is_valid: BoolArray
    errors: list[UserError]

    def compute_probabilities(self, state: ClassifierState) -> Float64Array:
        """Compute closed-set probabilities.

        Args:
            state: The classifier that produced this batch.

        Returns:
            Shape (queries, classes). Each row sums to 1.
        """
        return np.exp(log_softmax(state.readout.compute_logits(self.outputs)))

    def get_predictions(self, state: ClassifierState, top: int) -> list[Prediction]:
        """Compute open-set predictions.

        Args:
            state: The classifier that produced this batch.
            top: Number of labels in each `Prediction.top`.

        Returns:
            One prediction for each of `inputs`.
        """
        if not self.inputs:
            return []
        probabilities = self.compute_probabilities(state)
        in_distribution = self.is_valid.astype(np.float64)
        is_match = self.is_valid
        if state.detector is not None:
            detector_probabilities, is_near = state.detector.score_queries(
                self.outputs, probabilities
            )
            in_distribution = in_distribution * detector_probabilities
            is_match = is_match & is_near

        if top == 1:  # avoids sorting every class
            top_indices = probabilities.argmax(axis=1, keepdims=True)
        else:
            top_indices = np.argsort(-probabilities, axis=1, stable=True)[:, :top]
        top_probabilities = np.take_along_axis(probabilities, top_indices, axis=1)
        top_probabilities *= in_distribution[:, None]
        rows = zip(
            state.classes[top_indices].tolist(),
            top_probabilities.tolist(),
            is_match.tolist(),
            strict=True,
        )
        return [
            Prediction(labels[0], scores[0], match, list(zip(labels, scores, strict=True)))
            for labels, scores, match in rows
        ]


class _QueryOutput(NamedTuple):
    output: Float32Array
    is_valid: bool


def compute_query_batches(
    model: Model,
    runner: Runner,
    queries: Sequence[LazyInput],
    *,
    support_inputs: AnyArray | None = None,
    validate_images: bool = False,
    reject_photos: bool = False,
) -> Iterator[QueryBatch]:
    """Read and run queries, holding one batch in memory at a time.

    Args:
        model: The model to run.
        runner: Reads the queries and runs the network.
        queries: The queries, in order.
        support_inputs: The support set, for a network that takes batch statistics from it.
        validate_images: Whether to compute `QueryBatch.is_valid`. If not, it is all True.
        reject_photos: Whether validation marks photos as invalid.

    Yields:
        Batches that together cover `queries`. An unreadable query does not affect the others.
    """
    preprocessor = create_preprocessor(model.preprocessing)
    batch_size = _get_batch_size(model.preprocessing)

    def run_queries(
        local_runner: LocalRunner, part: Sequence[LazyInput]
    ) -> Iterator[_QueryOutput | UserError]:
        results = local_runner.read_examples_or_errors(
            preprocessor,
            lambda loader: partial(
                loader.load_query, validate=validate_images, reject_photos=reject_photos
            ),
            part,
        )
        for batch in batched(results, batch_size, strict=False):
            yield from _run_batch(model, local_runner, batch, support_inputs)

    results = zip(queries, runner.map_inputs(run_queries, queries, preprocessor), strict=True)
    for batch in batched(results, batch_size, strict=False):
        yield _collect_batch(batch)


def raise_read_errors(batches: Iterable[QueryBatch]) -> Iterator[QueryBatch]:
    """Yield `batches`, but raise the `UserError` of the first unreadable query."""
    for batch in batches:
        if batch.errors:
            raise batch.errors[0]
        yield batch


def _run_batch(
    model: Model,
    runner: LocalRunner,
    batch: Sequence[LoadedQuery | UserError],
    support_inputs: AnyArray | None,
) -> list[_QueryOutput | UserError]:
    inputs = [result.network_input for result in batch if not isinstance(result, UserError)]
    outputs: Iterator[Float32Array] = iter(())
    if inputs:
        predictor = runner.get_predictor(model)
        outputs = iter(predictor.compute_outputs(model, np.array(inputs), support_inputs))
    return [
        result if isinstance(result, UserError) else _QueryOutput(next(outputs), result.is_valid)
        for result in batch
    ]


def _collect_batch(results: Iterable[tuple[LazyInput, _QueryOutput | UserError]]) -> QueryBatch:
    readable_queries = []
    outputs = []
    is_valid = []
    errors = []
    for query, result in results:
        if isinstance(result, UserError):
            errors.append(result)
        else:
            readable_queries.append(query)
            outputs.append(result.output)
            is_valid.append(result.is_valid)
    stacked_outputs = np.array(outputs) if outputs else np.zeros((0, 0), np.float32)
    return QueryBatch(readable_queries, stacked_outputs, np.array(is_valid, bool), errors)


def _get_batch_size(input_spec: InputSpec) -> int:
    input_bytes = np.empty(input_spec.shape, input_spec.dtype).nbytes
    return int(np.clip(_MAX_BATCH_BYTES // input_bytes, 1, _MAX_BATCH_SIZE))
