"""Fitting a classifier: adapt the network, then fit its readout and its open-set detector."""

from dataclasses import dataclass

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters
from reptile.backend.predictor import LocalPredictor
from reptile.errors import UserError
from reptile.inference.adaptation import FineTuner
from reptile.inference.classifier_state import ClassifierState
from reptile.inference.cross_validation import CrossValidator, OutOfFoldPredictions
from reptile.inference.folds import Fold, select_folds
from reptile.inference.support_set import SupportSet
from reptile.modeling.heads import LinearReadout
from reptile.modeling.model import Model
from reptile.modeling.open_set import (
    OpenSetDetector,
    create_distance_prior,
    fit_class_distance,
    fit_rejection_threshold,
)
from reptile.modeling.predictor import InferenceMode
from reptile.system.arrays import BoolArray, Float32Array, IndexArray

# Each fold that validates fine-tuning costs a fine-tuning run, so few are used.
_FINE_TUNING_VALIDATION_SIZE = 40  # held-out examples
_MAX_FINE_TUNING_FOLDS = 2
_SMALL_SUPPORT_SIZE = 30  # examples; a smaller set gets one fold, to be fitted in seconds
_PRIOR_SAMPLE_COUNT = 20  # held-out examples that weigh as much as the model's temperature


@dataclass(frozen=True)
class _AdaptedNetwork:
    """A network's view of the usable support examples.

    Attributes:
        parameters: Fine-tuned parameters, or None if the model is used as it is.
        outputs: Network outputs, shape (examples, width).
        labels: Class indices, shape (examples,).
        is_distinct: False for a near-duplicate of an earlier example, shape (examples,).
        out_of_fold: Cross-validated predictions, or None if there are none.
    """

    parameters: Parameters | None
    outputs: Float32Array
    labels: IndexArray
    is_distinct: BoolArray
    out_of_fold: OutOfFoldPredictions | None


def fit_classifier(
    model: Model, predictor: LocalPredictor, support_set: SupportSet, *, adapt: bool
) -> ClassifierState:
    """Fit a classifier to a support set.

    Args:
        model: A classification model.
        predictor: A predictor for its network.
        support_set: Examples that were loaded for `model`.
        adapt: Whether the network may be fine-tuned.

    Returns:
        The fitted state.

    Raises:
        UserError: If an example is blank or a class has only conflicting examples. With a linear
            head, also if `adapt` is false or there are more classes than outputs.
    """
    if not adapt and model.recipe.network.has_output_layer:
        raise UserError(
            "adapt=False (--no-adapt) cannot be used with network.head='linear', which learns the "
            "classes only by fine-tuning. Allow it, or use a model with the prototype head."
        )
    indices = support_set.select_usable_indices()
    model.classification_head.validate_way_count(len(support_set.classes))
    if uses_recipe_inner_loop(model, adapt=adapt):
        network = _adapt_with_inner_loop(model, predictor, support_set, indices)
    else:
        network = _adapt_with_cross_validation(model, predictor, support_set, indices, adapt=adapt)
    readout = _fit_calibrated_readout(model, network)
    detector = _fit_detector(model, network, is_pretrained=support_set.preprocessor.is_pretrained)
    return ClassifierState(
        model=model,
        adapted_parameters=network.parameters,
        classes=support_set.classes,
        labels=network.labels,
        serialized_examples=[support_set.serialized_examples[index] for index in indices],
        readout=readout,
        detector=detector,
        rejects_photos=support_set.has_only_drawings,
    )


def uses_recipe_inner_loop(model: Model, *, adapt: bool) -> bool:
    """Tell whether fitting runs `evaluation.inner_steps` instead of cross-validating.

    Args:
        model: A classification model.
        adapt: Whether the network may be fine-tuned.

    Returns:
        True for a linear head, and for a recipe with inner steps unless `adapt` is false.
    """
    if model.recipe.network.has_output_layer:
        return True
    return adapt and model.inference_mode is not InferenceMode.EMBEDDING


def _adapt_with_inner_loop(
    model: Model, predictor: LocalPredictor, support_set: SupportSet, indices: IndexArray
) -> _AdaptedNetwork:
    """Run the recipe's `evaluation.inner_steps`, exactly as an evaluation episode does."""
    inputs = support_set.inputs[indices]
    labels = support_set.labels[indices]
    adapted_model = predictor.adapt_to_support(model, inputs, labels)
    outputs = predictor.compute_outputs(adapted_model, inputs, support_inputs=inputs)
    is_distinct = np.ones(len(indices), bool)
    return _AdaptedNetwork(adapted_model.parameters, outputs, labels, is_distinct, None)


def _adapt_with_cross_validation(
    model: Model,
    predictor: LocalPredictor,
    support_set: SupportSet,
    indices: IndexArray,
    *,
    adapt: bool,
) -> _AdaptedNetwork:
    """Fine-tune if `adapt` allows it and held-out examples do not speak against it."""
    validator = CrossValidator.create(model, predictor, support_set, indices)
    labels = support_set.labels[indices]
    is_distinct = validator.is_group_representative(indices)
    if adapt:
        fine_tuner = FineTuner(model, support_set.inputs, support_set.labels, predictor.device)
        folds = _select_fine_tuning_folds(validator.folds, len(indices))
        result = validator.validate_fine_tuning(fine_tuner, folds)
        if result is not None:
            parameters = fine_tuner.continue_fine_tuning(result.parameters, indices, "Fine-tuning")
            adapted_model = model.with_parameters(parameters)
            outputs = predictor.compute_outputs(adapted_model, support_set.inputs)[indices]
            return _AdaptedNetwork(parameters, outputs, labels, is_distinct, result.predictions)
    out_of_fold = validator.predict_sample() if validator.folds else None
    return _AdaptedNetwork(None, validator.embeddings[indices], labels, is_distinct, out_of_fold)


def _select_fine_tuning_folds(folds: list[Fold], example_count: int) -> list[Fold]:
    max_fold_count = 1 if example_count < _SMALL_SUPPORT_SIZE else _MAX_FINE_TUNING_FOLDS
    return select_folds(folds, _FINE_TUNING_VALIDATION_SIZE)[:max_fold_count]


def _fit_calibrated_readout(model: Model, network: _AdaptedNetwork) -> LinearReadout:
    """Fit the readout, with the out-of-fold temperature shrunk toward the model's."""
    head = model.classification_head
    readout = head.fit_readout(network.outputs, network.labels, model.calibration)
    temperature = model.calibration.get_temperature(network.labels[network.is_distinct])
    if network.out_of_fold is not None:
        example_count = len(network.out_of_fold.indices)
        weight = example_count / (example_count + _PRIOR_SAMPLE_COUNT)
        temperature = temperature ** (1 - weight) * network.out_of_fold.temperature**weight
    return readout.scale_by_temperature(temperature)


def _fit_detector(
    model: Model, network: _AdaptedNetwork, *, is_pretrained: bool
) -> OpenSetDetector | None:
    if model.recipe.network.has_output_layer:  # logits carry no distance to a class
        return None
    class_distance = fit_class_distance(
        network.outputs[network.is_distinct], network.labels[network.is_distinct]
    )
    # A fine-tuned encoder gains much from each example, so its folds overstate the distances.
    is_pessimistic = is_pretrained and network.parameters is not None
    prior = create_distance_prior(model.calibration, is_pessimistic_estimate=is_pessimistic)
    if network.out_of_fold is None:
        no_distances = np.zeros(0, np.float32)
        threshold = fit_rejection_threshold(no_distances, no_distances, prior)
    else:
        threshold = fit_rejection_threshold(
            network.out_of_fold.predicted_distances, network.out_of_fold.other_distances, prior
        )
    return OpenSetDetector(class_distance, threshold)
