"""The client's side of a training job: upload code and data, follow the log, fetch the results."""

import base64
import io
import json
import logging
import math
import shlex
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pipeline
import reptile
from pipeline import head_node_jobs
from reptile.data.store import Store
from reptile.data.store_cache import is_hdf5_path
from reptile.distributed.jobs import JobClient
from reptile.errors import UserError
from reptile.system.files import AnyPath, get_cache_directory, is_uri, write_file
from reptile.system.progress import report_progress
from reptile.training.plan import TrainingPlan, make_plan
from reptile.training.run_directory import OUTPUT_FILES, RESULT_FILE, find_run_directory
from reptile.training.trainer import Result

logger = logging.getLogger("reptile.pipeline")

STORE_PART_BYTES = 64 << 20  # Ray rejects an upload of more than 100 MiB.
_INITIAL_MODEL_FILE = "init.h5"


class JobFailedError(Exception):
    """A job failed, and its log has already shown why. The argument is its exit status."""


def submit_training_job(
    address: str,
    data: str,
    recipe: str | None,
    overrides: Mapping[str, Any],
    init: str | None,
    output_directory: str | None,
    *,
    detach: bool,
) -> Result | dict[str, str]:
    """Build the store locally, and train on it as a job on a cluster.

    Args:
        address: The URL of the cluster's dashboard.
        data: A store or a source, as for `train`.
        recipe: A built-in recipe's name, a recipe file, or None for the default.
        overrides: Recipe settings by dotted key.
        init: A model to start from.
        output_directory: Where the results go. A local directory is mirrored under ~/reptile on
            the head node.
        detach: Whether to return as soon as the job is submitted.

    Returns:
        The result; or with `detach`, the job ID and the head node's run directory under the keys
        "job" and "run".

    Raises:
        UserError: If an argument is invalid or the dashboard is unreachable.
        JobFailedError: If the job fails.
    """
    client = JobClient(address)
    # Planning here rejects invalid arguments before anything is uploaded.
    plan = make_plan(data, recipe, overrides, init)
    run_directory = find_run_directory(plan, output_directory)
    job_run_directory = _get_job_run_directory(run_directory, plan)
    job_id = _start_training_job(client, data, plan, job_run_directory, detach=detach)

    destination = job_run_directory
    instructions = [f"The job continues: ray job logs --follow --address {address} {job_id}"]
    if isinstance(run_directory, Path):
        destination = f"~/reptile/{job_run_directory} on the head node"
        fetch_command = _format_fetch_command(address, job_run_directory, str(run_directory))
        instructions.append(f"After it ends: {fetch_command}")
    logger.info("Submitted job %s. It writes to %s.", job_id, destination)
    if detach:
        _log_lines(instructions)
        return {"job": job_id, "run": job_run_directory}

    try:
        exit_status = client.follow_job(job_id, sys.stderr.write)
    except KeyboardInterrupt, UserError:
        _log_lines(instructions)
        raise
    if exit_status != 0:
        raise JobFailedError(exit_status)
    if isinstance(run_directory, Path):
        return fetch_run(address, job_run_directory, run_directory)
    return _load_result(run_directory)


def fetch_run(address: str, run_directory: str, output_directory: Path) -> Result:
    """Copy a finished run's output files, without its checkpoints, from the head node.

    Args:
        address: The URL of the cluster's dashboard.
        run_directory: The run directory that `submit_training_job` reported.
        output_directory: The local directory to copy to.

    Returns:
        The run's result.

    Raises:
        UserError: If the run has not finished, or a different local file would be overwritten.
    """
    client = JobClient(address)
    with stage_code() as working_directory:
        encoded_archive = client.run_helper_job(
            head_node_jobs.__name__,
            ["archive-run", run_directory],
            {"working_dir": str(working_directory)},
        )
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(encoded_archive))) as archive:
        contents = {output_directory / name: archive.read(name) for name in OUTPUT_FILES}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(
                f"{path} exists with different content. Fetch the run to another directory: "
                f"{_format_fetch_command(address, run_directory, 'DIRECTORY')}"
            )
    for path, content in contents.items():
        write_file(path, content)
    return _load_result(output_directory)


def _get_job_run_directory(run_directory: AnyPath, plan: TrainingPlan) -> str:
    """Return the job's --out. A local path becomes relative, so that it stays under ~/reptile."""
    if not isinstance(run_directory, Path):
        return str(run_directory)
    parts = [part for part in run_directory.parts if part not in (run_directory.anchor, "..")]
    return "/".join(parts or ["runs", plan.default_run_name])


def _start_training_job(
    client: JobClient, data: str, plan: TrainingPlan, job_run_directory: str, *, detach: bool
) -> str:
    with stage_code() as working_directory:
        is_remote = is_uri(data) and is_hdf5_path(data)
        job_data = data if is_remote else upload_store(client, plan.store, working_directory)
        arguments = ["train", job_data, f"--out={job_run_directory}"]
        arguments += _stage_plan(plan, working_directory)
        if not detach:
            arguments.append("--no-summary")  # The client prints it.
        return client.start_job("pipeline", arguments, {"working_dir": str(working_directory)})


@contextmanager
def stage_code() -> Iterator[Path]:
    """Yield a job's working directory: the installed packages, inside a temporary directory."""
    with tempfile.TemporaryDirectory(dir=get_cache_directory("jobs")) as temporary_directory:
        working_directory = Path(temporary_directory, "code")
        for package in (reptile, pipeline):
            package_directory = Path(str(package.__file__)).parent
            shutil.copytree(
                package_directory,
                working_directory / package_directory.name,
                ignore=shutil.ignore_patterns("__pycache__"),
            )
        yield working_directory


def upload_store(client: JobClient, store: Store, working_directory: Path) -> str:
    """Copy `store` to the head node's cache unless it is there, and return its path there.

    Each part has its own job, because Ray deletes an unused upload after ten minutes.
    """
    runtime_env: dict[str, Any] = {"working_dir": str(working_directory)}
    part_count = math.ceil(store.path.stat().st_size / STORE_PART_BYTES)
    if part_count > 1:  # Uploading a single part takes no longer than this lookup.
        arguments = ["find-store", store.checksum]
        remote_path = client.run_helper_job(head_node_jobs.__name__, arguments, runtime_env)
        if remote_path != head_node_jobs.STORE_MISSING:
            return remote_path

    part_package = working_directory.with_name(head_node_jobs.PART_PACKAGE)
    runtime_env["py_modules"] = [str(part_package)]
    with (
        store.path.open("rb") as file,
        report_progress("Uploading the store", part_count) as update_progress,
    ):
        for part_index in range(part_count):
            write_file(part_package / head_node_jobs.PART_FILE, file.read(STORE_PART_BYTES))
            arguments = ["receive-store-part", store.checksum, str(part_index), str(part_count)]
            remote_path = client.run_helper_job(head_node_jobs.__name__, arguments, runtime_env)
            update_progress(part_index + 1)
    return remote_path


def _stage_plan(plan: TrainingPlan, working_directory: Path) -> list[str]:
    """Write the resolved recipe and any initial model, and return the options that select them."""
    recipe_file = f"{plan.recipe_name}.toml"
    recipe_text = plan.recipe.to_toml(include_cluster=True)
    (working_directory / recipe_file).write_text(recipe_text, encoding="utf-8")
    options = [f"--recipe={recipe_file}"]
    if plan.initial_model:
        plan.initial_model.save(working_directory / _INITIAL_MODEL_FILE)
        options.append(f"--init={_INITIAL_MODEL_FILE}")
    return options


def _format_fetch_command(address: str, run_directory: str, output_directory: str) -> str:
    arguments = ["--address", address, run_directory, "-o", output_directory]
    return shlex.join(["reptile", "fetch", *arguments])


def _log_lines(lines: list[str]) -> None:
    for line in lines:
        logger.info("%s", line)


def _load_result(run_directory: AnyPath) -> Result:
    return Result.from_dict(json.loads((run_directory / RESULT_FILE).read_bytes()), run_directory)
