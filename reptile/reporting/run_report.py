"""A training run's HTML report."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from reptile.data.preprocessors import create_preprocessor
from reptile.evaluation.baselines import BASELINE_DESCRIPTIONS
from reptile.evaluation.classification import ClassificationEvaluator
from reptile.evaluation.evaluator import Evaluator
from reptile.evaluation.regression import RegressionEvaluator
from reptile.evaluation.score import Score
from reptile.modeling.model import Model
from reptile.reporting import charts, report_data
from reptile.reporting.history import TrainingHistory
from reptile.reporting.rendering import render_template


def render_run_report(
    run_directory: str,
    evaluator: Evaluator,
    model: Model,
    initial_model: Model,
    history: TrainingHistory,
    held_out: Sequence[Score],
    validation: Score | None,
) -> bytes:
    """Take the report's supplementary measurements, and render it.

    Args:
        run_directory: The run's path, for the title and the example commands.
        evaluator: The run's evaluator.
        model: The trained, calibrated model.
        initial_model: The model at step 0.
        history: The run's metrics, with at least one record.
        held_out: The result of `evaluator.score_held_out(model)`.
        validation: The result of `evaluator.validate_model(model)`.

    Returns:
        A self-contained HTML page.
    """
    context: dict[str, Any] = {
        "title": PurePath(run_directory).name or run_directory,
        "run_directory": run_directory,
        "quoted_run_directory": shlex.quote(run_directory),
        "store": evaluator.store,
        "class_counts": evaluator.store.count_classes_by_split(),
        "model": model,
        "recipe_sections": model.recipe.to_toml().split("\n\n"),
        "history": history,
        "held_out": held_out,
        "validation": validation,
        "charts": charts,
    }
    if isinstance(evaluator, RegressionEvaluator):
        return render_template(
            "regression_report.html",
            prediction_plots=report_data.collect_prediction_plots(evaluator, model),
            baseline_descriptions=BASELINE_DESCRIPTIONS,
            **context,
        )
    assert isinstance(evaluator, ClassificationEvaluator)
    return render_template(
        "classification_report.html",
        data=report_data.collect_classification_data(evaluator, model, initial_model, held_out),
        is_image=create_preprocessor(model.preprocessing).is_image,
        confusion_folds=report_data.CONFUSION_FOLDS,
        confusion_examples_per_class=report_data.CONFUSION_EXAMPLES_PER_CLASS,
        **context,
    )
