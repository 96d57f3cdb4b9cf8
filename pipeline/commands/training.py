"""`train`, `evaluate`, `submit` and `fetch`."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option
from typer.core import TyperGroup

import reptile
from pipeline.commands import options
from pipeline.output import print_result
from reptile.errors import UserError

# `reptile.config.list_builtin_recipes` returns the same, but importing it would slow down --help.
_RECIPE_NAMES = ", ".join(
    sorted(path.stem for path in Path(reptile.__file__).parent.glob("recipes/*.toml"))
)

# The parameters of each submittable stage that name one input. `predict` also has `query_paths`.
_INPUT_PARAMETERS = {
    "build": ("source",),
    "evaluate": ("model", "data", "baseline_model"),
    "predict": ("support", "classifier_path", "model"),
}

DashboardOption = Annotated[
    str, Option("--address", metavar="URL", description="URL of the Ray cluster's dashboard.")
]


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """The parsed arguments of `train`, to be run here or submitted to a cluster."""

    data: str
    recipe: str | None
    overrides: dict[str, Any]  # by dotted recipe key
    initial_model: str | None
    output_directory: str | None
    cluster_address: str | None
    as_json: bool
    prints_summary: bool


def train_model(
    context: typer.Context,
    data: Annotated[
        str,
        Argument(metavar="DATA", description=f"A store, or a source: {options.SOURCE_CHOICES}."),
    ],
    *,
    recipe: Annotated[
        str | None,
        Option(
            "--recipe",
            metavar="NAME",
            description=f"A TOML file, or one of: {_RECIPE_NAMES}. Default: chosen from the data.",
        ),
    ] = None,
    output_directory: Annotated[
        str | None,
        Option("--out", metavar="DIRECTORY", description="Run directory. Default: under runs/."),
    ] = None,
    worker_count: Annotated[
        int | None,
        Option(
            "--workers",
            description="Number of workers. Default: GPU count, or CPU count without a GPU.",
        ),
    ] = None,
    step_count: Annotated[
        int | None, Option("--steps", description="Number of meta-steps. Default: from the recipe.")
    ] = None,
    seed: Annotated[
        int | None, Option("--seed", description="Seed for initial weights and task sampling.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", description="Override a recipe key. May be repeated."),
    ] = None,
    cluster_address: options.ClusterAddressOption = None,
    initial_model: Annotated[
        str | None,
        Option(
            "--init",
            metavar="MODEL",
            description="Initial weights: a model file, a run directory or handwriting.",
        ),
    ] = None,
    size: options.SizeOption = None,
    color: options.ColorOption = None,
    kind: options.KindOption = None,
    split: options.SplitOption = None,
    class_scope: options.ClassScopeOption = None,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    task_column: options.TaskOption = None,
    target_column: options.TargetOption = None,
    order_column: options.OrderOption = None,
    ignored_columns: options.IgnoreOption = None,
    as_json: options.JsonOption = False,
    # A submitted job passes --no-summary, because the submitting process prints the summary.
    prints_summary: Annotated[bool, Option("--summary/--no-summary", hidden=True)] = True,
) -> None:
    """Meta-train a model, or resume an interrupted run."""
    from reptile.config import parse_assignment

    option_values = {
        "cluster.workers": worker_count,
        "meta.steps": step_count,
        "seed": seed,
        "data.size": size,
        "data.color": color,
        "data.kind": kind,
        "data.split": split,
        "data.classes": class_scope,
        "data.path_column": path_column,
        "data.label_column": label_column,
        "data.task": task_column,
        "data.target": target_column,
        "data.order": order_column,
        "data.ignore": ignored_columns or None,
    }
    overrides = dict(map(parse_assignment, assignments or ()))
    overrides |= {key: value for key, value in option_values.items() if value is not None}
    request = TrainingRequest(
        data=data,
        recipe=recipe,
        overrides=overrides,
        initial_model=initial_model,
        output_directory=output_directory,
        cluster_address=cluster_address,
        as_json=as_json,
        prints_summary=prints_summary,
    )
    # `submit` invokes this command with its own handler as the context's object.
    handle_request = context.obj or _run_training
    handle_request(request)


def evaluate_model(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", description="Model file, run directory, handwriting or photographs."
        ),
    ],
    data: Annotated[str, Argument(metavar="DATA", description="Store, source or saved episodes.")],
    *,
    ways: Annotated[
        str | None,
        Option("--ways", metavar="N", description="Classes per episode, as 5 or 5-20. Default: 5."),
    ] = None,
    shots: Annotated[
        str | None,
        Option(
            "--shots",
            metavar="K",
            description="Support examples per class, or support rows per task, as 5 or 1-5. "
            "Default: 1 example, or 5 rows.",
        ),
    ] = None,
    query_count: Annotated[
        int | None, Option("--queries", description="Queries per class. Default: from the recipe.")
    ] = None,
    episode_count: Annotated[
        int | None,
        Option("--episodes", description="Number of episodes. Default: from the recipe."),
    ] = None,
    split: Annotated[
        str | None,
        Option(
            "--split",
            metavar="[train|validation|test|all]",
            description="Split to sample episodes from. Default: test, if the data has one.",
        ),
    ] = None,
    within_group: Annotated[
        bool,
        Option(
            "--within-group", description="Sample each episode from one group, such as an alphabet."
        ),
    ] = False,
    transductive: Annotated[
        bool,
        Option("--transductive", description="Let an episode's queries share batch statistics."),
    ] = False,
    seed: Annotated[int, Option("--seed", description="Seed for episode sampling.")] = 0,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    episodes_path: Annotated[
        str | None,
        Option("--save-episodes", metavar="FILE", description="Also save the episodes here."),
    ] = None,
    baseline_model: Annotated[
        str | None,
        Option(
            "--against",
            metavar="MODEL",
            description="Baseline model for a paired difference on the same episodes.",
        ),
    ] = None,
    per_episode: Annotated[
        bool, Option("--per-episode", description="Print JSON with the score of each episode.")
    ] = False,
    device: options.DeviceOption = "auto",
    cluster_address: options.ClusterAddressOption = None,
    worker_count: options.WorkersOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Evaluate a model on seeded episodes, with a 95% confidence interval."""
    from reptile.evaluation.evaluate import compare_models

    evaluation_options: dict[str, Any] = {
        "ways": _parse_range("--ways", ways),
        "shots": _parse_range("--shots", shots),
        "queries": query_count,
        "episodes": episode_count,
        "split": split,
        "within_group": within_group,
        "transductive": transductive,
        "seed": seed,
        "path_column": path_column,
        "label_column": label_column,
        "save_episodes": episodes_path,
        "device": device,
        "address": cluster_address,
        "workers": worker_count,
    }
    if baseline_model:
        score, difference = compare_models(model, baseline_model, data, **evaluation_options)
    else:
        score = reptile.evaluate(model, data, **evaluation_options)
        difference = None
    summary = score.to_dict()
    text = str(score)
    if per_episode:
        summary["per_episode"] = score.per_episode
    if difference is not None:
        summary["difference"] = difference.to_dict()
        text += f"\nAgainst {baseline_model}: {difference}"
    print_result(summary, text, as_json=as_json or per_episode)


def submit_job(
    context: typer.Context,
    command_line: Annotated[
        list[str],
        Argument(
            metavar="COMMAND",
            description="-- build, train, evaluate or predict, and its arguments.",
        ),
    ],
    *,
    address: DashboardOption,
    detach: Annotated[
        bool, Option("--detach", description="Return as soon as the job is submitted.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Run a command on a Ray cluster, stream its log and return its result."""
    command_name, *arguments = command_line
    if command_name not in ("train", *_INPUT_PARAMETERS):
        raise UserError(
            f"Only train, build, evaluate and predict can be submitted, not {command_name!r}. "
            "Use: reptile submit --address URL -- train DATA"
        )
    command = cast(TyperGroup, context.find_root().command).commands[command_name]
    if command_name == "train":
        handler = partial(_submit_training, address=address, detach=detach, as_json=as_json)
        with command.make_context("reptile train", arguments, obj=handler) as train_context:
            command.invoke(train_context)
    else:
        # Parsing here rejects invalid arguments before anything is uploaded.
        parameters = command.make_context(f"reptile {command_name}", arguments).params
        _submit_stage(command_line, parameters, address=address, detach=detach, as_json=as_json)


def fetch_results(
    run_directory: Annotated[
        str, Argument(metavar="RUN", description="Run directory that submit printed.")
    ],
    *,
    address: DashboardOption,
    output_directory: Annotated[
        Path | None, Option("--output", "-o", description="Local directory. Default: RUN.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Download a finished job's model and report from the head node."""
    from pipeline.submit import fetch_run

    result = fetch_run(address, run_directory, output_directory or Path(run_directory))
    print_result(result.to_dict(), str(result), as_json=as_json)


def _run_training(request: TrainingRequest) -> None:
    result = reptile.train(
        request.data,
        request.recipe,
        out=request.output_directory,
        settings=request.overrides,
        address=request.cluster_address,
        init=request.initial_model,
    )
    if request.prints_summary:
        print_result(result.to_dict(), str(result), as_json=request.as_json)


def _submit_training(
    request: TrainingRequest, *, address: str, detach: bool, as_json: bool
) -> None:
    if request.cluster_address:
        raise UserError(
            f"A submitted job trains on the cluster at {address}. "
            f"Remove train's --address {request.cluster_address}."
        )
    from pipeline.submit import JobFailedError, submit_training_job

    try:
        result = submit_training_job(
            address,
            request.data,
            request.recipe,
            request.overrides,
            request.initial_model,
            request.output_directory,
            detach=detach,
        )
    except JobFailedError as error:  # the streamed log already shows the cause
        raise typer.Exit(*error.args) from None
    as_json = as_json or request.as_json
    if isinstance(result, dict):
        print_result(result, result["job"], as_json=as_json)
    else:
        print_result(result.to_dict(), str(result), as_json=as_json)


def _submit_stage(
    command_line: list[str],
    parameters: dict[str, Any],
    *,
    address: str,
    detach: bool,
    as_json: bool,
) -> None:
    command_name, *arguments = command_line
    _validate_stage_parameters(command_name, parameters, address)
    from pipeline.submit import JobFailedError
    from pipeline.submit_stage import submit_stage_job

    input_paths = list(parameters.get("query_paths", ()))
    input_paths += filter(None, (parameters[name] for name in _INPUT_PARAMETERS[command_name]))
    if as_json:
        arguments.insert(0, "--json")
    try:
        job_id = submit_stage_job(address, [command_name, *arguments], input_paths, detach=detach)
    except JobFailedError as error:  # the streamed log already shows the cause
        raise typer.Exit(*error.args) from None
    if detach:
        print_result({"job": job_id}, job_id, as_json=as_json or parameters["as_json"])


def _validate_stage_parameters(command_name: str, parameters: dict[str, Any], address: str) -> None:
    from reptile.system.files import is_uri

    if parameters["cluster_address"]:
        raise UserError(
            f"A submitted job runs on the cluster at {address}. "
            f"Remove {command_name}'s --address {parameters['cluster_address']}."
        )
    if parameters.get("sort_directory"):
        raise UserError("--sort-into cannot be submitted: a job's files stay on the cluster.")
    for flag, name in (("--output", "output_path"), ("--save-episodes", "episodes_path")):
        if parameters.get(name) and not is_uri(parameters[name]):
            raise UserError(
                f"{flag} {parameters[name]} is a local path, which a job cannot write. "
                "Pass an s3:// or gs:// URI."
            )


def _parse_range(flag: str, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match:
        raise UserError(f"{flag} must be an integer such as 5 or a range such as 5-20: {text!r}.")
    return int(match[1]), int(match[2] or match[1])
