"""Estimating a classifier's accuracy on a labeled dataset, and listing suspected label errors."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reptile.backend.predictor import create_predictor
from reptile.data.labels import validate_label_types
from reptile.data.sources.base import INFERRED_COLUMNS, ManifestColumns, NoManifestError
from reptile.data.sources.class_names import align_class_names
from reptile.data.sources.registry import create_source_directory, open_source
from reptile.errors import UserError, format_list
from reptile.evaluation.confusion import ConfusedPair, find_confused_pairs
from reptile.evaluation.intervals import compute_wilson_interval
from reptile.inference.adaptation import FineTuner
from reptile.inference.cross_validation import CrossValidator, OutOfFoldPredictions
from reptile.inference.data_issues import (
    DataIssue,
    find_duplicates,
    find_label_errors,
    find_unusable_examples,
)
from reptile.inference.fitting import fit_classifier, uses_recipe_inner_loop
from reptile.inference.model_selection import select_model
from reptile.inference.support_set import LabeledInputs, SupportSet
from reptile.modeling.model import Model
from reptile.system.arrays import AnyArray, IndexArray
from reptile.system.files import PathLike
from reptile.system.log import suppress_messages

logger = logging.getLogger(__name__)

type LabeledData = str | Path | tuple[Any, Any]  # a source, or (inputs, labels)

_MAX_ILLUSTRATED_ISSUES = 100


@dataclass(frozen=True)
class ClassMetrics:
    """The result for one class.

    Attributes:
        label: The class label.
        examples: Number of usable examples.
        scored: Number of scored examples.
        accuracy: Fraction of those that are correct, or None if there are none.
    """

    label: Any
    examples: int
    scored: int
    accuracy: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics for JSON output."""
        return {
            "label": self.label,
            "examples": self.examples,
            "scored": self.scored,
            "accuracy": self.accuracy,
        }


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`.

    Attributes:
        accuracy: Fraction of the scored examples that are correct.
        interval: Its 95% Wilson interval.
        scored: Number of scored examples.
        protocol: Description of how they were held out.
        adapted: Whether the scored classifiers were fine-tuned.
        classes: The result for each class.
        confusions: The most confused pairs of classes, highest error rate first.
        suspects: Examples to review, most severe first.
        class_images: Preprocessed pixels of one example by class label. Empty for features.
        issue_images: Preprocessed pixels by path, for the first 100 suspects.
    """

    accuracy: float
    interval: tuple[float, float]
    scored: int
    protocol: str
    adapted: bool
    classes: list[ClassMetrics]
    confusions: list[ConfusedPair]
    suspects: list[DataIssue]
    class_images: dict[Any, AnyArray] = field(repr=False, compare=False)
    issue_images: dict[str, AnyArray] = field(repr=False, compare=False)

    @property
    def ci95(self) -> float:
        """Half the width of `interval`."""
        low, high = self.interval
        return (high - low) / 2

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the images, for JSON output."""
        return {
            "accuracy": self.accuracy,
            "ci95": self.ci95,
            "interval": self.interval,
            "scored": self.scored,
            "protocol": self.protocol,
            "adapted": self.adapted,
            "classes": [metrics.to_dict() for metrics in self.classes],
            "confusions": [pair.to_dict() for pair in self.confusions],
            "suspects": [issue.to_dict() for issue in self.suspects],
        }


class _ScoredExamples(NamedTuple):
    true_labels: IndexArray
    predicted_labels: IndexArray
    protocol: str
    is_adapted: bool


def check(
    examples: LabeledData,
    *,
    on: LabeledData | None = None,
    model: PathLike | Model | None = None,
    kind: str | None = None,
    adapt: bool = True,
    path_column: str | None = None,
    label_column: str | None = None,
    quiet: bool = False,
) -> CheckResult:
    """Cross-validate a labeled dataset, and list suspected label errors.

    Args:
        examples: A directory, zip file, manifest or .npz file; or a pair (inputs, labels).
        on: A labeled test set in the same forms. If given, it is scored by a classifier that
            is fitted on all of `examples`.
        model: A model, its path or its built-in name. Default: selected from the examples.
        kind: "ink" or "photo". Default: auto-detected.
        adapt: Whether the network may be fine-tuned.
        path_column: The manifest column that identifies the images. Default: inferred.
        label_column: The manifest column that has the labels. Default: inferred.
        quiet: Whether to suppress messages and progress.

    Returns:
        The accuracy overall and by class, and the examples to review.

    Raises:
        UserError: If the data is unreadable, nothing can be scored, or the model's recipe
            fine-tunes in every episode.

    Example:
        >>> result = reptile.check("examples", on="more")
        >>> print(result.accuracy, result.suspects)
    """
    columns = ManifestColumns(path_column, label_column)
    with suppress_messages(enabled=quiet):
        with (
            create_source_directory() as support_directory,
            create_source_directory() as test_directory,
        ):
            support_inputs, test_inputs = _open_support_and_test_data(
                examples, on, (support_directory, test_directory), columns
            )
            support_inputs.validate_class_count()
            selected_model = select_model(model, kind, support_inputs.inputs)
            if uses_recipe_inner_loop(selected_model, adapt=adapt):
                raise UserError(
                    "check requires a model that compares embeddings; this one has "
                    f"evaluation.inner_steps={selected_model.recipe.evaluation.inner_steps}. "
                    "Omit the model, or with the prototype or ridge head use --no-adapt."
                )
            support_set = SupportSet.load(support_inputs, selected_model.preprocessing)
            test_set = None
            if test_inputs is not None:
                test_set = SupportSet.load(test_inputs, selected_model.preprocessing)
        return _check_support_set(selected_model, support_set, test_set, adapt=adapt)


def _open_support_and_test_data(
    examples: LabeledData,
    test_data: LabeledData | None,
    temporary_directories: tuple[Path, Path],
    columns: ManifestColumns,
) -> tuple[LabeledInputs, LabeledInputs | None]:
    """`columns` apply to each source that has a manifest, and at least one must have."""
    support_directory, test_directory = temporary_directories
    if test_data is None:
        return _open_data(examples, support_directory, columns), None
    try:
        support = _open_data(examples, support_directory, columns)
    except NoManifestError:
        support = _open_data(examples, support_directory, INFERRED_COLUMNS)
        return support, _open_data(test_data, test_directory, columns, support.labels)
    try:
        return support, _open_data(test_data, test_directory, columns, support.labels)
    except NoManifestError:
        return support, _open_data(test_data, test_directory, INFERRED_COLUMNS, support.labels)


def _open_data(
    data: LabeledData,
    temporary_directory: Path,
    columns: ManifestColumns,
    known_classes: Iterable[Any] = (),
) -> LabeledInputs:
    if isinstance(data, str | Path):
        source = open_source(Path(data), temporary_directory, columns)
        return LabeledInputs.from_source(align_class_names(source, known_classes))
    return LabeledInputs.from_arrays(data[0], data[1])


def _check_support_set(
    model: Model, support_set: SupportSet, test_set: SupportSet | None, *, adapt: bool
) -> CheckResult:
    conflicting_indices = [index for group in support_set.find_conflicts() for index in group]
    blank_indices = np.flatnonzero(support_set.is_blank).tolist()
    clean_set = support_set.drop_examples(conflicting_indices + blank_indices)
    predictor = create_predictor(model)
    validator = CrossValidator.create(model, predictor, clean_set, np.arange(len(clean_set)))

    out_of_fold: OutOfFoldPredictions | None
    if test_set is None:
        out_of_fold, scored = _score_folds(validator, adapt=adapt)
    else:  # the folds only serve to find label errors
        out_of_fold = validator.predict_folds(validator.folds) if validator.folds else None
        scored = _score_test_set(validator, test_set, adapt=adapt)

    issues = find_unusable_examples(support_set)
    if out_of_fold is not None:
        issues += find_label_errors(clean_set, out_of_fold)
    issues += find_duplicates(clean_set, validator.duplicate_group_ids)
    return _create_result(scored, issues, support_set, clean_set)


def _score_folds(
    validator: CrossValidator, *, adapt: bool
) -> tuple[OutOfFoldPredictions, _ScoredExamples]:
    if not validator.folds:
        raise UserError(
            "No class has two distinct examples, so none can be held out. "
            "Add examples, or give a labeled test set with --on."
        )
    result = None
    if adapt:
        support_set = validator.support_set
        fine_tuner = FineTuner(validator.model, support_set.inputs, support_set.labels)
        result = validator.validate_fine_tuning(fine_tuner, validator.folds)
    predictions = validator.predict_folds(validator.folds) if result is None else result.predictions
    is_distinct = validator.is_group_representative(predictions.indices)
    return predictions, _ScoredExamples(
        predictions.true_labels[is_distinct],
        predictions.predicted_labels[is_distinct],
        protocol=f"{len(validator.folds)}-fold cross-validation, near-duplicates counted once",
        is_adapted=result is not None,
    )


def _score_test_set(
    validator: CrossValidator, test_set: SupportSet, *, adapt: bool
) -> _ScoredExamples:
    support_set = validator.support_set
    indices, true_labels = _select_test_examples(test_set, support_set)
    state = fit_classifier(validator.model, validator.predictor, support_set, adapt=adapt)
    outputs = validator.predictor.compute_outputs(state.adapted_model, test_set.inputs)
    predicted_labels = state.readout.compute_logits(outputs[indices]).argmax(axis=1)
    return _ScoredExamples(true_labels, predicted_labels, "separate test set", state.is_adapted)


def _select_test_examples(
    test_set: SupportSet, support_set: SupportSet
) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the scorable test examples, and their support set class indices."""
    validate_label_types(support_set.classes, test_set.classes)
    labels = test_set.classes[test_set.labels]
    is_known_class = np.isin(labels, support_set.classes)
    support_contents = set(support_set.serialized_examples)
    is_leaked = np.array([content in support_contents for content in test_set.serialized_examples])
    if not is_known_class.all():
        names = format_list(np.unique(labels[~is_known_class]).tolist())
        logger.warning("Skipped test classes that are not among the examples: %s.", names)
    if is_leaked.any():
        logger.warning("Skipped %d test images that are also among the examples.", is_leaked.sum())
    if test_set.is_blank.any():
        names = format_list(test_set.names[test_set.is_blank].tolist())
        logger.warning("Skipped blank test images: %s.", names)
    indices = np.flatnonzero(is_known_class & ~is_leaked & ~test_set.is_blank)
    if len(indices) == 0:
        raise UserError("The test set has no new image of any class among the examples.")
    return indices, support_set.classes.searchsorted(labels[indices])


def _create_result(
    scored: _ScoredExamples, issues: list[DataIssue], support_set: SupportSet, clean_set: SupportSet
) -> CheckResult:
    is_correct = scored.true_labels == scored.predicted_labels
    class_metrics = _compute_class_metrics(clean_set, scored)
    protocol = scored.protocol
    scored_class_count = sum(metrics.scored > 0 for metrics in class_metrics)
    if scored_class_count < len(class_metrics):
        protocol += f", of only {scored_class_count:,} of the {len(class_metrics):,} classes"
    has_images = support_set.preprocessor.is_image
    return CheckResult(
        accuracy=float(is_correct.mean()),
        interval=compute_wilson_interval(int(is_correct.sum()), len(is_correct)),
        scored=len(is_correct),
        protocol=protocol,
        adapted=scored.is_adapted,
        classes=class_metrics,
        confusions=find_confused_pairs(
            clean_set.classes, scored.true_labels, scored.predicted_labels
        ),
        suspects=issues,
        class_images=_load_class_images(support_set) if has_images else {},
        issue_images=_load_issue_images(support_set, issues) if has_images else {},
    )


def _compute_class_metrics(support_set: SupportSet, scored: _ScoredExamples) -> list[ClassMetrics]:
    class_count = len(support_set.classes)
    correct_labels = scored.true_labels[scored.true_labels == scored.predicted_labels]
    rows = zip(
        support_set.classes.tolist(),
        np.bincount(support_set.labels, minlength=class_count).tolist(),
        np.bincount(scored.true_labels, minlength=class_count).tolist(),
        np.bincount(correct_labels, minlength=class_count).tolist(),
        strict=True,
    )
    class_metrics = []
    for label, example_count, scored_count, correct_count in rows:
        accuracy = correct_count / scored_count if scored_count else None
        class_metrics.append(ClassMetrics(label, example_count, scored_count, accuracy))
    return class_metrics


def _load_class_images(support_set: SupportSet) -> dict[Any, AnyArray]:
    _, first_indices = np.unique(support_set.labels, return_index=True)
    return {
        label: support_set.get_pixels(index)
        for label, index in zip(support_set.classes.tolist(), first_indices, strict=True)
    }


def _load_issue_images(support_set: SupportSet, issues: list[DataIssue]) -> dict[str, AnyArray]:
    paths = {
        path for issue in issues[:_MAX_ILLUSTRATED_ISSUES] for path in (issue.path, issue.like)
    }
    return {
        name: support_set.get_pixels(index)
        for index, name in enumerate(support_set.names.tolist())
        if name in paths
    }
