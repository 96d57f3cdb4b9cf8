"""The client's side of a submitted `build`, `evaluate` or `predict`."""

import logging
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from pipeline import job_output
from pipeline.submit import JobFailedError, stage_code, upload_store
from reptile.data.sources.file_listing import walk_directory
from reptile.data.sources.registry import is_named_source
from reptile.data.store import Store
from reptile.distributed.jobs import JobClient
from reptile.errors import UserError
from reptile.modeling.builtin_models import MODEL_FILE
from reptile.system.files import is_uri
from reptile.system.hdf5 import read_file_kind

logger = logging.getLogger("reptile.pipeline")

MAX_UPLOAD_BYTES = 90 << 20  # Ray's limit of 100 MiB also covers the code
_JOB_MODULE = "pipeline.stage_job"


def submit_stage_job(
    address: str, command_line: Sequence[str], input_paths: Sequence[str], *, detach: bool
) -> str:
    """Run a command as a job on a cluster, and copy its output to this process's.

    Args:
        address: The URL of the cluster's dashboard.
        command_line: The command's name and its arguments.
        input_paths: The arguments that name inputs. Those that exist locally are uploaded.
        detach: Whether to return as soon as the job is submitted.

    Returns:
        The job ID.

    Raises:
        UserError: If the dashboard is unreachable, or the local inputs are too large.
        JobFailedError: If the job fails.
    """
    client = JobClient(address)
    with stage_code() as working_directory:
        job_paths = _upload_inputs(client, input_paths, working_directory)
        command_name, *arguments = command_line
        arguments = [_replace_path(argument, job_paths) for argument in arguments]
        mode = job_output.PLAIN_MODE if detach else job_output.ENCODED_MODE
        job_id = client.start_job(
            _JOB_MODULE,
            [mode, command_name, "--address=auto", *arguments],
            {"working_dir": str(working_directory)},
        )
    logger.info("Submitted job %s.", job_id)
    instruction = f"The job continues: ray job logs --follow --address {address} {job_id}"
    if detach:
        logger.info("%s", instruction)
        return job_id

    decoder = job_output.OutputDecoder(sys.stdout.buffer.write, sys.stderr.write)
    try:
        exit_status = client.follow_job(job_id, decoder.decode_text)
    except KeyboardInterrupt, UserError:
        logger.info("%s", instruction)
        raise
    if exit_status != 0:
        raise JobFailedError(exit_status)
    return job_id


def _upload_inputs(
    client: JobClient, input_paths: Sequence[str], working_directory: Path
) -> dict[str, str]:
    """Send or stage the local inputs, and return the job's path for each."""
    local_paths = {
        name: Path(name).expanduser()
        for name in input_paths
        if not is_uri(name) and not is_named_source(name) and Path(name).expanduser().exists()
    }
    job_paths = {}
    sources_by_target: dict[Path, Path] = {}
    for name, path in local_paths.items():
        if path.is_file() and read_file_kind(path) == "store":
            job_paths[name] = upload_store(client, Store.open(path), working_directory)
            continue
        job_path = _get_job_path(path)
        job_paths[name] = job_path.as_posix()
        for file in _list_input_files(path):
            sources_by_target[job_path / file.relative_to(path)] = file
    byte_count = sum(file.stat().st_size for file in sources_by_target.values())
    if byte_count > MAX_UPLOAD_BYTES:
        raise UserError(
            f"The local inputs have {byte_count >> 20:,} MiB, and a job uploads at most "
            f"{MAX_UPLOAD_BYTES >> 20} MiB. Copy them to a bucket, and pass s3:// or gs:// URIs."
        )
    for target, source in sources_by_target.items():
        target_path = working_directory / job_output.UPLOAD_DIRECTORY / target
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target_path)
    return job_paths


def _get_job_path(path: Path) -> Path:
    """Keep a path below the current directory as it is, so that the job prints the user's names."""
    if path.is_absolute() or not path.parts or ".." in path.parts:
        return Path(*path.resolve().parts[1:])
    return path


def _list_input_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / MODEL_FILE).is_file():  # a run directory, whose checkpoints are not needed
        return [path / MODEL_FILE]
    return [Path(file) for file in walk_directory(path)]


def _replace_path(argument: str, job_paths: dict[str, str]) -> str:
    flag, separator, value = argument.partition("=")
    if flag.startswith("--") and separator:
        return f"{flag}={job_paths.get(value, value)}"
    return job_paths.get(argument, argument)
