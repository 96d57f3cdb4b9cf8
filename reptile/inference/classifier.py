"""A few-shot classifier with the scikit-learn interface."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from reptile.data.labels import validate_label_types, validate_labels
from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.arrays import to_lazy_inputs
from reptile.data.sources.base import ManifestColumns, Source
from reptile.data.sources.class_names import get_group_prefix, merge_class_names
from reptile.data.sources.registry import create_source_directory, open_source
from reptile.errors import UserError, format_list, validate_integer
from reptile.inference.classifier_state import ClassifierState
from reptile.inference.estimator import BaseEstimator, validate_sample_weight
from reptile.inference.export import export_classifier
from reptile.inference.fitting import fit_classifier
from reptile.inference.model_selection import select_model
from reptile.inference.prediction import (
    Prediction,
    QueryBatch,
    compute_query_batches,
    raise_read_errors,
)
from reptile.inference.support_set import LabeledInputs, SupportSet, load_extended_support_set
from reptile.modeling.model import Model
from reptile.system.arrays import AnyArray, Float32Array, Float64Array
from reptile.system.files import PathLike, resolve_path, write_file
from reptile.system.hdf5 import read_file_kind
from reptile.system.log import suppress_messages
from reptile.system.overwrite_guard import reserve_output_path
from reptile.system.progress import report_phase

logger = logging.getLogger(__name__)


class Classifier(BaseEstimator):
    """Learns new classes from a few examples of each.

    Inputs `X` are sequences of paths, binary files, PIL images, or arrays of shape
    (height, width) or (height, width, channels). A model of features takes rows of numbers.

    Prediction is thread-safe, on one instance or several. `fit`, `add` and `set_params` must not
    run concurrently with another call on the same instance.

    Example:
        >>> classifier = reptile.Classifier().fit(["a.png", "b.png"], ["circle", "square"])
        >>> classifier.predict(["query.png"])
    """

    _state: ClassifierState | None = None

    def __init__(
        self,
        model: PathLike | Model | None = None,
        *,
        kind: str | None = None,
        adapt: bool = True,
        quiet: bool = False,
    ) -> None:
        """Store the parameters. Nothing is loaded until `fit`.

        Args:
            model: A model, its path, its run directory or its built-in name. Default: the
                built-in model for the kind of the examples.
            kind: "ink" or "photo". Default: auto-detected.
            adapt: Whether `fit` may fine-tune the network.
            quiet: Whether to suppress messages and progress.
        """
        self.model = model
        self.kind = kind
        self.adapt = adapt
        self.quiet = quiet

    @classmethod
    def load(cls, path: PathLike | Model | None = None) -> Self:
        """Load a saved classifier or a model.

        Args:
            path: A file from `save`, or anything that `model` accepts.

        Returns:
            A fitted classifier for a file from `save`; otherwise an unfitted one.

        Raises:
            UserError: If the file is missing, corrupt or of another kind.
        """
        if path is None or isinstance(path, Model):
            return cls(path)
        file_path = resolve_path(path)
        if not file_path.is_file() or read_file_kind(file_path) != "classifier":
            return cls(Model.load(path))
        state = ClassifierState.load(file_path)
        classifier = cls(state.model)
        classifier._state = state
        return classifier

    @property
    def classes_(self) -> AnyArray:
        """The sorted class labels. The attribute exists only after `fit`."""
        if self._state is None:
            raise AttributeError("Classifier has no attribute 'classes_' before fit.")
        return self._state.classes

    @property
    def state(self) -> ClassifierState:
        """The fitted state. Raises `NotFittedError`, a `UserError`, before `fit`."""
        if self._state is None:
            raise self._create_not_fitted_error()
        return self._state

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to a support set, replacing any earlier one.

        Args:
            X: The examples.
            y: One label for each example: all text, or all numbers.

        Returns:
            This classifier.

        Raises:
            UserError: If there are fewer than two classes, an example is unreadable or blank,
                or the model does not suit the examples.
        """
        with suppress_messages(enabled=self.quiet):
            return self._fit_inputs(LabeledInputs.from_arrays(X, y), common_prefix=())

    def add(self, X: Any, y: Any) -> Self:
        """Refit on the current support set plus more examples, of known or new classes.

        An image that is already in the support set takes its new label.

        Args:
            X: The additional examples.
            y: One label for each, of the same type as `classes_`.

        Returns:
            This classifier.

        Raises:
            UserError: As `fit`, or if the classifier is not fitted.
        """
        with suppress_messages(enabled=self.quiet):
            return self._add_inputs(self.state, LabeledInputs.from_arrays(X, y))

    def fit_folder(
        self,
        path: str | Path,
        *,
        add: bool = False,
        path_column: str | None = None,
        label_column: str | None = None,
    ) -> Self:
        """Fit to the examples of a source on disk.

        Args:
            path: A directory or zip file of class directories, a manifest, or an .npz file.
            add: Whether to extend the current support set, as `add` does.
            path_column: The manifest column that identifies the images. Default: inferred.
            label_column: The manifest column that has the labels. Default: inferred.

        Returns:
            This classifier.

        Raises:
            UserError: As `fit` and `add`, or if the source is unreadable or ambiguous.
        """
        columns = ManifestColumns(path_column, label_column)
        with suppress_messages(enabled=self.quiet), create_source_directory() as directory:
            source = open_source(Path(path), directory, columns)
            if add:
                return self._add_source(self.state, source)
            return self._fit_inputs(LabeledInputs.from_source(source), get_group_prefix(source))

    def judge(self, X: Any, top: int = 1) -> list[Prediction]:
        """Predict with open-set rejection, as `reptile predict` does.

        Args:
            X: The queries.
            top: Number of labels in each `Prediction.top`.

        Returns:
            For each query, its most probable class and whether it matches that class.

        Raises:
            UserError: If the classifier is not fitted, or a query is unreadable.
        """
        validate_integer("top", top, minimum=1)
        state = self.state
        predictions = []
        with suppress_messages(enabled=self.quiet):
            for batch in raise_read_errors(self.predict_batches(to_lazy_inputs(X))):
                predictions += batch.get_predictions(state, top)
        return predictions

    def predict_proba(self, X: Any) -> Float64Array:
        """Predict class probabilities, assuming that each query is one of the classes.

        Args:
            X: The queries.

        Returns:
            Shape (queries, classes), in the order of `classes_`. Each row sums to 1.

        Raises:
            UserError: If the classifier is not fitted, or a query is unreadable.
        """
        state = self.state
        return self._map_batches(X, lambda batch: batch.compute_probabilities(state))

    def predict(self, X: Any) -> AnyArray:
        """Predict labels, assuming that each query is one of the classes.

        Args:
            X: The queries.

        Returns:
            The most probable label of each query, shape (queries,).

        Raises:
            UserError: If the classifier is not fitted, or a query is unreadable.
        """
        state = self.state
        indices = self._map_batches(X, lambda batch: batch.compute_probabilities(state).argmax(1))
        return np.asarray(state.classes[indices])

    def transform(self, X: Any) -> Float32Array:
        """Compute embeddings: with the fitted network, or before `fit` with the model's own.

        Before `fit`, `X` selects the default model. Set `model` or `kind` to fix the choice.

        Args:
            X: The inputs.

        Returns:
            Unit embeddings, shape (inputs, width).

        Raises:
            UserError: If an input is unreadable, or an unfitted model has a linear head.
        """
        if self._state is not None:
            return self._map_batches(X, lambda batch: batch.outputs)
        with suppress_messages(enabled=self.quiet):
            inputs = to_lazy_inputs(X)
            model = select_model(self.model, self.kind, inputs)
            if model.recipe.network.has_output_layer:  # its outputs are logits of no classes yet
                raise self._create_not_fitted_error()
            batches = compute_query_batches(model, self._get_predictor(model), inputs)
            return np.concatenate([batch.outputs for batch in raise_read_errors(batches)])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of `predict`.

        Args:
            X: The queries.
            y: Their true labels, shape (queries,).
            sample_weight: Shape (queries,). Default: equal weights.

        Returns:
            The weighted fraction of correct predictions.

        Raises:
            UserError: As `predict`, or if `y` differs from `classes_` in type.
        """
        predicted_labels = self.predict(X)
        true_labels = validate_labels(y, len(predicted_labels))
        validate_label_types(predicted_labels, true_labels)
        weights = validate_sample_weight(sample_weight, len(true_labels))
        return float(np.average(predicted_labels == true_labels, weights=weights))

    def predict_batches(
        self, queries: Sequence[LazyInput], *, validate_images: bool = True
    ) -> Iterator[QueryBatch]:
        """Run queries in batches, collecting the errors of unreadable ones instead of raising.

        Args:
            queries: The queries, in order.
            validate_images: Whether to mark blank images and those of the wrong kind as invalid.

        Returns:
            An iterator that holds one batch in memory at a time.

        Raises:
            UserError: If the classifier is not fitted.
        """
        state = self.state
        return compute_query_batches(
            state.adapted_model,
            self._get_predictor(state.model),
            queries,
            support_inputs=state.support_inputs,
            validate_images=validate_images,
            reject_photos=state.rejects_photos,
        )

    def save(self, path: PathLike) -> None:
        """Write a file for `load`. It contains a small copy of each example.

        Args:
            path: A local path or a URL. An existing classifier there is replaced.

        Raises:
            UserError: If the classifier is not fitted, its labels are neither text nor numbers,
                `path` is a file of another kind, or another process is writing it.
        """
        output_path = resolve_path(path)
        label_dtype = self.state.classes.dtype
        if label_dtype.kind not in "biufU":
            raise UserError(
                f"Only text or numeric labels can be saved; got dtype {label_dtype}. "
                "Convert them with str."
            )
        with reserve_output_path(output_path, "classifier", overwrite=True):
            write_file(output_path, self.state.serialize())

    def export(self, path: str | Path, *, force: bool = False) -> list[Path]:
        """Write a model that runs on TensorFlow or LiteRT without this package.

        Args:
            path: NAME.keras, NAME.tflite, or NAME for a SavedModel directory.
            force: Whether an earlier export may be replaced.

        Returns:
            The path of the model and, for images, of its preprocessing package NAME_inputs.

        Raises:
            UserError: If the classifier is not fitted, the network or the format is
                unsupported, or an output may not be replaced.
        """
        with suppress_messages(enabled=self.quiet), report_phase("Exporting"):
            return export_classifier(self.state, Path(path).expanduser(), force=force)

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags())

    def _fit_inputs(self, inputs: LabeledInputs, common_prefix: tuple[str, ...]) -> Self:
        inputs.validate_class_count()
        model = select_model(self.model, self.kind, inputs.inputs)
        support_set = SupportSet.load(inputs, model.preprocessing)
        return self._fit_support_set(model, support_set, common_prefix)

    def _add_source(self, state: ClassifierState, source: Source) -> Self:
        merged = merge_class_names(source, state.classes, state.common_prefix)
        classes = [merged.renamed_classes.get(label, label) for label in state.classes.tolist()]
        state = replace(state, classes=np.array(classes), common_prefix=merged.common_prefix)
        return self._add_inputs(state, LabeledInputs.from_source(merged.source))

    def _add_inputs(self, state: ClassifierState, inputs: LabeledInputs) -> Self:
        validate_label_types(state.classes, inputs.labels)
        if shared_classes := np.intersect1d(state.classes, inputs.labels).tolist():
            logger.info("Adding examples to existing classes: %s.", format_list(shared_classes))
        model = select_model(state.model, self.kind, inputs.inputs)
        support_set = load_extended_support_set(state, inputs)
        return self._fit_support_set(model, support_set, state.common_prefix)

    def _fit_support_set(
        self, model: Model, support_set: SupportSet, common_prefix: tuple[str, ...]
    ) -> Self:
        state = fit_classifier(model, self._get_predictor(model), support_set, adapt=self.adapt)
        self._state = replace(state, common_prefix=common_prefix)
        return self

    def _map_batches(self, X: Any, function: Callable[[QueryBatch], AnyArray]) -> AnyArray:
        with suppress_messages(enabled=self.quiet):
            batches = self.predict_batches(to_lazy_inputs(X), validate_images=False)
            return np.concatenate([function(batch) for batch in raise_read_errors(batches)])
