"""The one choice between classification and regression evaluation."""

from collections.abc import Mapping
from typing import Any

from reptile.data.store import Store
from reptile.evaluation.classification import ClassificationEvaluator
from reptile.evaluation.classification_score import ClassificationScore
from reptile.evaluation.evaluator import Evaluator
from reptile.evaluation.regression import RegressionEvaluator
from reptile.evaluation.regression_score import RegressionScore
from reptile.evaluation.score import Score
from reptile.modeling.model import Model
from reptile.modeling.predictor import Predictor

__all__ = ["Evaluator", "Score", "create_evaluator", "get_evaluator_class", "load_score"]


def get_evaluator_class(model: Model) -> type[Evaluator]:
    """Return the evaluator class for the kind of task that `model` solves."""
    return RegressionEvaluator if model.recipe.network.is_regression else ClassificationEvaluator


def create_evaluator(store: Store, model: Model, predictor: Predictor) -> Evaluator:
    """Create the evaluator for a model.

    Args:
        store: The data to sample episodes from.
        model: Supplies the recipe and the fingerprints of the training classes.
        predictor: Runs the model's network, locally or on workers.

    Returns:
        An evaluator for `model` and for other states of the same training run.
    """
    return get_evaluator_class(model)(store, model, predictor)


def load_score(saved: Mapping[str, Any]) -> Score:
    """Restore a score of either kind from the result of its `to_dict`."""
    if "mse" in saved:
        return RegressionScore.from_dict(saved)
    return ClassificationScore.from_dict(saved)
