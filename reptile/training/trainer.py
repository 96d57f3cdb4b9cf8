"""`train`: the outer loop, from data to a calibrated model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from reptile.algorithm.meta_step import run_meta_step
from reptile.config import OPTION_KEYS
from reptile.data.sources.base import DataSource
from reptile.data.store import Store
from reptile.evaluation.evaluator import Evaluator
from reptile.evaluation.registry import Score, create_evaluator, load_score
from reptile.modeling.builtin_models import MODEL_FILE
from reptile.modeling.model import Model
from reptile.reporting.history import MetricsRecorder, is_scheduled_step
from reptile.system.files import AnyPath, PathLike
from reptile.system.log import suppress_messages
from reptile.system.progress import report_phase, report_progress
from reptile.training.checkpoint import Checkpoint
from reptile.training.checkpoint_writer import CheckpointWriter
from reptile.training.plan import KerasModel, TrainingPlan, make_plan
from reptile.training.run_directory import REPORT_FILE, RunDirectory, find_run_directory

if TYPE_CHECKING:
    from reptile.distributed.executor import RayExecutor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The outcome of `train`.

    Attributes:
        run: The run directory.
        model: The path of the model file.
        source: The name of the training data.
        steps: The meta-step of the saved model. Early stopping may put it before the last.
        seconds: Total time in meta-steps.
        median_step_ms: Median duration of a meta-step.
        weights_sha256: Hash of the model's weights.
        held_out: Scores on the test split; on the validation split if the test split is too
            small or `evaluation.test` is false.
        validation: The score on the validation split, for tuning settings, if there is one.
    """

    run: str
    model: str
    source: str
    steps: int
    seconds: float
    median_step_ms: float
    weights_sha256: str
    held_out: tuple[Score, ...]
    validation: Score | None = None

    def __str__(self) -> str:
        scores = [str(score) for score in self.held_out]
        lines = [
            f"Trained on {self.source} for {self.steps:,} steps in {self.seconds:,.0f} s.",
            *(scores or ["The held-out splits are too small to score."]),
            f"Report: {self.run}/{REPORT_FILE}",
            f"Model: {self.model}",
        ]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `result.json` stores it and `train --json` prints it."""
        return {
            "run": self.run,
            "model": self.model,
            "source": self.source,
            "steps": self.steps,
            "seconds": self.seconds,
            "median_step_ms": self.median_step_ms,
            "weights_sha256": self.weights_sha256,
            "held_out": [score.to_dict() for score in self.held_out],
            "validation": self.validation.to_dict() if self.validation else None,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], run_directory: AnyPath) -> Self:
        """Restore a result.

        Args:
            saved: The result of `to_dict`.
            run_directory: Where the run is now. It may have been moved or fetched.

        Returns:
            The result, with paths in `run_directory`.
        """
        return cls(
            run=str(run_directory),
            model=str(run_directory / MODEL_FILE),
            source=saved["source"],
            steps=saved["steps"],
            seconds=saved["seconds"],
            median_step_ms=saved["median_step_ms"],
            weights_sha256=saved["weights_sha256"],
            held_out=tuple(map(load_score, saved["held_out"])),
            validation=load_score(saved["validation"]) if saved.get("validation") else None,
        )


def train(
    data: DataSource | Store,
    recipe: str | Path | None = None,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    task: str | None = None,
    target: str | None = None,
    order: str | None = None,
    ignore: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    address: str | None = None,
    init: PathLike | Model | None = None,
    backbone: KerasModel | None = None,
    quiet: bool = False,
) -> Result:
    """Meta-train a model on Ray workers, then calibrate and evaluate it.

    Repeating a call resumes an unfinished run, or returns the result of a finished one.

    Args:
        data: A store, a source, a data frame or (inputs, labels).
        recipe: A built-in recipe or a TOML file. Default: the one for the input type.
        out: The run directory, as a path or a URI. Default: runs/SOURCE-RECIPE-HASH.
        workers: Number of workers. Default: GPU count, or CPU count without a GPU.
        steps: Number of meta-steps. Default: the recipe's.
        seed: Random seed. Default: the recipe's.
        task: For a table, the column containing the task ID.
        target: For a table, the column to predict.
        order: For a table, the time column.
        ignore: For a table, columns to exclude from the features.
        settings: Settings that replace the recipe's, by dotted key.
        address: The address of a Ray cluster. Default: the one that this process is connected
            to, or else a private one on loopback.
        init: A model to start from. It fixes the network and the preprocessing.
        backbone: A Keras model that replaces the recipe's network. If it is built, training
            starts from its weights.
        quiet: Whether to hide progress and messages.

    Returns:
        The paths of the outputs, the timings and the scores.

    Raises:
        UserError: If the data or a setting is invalid, or `out` holds a different run.
        RunError: If training diverges, or a worker call fails repeatedly.

    Example:
        >>> result = train("my-images", "flash", out="runs/mine")
        >>> classifier = Classifier(result.model)
    """
    options = {
        "workers": workers,
        "steps": steps,
        "seed": seed,
        "task": task,
        "target": target,
        "order": order,
        "ignore": ignore,
    }
    overrides = dict(settings or {})
    overrides |= {OPTION_KEYS[name]: value for name, value in options.items() if value is not None}
    with suppress_messages(enabled=quiet):
        plan = make_plan(data, recipe, overrides, init, backbone)
        with RunDirectory.open(find_run_directory(plan, out), plan) as run:
            saved_result = run.load_result()
            if saved_result:
                logger.info("%s has already finished; returning its result.", run.path)
                return Result.from_dict(saved_result, run.path)
            return _execute_plan(plan, run, address)


def _execute_plan(plan: TrainingPlan, run: RunDirectory, address: str | None) -> Result:
    checkpoint = run.load_latest_checkpoint()
    logger.info("Training recipe %s on %s.", plan.recipe_name, plan.store)
    with ExitStack() as stack:
        with report_phase("Starting the workers"):
            from reptile.distributed.executor import start_executor  # Ray is slow to import

            executor = stack.enter_context(
                start_executor(plan.recipe, plan.store, plan.custom_modules, address)
            )
        initial_model = plan.create_initial_model(executor.initial_parameters)
        checkpoint = checkpoint or Checkpoint.from_initial_model(initial_model)
        evaluator = create_evaluator(plan.store, checkpoint.model, executor.predictor)
        checkpoint = _run_training_loop(checkpoint, plan, executor, evaluator, run)
        return _finalize_run(checkpoint, initial_model, evaluator, run)


def _run_training_loop(
    checkpoint: Checkpoint,
    plan: TrainingPlan,
    executor: RayExecutor,
    evaluator: Evaluator,
    run: RunDirectory,
) -> Checkpoint:
    """Take meta-steps from `checkpoint` until the last one, or until early stopping."""
    recipe = plan.recipe
    total_steps = recipe.meta.steps
    patience = recipe.evaluation.patience
    recorder = MetricsRecorder(checkpoint.history, total_steps)
    writer = CheckpointWriter(run, recipe.cluster.checkpoint_seconds)
    try:
        with report_progress("Training", total_steps, start=checkpoint.model.step) as on_progress:
            for step in range(checkpoint.model.step + 1, total_steps + 1):
                if checkpoint.history.has_stalled(patience):
                    break

                # Adapt to a batch of tasks on the workers, and apply the mean delta.
                recorder.start_step()
                state, loss = run_meta_step(checkpoint.meta_state, executor, recipe.meta)
                recorder.finish_step(loss)
                model = replace(checkpoint.model, step=step, parameters=state.parameters)

                # Validate at intervals. The score is None without a validation split.
                validation = None
                if is_scheduled_step(step, total_steps, recipe.evaluation.validations):
                    validation = evaluator.validate_model(model)
                recorder.record_step(step, executor.worker_count, validation)
                history = recorder.history

                # Keep the best parameters for early stopping.
                best_parameters = checkpoint.best_parameters
                if patience and validation and history.is_best_step(step):
                    best_parameters = state.parameters

                # One assignment commits the step, so an interrupt never sees a partial state.
                checkpoint = Checkpoint(model, state.velocity, history, best_parameters)
                on_progress(step, recorder.status)
                writer.save_if_due(checkpoint)
    except KeyboardInterrupt:
        last_step = f"{checkpoint.model.step:,}"
        logger.warning("Stopping at step %s. The same command resumes %s.", last_step, run.path)
        raise
    finally:
        writer.close(checkpoint)
    return checkpoint


def _select_final_model(
    checkpoint: Checkpoint, initial_model: Model, evaluator: Evaluator
) -> Model:
    """With early stopping, pretrained initial weights compete with the best checkpoint."""
    model = checkpoint.selected_model
    best_record = checkpoint.history.best_record
    is_pretrained = initial_model.provenance.initial_weights_sha256 is not None
    if is_pretrained and checkpoint.best_parameters is not None and best_record is not None:
        initial_score = evaluator.validate_model(initial_model)
        if initial_score and initial_score.selection_metric > best_record.selection_metric:
            model = initial_model
    if model.step < model.recipe.meta.steps:
        logger.info("Validation was best at step %s; keeping that model.", f"{model.step:,}")
    return model


def _finalize_run(
    checkpoint: Checkpoint, initial_model: Model, evaluator: Evaluator, run: RunDirectory
) -> Result:
    """Select, calibrate and save the model. Only after that is the test split read."""
    from reptile.reporting.run_report import render_run_report

    model = _select_final_model(checkpoint, initial_model, evaluator)
    run.write_file(MODEL_FILE, model.serialize())  # usable even if calibration is interrupted
    with report_phase("Calibrating"):
        model = evaluator.calibrate_model(model)
    run.write_file(MODEL_FILE, model.serialize())

    with report_phase("Scoring"):
        held_out = tuple(evaluator.score_held_out(model))
        validation = evaluator.validate_model(model)
    history = checkpoint.history
    with report_phase("Writing the report"):
        report = render_run_report(
            str(run.path), evaluator, model, initial_model, history, held_out, validation
        )
        run.write_file(REPORT_FILE, report)
    result = Result(
        run=str(run.path),
        model=str(run.path / MODEL_FILE),
        source=model.provenance.source,
        steps=model.step,
        seconds=round(history.seconds, 2),
        median_step_ms=round(history.median_step_ms, 2),
        weights_sha256=model.weights_sha256,
        held_out=held_out,
        validation=validation,
    )
    run.save_result(result.to_dict())
    return result
