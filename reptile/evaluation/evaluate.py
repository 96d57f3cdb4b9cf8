"""`evaluate` and `compare_models`: scores on seeded or saved episodes."""

from typing import Any

from reptile.errors import UserError
from reptile.evaluation.evaluator import EvaluationOptions
from reptile.evaluation.plan import EvaluationData, plan_baseline, plan_evaluation
from reptile.evaluation.score import PairedDifference, Score
from reptile.modeling.model import Model
from reptile.sampling.episode_samplers import IntOrRange
from reptile.stages.runners import open_runner
from reptile.system.files import PathLike, resolve_path
from reptile.system.log import suppress_messages


def evaluate(
    model: PathLike | Model,
    data: EvaluationData,
    *,
    ways: IntOrRange | None = None,
    shots: IntOrRange | None = None,
    queries: int | None = None,
    episodes: int | None = None,
    split: str | None = None,
    within_group: bool = False,
    transductive: bool = False,
    seed: int = 0,
    path_column: str | None = None,
    label_column: str | None = None,
    save_episodes: PathLike | None = None,
    device: str = "auto",
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> Any:
    """Score a model on seeded episodes, with a 95% confidence interval.

    Classes or tasks that the model was trained on are excluded, unless `split` is "train".

    Args:
        model: A model, a model file, a run directory or the name of a built-in model.
        data: A store, a source, or saved episodes. Saved episodes take no sampling options.
        ways: Classes per episode, or a (minimum, maximum) pair. Default: 5.
        shots: Support examples per class, or support rows per task; or a pair. Default: 1 for
            classification, 5 for regression.
        queries: Queries per class or task. Default: the recipe's `evaluation.queries`, reduced
            to fit the class sizes.
        episodes: Number of episodes. Default: the recipe's `evaluation.episodes`.
        split: "train", "validation", "test" or "all". Default: "all" if the data has no splits
            of its own and is new to the model, else "test".
        within_group: Whether each episode's classes come from one group.
        transductive: Whether an episode's queries share batch statistics.
        seed: Seed of the episodes.
        path_column: The column of a label manifest that holds file paths.
        label_column: The column of a label manifest that holds labels.
        save_episodes: A new file in which to save the episodes.
        device: "cpu", "gpu", or "auto" for a GPU if one is usable.
        address: A Ray cluster that reads the examples and runs the network: HOST:PORT or "auto".
            Default: none.
        workers: The number of Ray workers, or without `address` of local processes and threads.
            Default: one for each GPU of a cluster, or else for each CPU.
        quiet: Whether to suppress messages and progress.

    Returns:
        A `ClassificationScore`, or a `RegressionScore` for a table model.

    Raises:
        UserError: If an option is invalid, the data does not match the model or is too small,
            or `save_episodes` exists.

    Example:
        >>> score = reptile.evaluate("handwriting", "scribbles", ways=5, shots=1, episodes=200)
        >>> print(score.accuracy, score.ci95)
    """
    options = EvaluationOptions(
        ways=ways,
        shots=shots,
        queries=queries,
        episodes=episodes,
        split=split,
        within_group=within_group,
        transductive=transductive,
        seed=seed,
        path_column=path_column,
        label_column=label_column,
    )
    with suppress_messages(enabled=quiet), open_runner(device, address, workers) as runner:
        _check_episodes_path(save_episodes)
        plan = plan_evaluation(Model.load(model), data, options, runner)
        return plan.run_evaluation(save_episodes)


def compare_models(
    model: PathLike | Model,
    baseline_model: PathLike | Model,
    data: EvaluationData,
    *,
    save_episodes: PathLike | None = None,
    device: str = "auto",
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> tuple[Score, PairedDifference]:
    """Score two models on the same episodes: those that `evaluate` samples for the first.

    Args:
        model: The model to score. Its recipe supplies the defaults and the data's splits.
        baseline_model: The model to subtract. Its preprocessing may differ if `data` is a source.
        data: A store, a source, or saved episodes.
        save_episodes: A new file in which to save the episodes.
        device: As in `evaluate`.
        address: As in `evaluate`.
        workers: As in `evaluate`.
        quiet: Whether to suppress messages and progress.
        **options: The other keywords of `evaluate`.

    Returns:
        The score of `model`, and its paired difference from `baseline_model`.

    Raises:
        UserError: As `evaluate`, or if the models cannot be compared on these episodes. Either
            is raised before any scoring.
    """
    with suppress_messages(enabled=quiet), open_runner(device, address, workers) as runner:
        _check_episodes_path(save_episodes)
        model = Model.load(model)
        baseline_model = Model.load(baseline_model)
        _validate_same_task(model, baseline_model)
        plan = plan_evaluation(model, data, EvaluationOptions(**options), runner)
        try:
            baseline_plan = plan_baseline(plan, baseline_model, data)
        except UserError as error:
            raise UserError(f"Cannot score the baseline model: {error}") from error
        score = plan.run_evaluation(save_episodes)
        return score, score - baseline_plan.run_evaluation()


def _validate_same_task(model: Model, baseline_model: Model) -> None:
    task = _describe_task(model)
    baseline_task = _describe_task(baseline_model)
    if task != baseline_task:
        raise UserError(
            f"Cannot compare a model for {task} with a baseline model for {baseline_task}."
        )


def _describe_task(model: Model) -> str:
    schema = model.preprocessing.table
    if schema is None:
        return "classification"
    order = "" if schema.order is None else f" in order of {schema.order!r}"
    return f"regression of {schema.target.name!r} by {schema.task!r}{order}"


def _check_episodes_path(path: PathLike | None) -> None:
    if path and resolve_path(path).exists():
        raise UserError(f"{path} already exists. Pass a new path to --save-episodes.")
