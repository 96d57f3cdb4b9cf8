"""Cross-validation on a user's support set, with and without fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters
from reptile.backend.predictor import LocalPredictor
from reptile.inference.adaptation import FineTuner
from reptile.inference.folds import (
    SUFFICIENT_VALIDATION_SIZE,
    Fold,
    assign_folds,
    find_duplicate_groups,
    select_folds,
)
from reptile.inference.support_set import SupportSet
from reptile.modeling.calibration import fit_temperature, log_softmax
from reptile.modeling.heads import LinearReadout
from reptile.modeling.model import Model
from reptile.modeling.open_set import ClassDistance, fit_class_distance
from reptile.system.arrays import BoolArray, Float32Array, IndexArray, split_into_batches
from reptile.system.progress import report_phase

# These two keep memory from growing as examples × classes.
_BATCH_SIZE = 512
_MAX_OTHER_LOGITS = 99


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """Predictions for held-out examples. Each array has one row for each of them.

    Attributes:
        indices: Indices into the support set.
        true_labels: Class indices.
        predicted_labels: Class indices.
        logits: The true class's logit in column 0, then the largest logits of other classes.
        true_distances: Log distance to the true class.
        predicted_distances: Log distance to the predicted class.
        other_distances: Log distance to the nearest class other than the true one.
    """

    indices: IndexArray
    true_labels: IndexArray
    predicted_labels: IndexArray
    logits: Float32Array
    true_distances: Float32Array
    predicted_distances: Float32Array
    other_distances: Float32Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the predictions of several folds or batches.

        Args:
            parts: At least one set of predictions over the same classes.

        Returns:
            Their rows in order.
        """
        return cls(
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.true_labels for part in parts]),
            np.concatenate([part.predicted_labels for part in parts]),
            np.concatenate([part.logits for part in parts]),
            np.concatenate([part.true_distances for part in parts]),
            np.concatenate([part.predicted_distances for part in parts]),
            np.concatenate([part.other_distances for part in parts]),
        )

    @property
    def is_correct(self) -> BoolArray:
        """Whether each prediction is the true label."""
        return np.asarray(self.predicted_labels == self.true_labels)

    @cached_property
    def temperature(self) -> float:
        """The softmax temperature that maximizes the likelihood of the true labels."""
        return fit_temperature(self.logits, np.zeros(len(self.indices), int))

    @property
    def negative_log_likelihood(self) -> float:
        """The mean cross-entropy at `temperature`."""
        return -float(log_softmax(self.logits / self.temperature)[:, 0].mean())


class FineTuningResult(NamedTuple):
    """The out-of-fold predictions of fine-tuned models, and the last fold's parameters."""

    predictions: OutOfFoldPredictions
    parameters: Parameters


@dataclass(frozen=True)
class CrossValidator:
    """The folds of a support set, and out-of-fold prediction on any of them.

    Attributes:
        model: The model before fine-tuning.
        predictor: A predictor for its network.
        support_set: The examples.
        embeddings: The embeddings from `model`, shape (examples, width).
        duplicate_group_ids: Index of each example's first near-duplicate, shape (examples,).
        folds: All folds. Empty if no class has two distinct examples.
    """

    model: Model
    predictor: LocalPredictor
    support_set: SupportSet
    embeddings: Float32Array
    duplicate_group_ids: IndexArray
    folds: list[Fold]

    @classmethod
    def create(
        cls, model: Model, predictor: LocalPredictor, support_set: SupportSet, indices: IndexArray
    ) -> Self:
        """Embed a support set and assign its examples to folds.

        Args:
            model: A model whose outputs are embeddings.
            predictor: A predictor for its network.
            support_set: The examples.
            indices: Sorted indices of the examples to use.

        Returns:
            The cross-validator.
        """
        with report_phase("Embedding the examples"):
            embeddings = predictor.compute_outputs(model, support_set.inputs)
        labels = support_set.labels
        group_ids = find_duplicate_groups(embeddings, labels, indices, model.calibration)
        folds = assign_folds(labels, group_ids, indices)
        return cls(model, predictor, support_set, embeddings, group_ids, folds)

    def is_group_representative(self, indices: IndexArray) -> BoolArray:
        """Tell distinct examples from near-duplicates of earlier ones.

        Args:
            indices: Example indices, shape (n,).

        Returns:
            Whether each is the first example of its duplicate group, shape (n,).
        """
        return np.asarray(self.duplicate_group_ids[indices] == indices)

    def predict_folds(self, folds: Sequence[Fold]) -> OutOfFoldPredictions:
        """Predict held-out examples without fine-tuning.

        Args:
            folds: At least one fold.

        Returns:
            The predictions for their validation examples.
        """
        return OutOfFoldPredictions.concatenate(
            [self._predict_fold(self.embeddings, fold) for fold in folds]
        )

    def predict_sample(self) -> OutOfFoldPredictions:
        """Return `predict_folds` for just enough held-out examples to calibrate on."""
        return self.predict_folds(select_folds(self.folds, SUFFICIENT_VALIDATION_SIZE))

    def validate_fine_tuning(
        self, fine_tuner: FineTuner, folds: Sequence[Fold]
    ) -> FineTuningResult | None:
        """Fine-tune on each fold, and compare with the model as it is.

        Args:
            fine_tuner: A fine-tuner for `model` and `support_set`.
            folds: The folds to fine-tune on.

        Returns:
            The result, or None if fine-tuning is impossible, unnecessary or harmful.
        """
        if not folds or not all(fine_tuner.can_fine_tune(fold.train_indices) for fold in folds):
            return None
        if self.predict_sample().is_correct.all():
            return None
        fold_predictions = []
        for fold_number, fold in enumerate(folds, 1):
            description = f"Validating fine-tuning, fold {fold_number} of {len(folds)}"
            parameters = fine_tuner.fine_tune(fold.train_indices, description)
            embeddings = self.predictor.compute_candidate_outputs(
                self.model.with_parameters(parameters), self.support_set.inputs
            )
            fold_predictions.append(self._predict_fold(embeddings, fold))
        predictions = OutOfFoldPredictions.concatenate(fold_predictions)
        if _is_significantly_worse(predictions, self.predict_folds(folds)):
            return None
        return FineTuningResult(predictions, parameters)

    def _predict_fold(self, embeddings: Float32Array, fold: Fold) -> OutOfFoldPredictions:
        labels = self.support_set.labels
        readout = self.model.classification_head.fit_readout(
            embeddings[fold.train_indices], labels[fold.train_indices], self.model.calibration
        )
        # Near-duplicates would understate the variance of their class.
        distinct_indices = np.unique(self.duplicate_group_ids[fold.train_indices])
        class_distance = fit_class_distance(embeddings[distinct_indices], labels[distinct_indices])
        return OutOfFoldPredictions.concatenate(
            [
                _predict_batch(
                    readout, class_distance, indices, embeddings[indices], labels[indices]
                )
                for indices in split_into_batches(fold.validation_indices, _BATCH_SIZE)
            ]
        )


def _predict_batch(
    readout: LinearReadout,
    class_distance: ClassDistance,
    indices: IndexArray,
    embeddings: Float32Array,
    true_labels: IndexArray,
) -> OutOfFoldPredictions:
    logits = readout.compute_logits(embeddings)  # (batch, classes)
    distances = class_distance.compute_log_distances(embeddings)  # (batch, classes)
    predicted_labels = logits.argmax(axis=1)
    rows = np.arange(len(indices))
    is_true_class = np.arange(logits.shape[1]) == true_labels[:, None]
    # The masked true class sorts first.
    other_logits = np.sort(np.where(is_true_class, -np.inf, logits))[:, 1:]
    return OutOfFoldPredictions(
        indices=indices,
        true_labels=true_labels,
        predicted_labels=predicted_labels,
        logits=np.column_stack([logits[rows, true_labels], other_logits[:, -_MAX_OTHER_LOGITS:]]),
        true_distances=distances[rows, true_labels],
        predicted_distances=distances[rows, predicted_labels],
        other_distances=np.where(is_true_class, np.inf, distances).min(axis=1),
    )


def _is_significantly_worse(
    candidate: OutOfFoldPredictions, baseline: OutOfFoldPredictions
) -> bool:
    """Require both a sign test at one standard deviation and a lower likelihood.

    Fine-tuning usually helps, so a loss within the noise does not count against it.
    """
    loss_count = (baseline.is_correct & ~candidate.is_correct).sum()
    win_count = (candidate.is_correct & ~baseline.is_correct).sum()
    if loss_count - win_count <= np.sqrt(loss_count + win_count):
        return False
    return candidate.negative_log_likelihood > baseline.negative_log_likelihood
