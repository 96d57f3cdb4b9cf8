"""A client for Ray's Jobs API, with timeouts, retries and user-facing errors."""

import asyncio
import logging
import shlex
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, override

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from reptile.distributed.cluster import AUTHENTICATION_FAILED_MESSAGE
from reptile.errors import RunError, UserError
from reptile.system.process import override_environment

_CONNECT_TIMEOUT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 600  # Also covers one upload.
_LOG_IDLE_TIMEOUT_SECONDS = 60  # A log stream that is idle for this long is reconnected.
_POLL_INTERVAL_SECONDS = 0.5  # Doubled after each consecutive connection failure.
_MAX_RETRIES = 6
_MAX_STATUS_MESSAGE_LENGTH = 300
_USER_ERROR_EXIT_STATUS = 2
_CONNECTION_ERRORS = (ConnectionError, requests.RequestException, aiohttp.ClientError)


class _TimeoutJobClient(JobSubmissionClient):
    """Ray's client, whose requests otherwise have no timeout."""

    @override
    def _do_request(self, *arguments: Any, **options: Any) -> requests.Response:
        options.setdefault("timeout", (_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS))
        return super()._do_request(*arguments, **options)


class _LogTailer:
    """Forwards each character of a log once, although every connection restarts at offset 0."""

    def __init__(self, write_text: Callable[[str], object]) -> None:
        self._write_text = write_text
        self._forwarded_length = 0

    async def forward_stream(self, chunks: AsyncIterator[str]) -> None:
        offset = 0
        with suppress(TimeoutError, StopAsyncIteration):
            while True:
                chunk = await asyncio.wait_for(anext(chunks), _LOG_IDLE_TIMEOUT_SECONDS)
                self.forward_text(chunk, offset)
                offset += len(chunk)

    def forward_text(self, text: str, offset: int = 0) -> None:
        repeated_length = max(0, self._forwarded_length - offset)
        self._write_text(text[repeated_length:])
        self._forwarded_length = max(self._forwarded_length, offset + len(text))


class JobClient:
    """Runs Python modules as jobs on a cluster's head node.

    Every method raises UserError if the dashboard is unreachable or rejects the token, and
    RunError if it rejects the request.
    """

    def __init__(self, address: str) -> None:
        """Connect to the Ray dashboard whose URL is `address`."""
        if not address.startswith(("http://", "https://")):
            raise UserError(
                f"--address={address} must be the dashboard's URL, such as http://127.0.0.1:8265."
            )
        self._address = address
        # Ray logs each upload at INFO level, through loggers that set their own levels.
        for handler in logging.getLogger("ray").handlers:
            handler.setLevel(logging.WARNING)
        # Either variable would take precedence over `address`.
        cleared_variables = {"RAY_ADDRESS": "", "RAY_API_SERVER_ADDRESS": ""}
        with override_environment(cleared_variables), self._translate_errors():
            self._client = _TimeoutJobClient(address)

    def start_job(
        self, module_name: str, arguments: Sequence[str], runtime_env: Mapping[str, Any]
    ) -> str:
        """Start `python -m module_name *arguments` on the head node.

        Args:
            module_name: The module to run.
            arguments: Its command-line arguments, unquoted.
            runtime_env: Ray's runtime environment. Local directories in it are uploaded.

        Returns:
            The job ID.
        """
        # Ray runs the entry point in a shell. With exec, signals reach Python directly.
        entrypoint = "exec " + shlex.join(["python", "-m", module_name, *arguments])
        with self._translate_errors():
            return self._client.submit_job(entrypoint=entrypoint, runtime_env=dict(runtime_env))

    def follow_job(self, job_id: str, write_text: Callable[[str], object]) -> int:
        """Stream a job's log until the job ends, reconnecting for up to a minute.

        Args:
            job_id: From `start_job`.
            write_text: Receives each new part of the log.

        Returns:
            The job's exit status, or 1 if it was stopped or never started.
        """
        tailer = _LogTailer(write_text)

        def poll_job() -> JobDetails | None:
            asyncio.run(tailer.forward_stream(self._client.tail_job_logs(job_id)))
            details = self._get_final_details(job_id)
            if details is not None:
                tailer.forward_text(self._client.get_job_logs(job_id))
            return details

        return _report_exit_status(self._poll_until_ready(poll_job), write_text)

    def run_helper_job(
        self, module_name: str, arguments: Sequence[str], runtime_env: Mapping[str, Any]
    ) -> str:
        """Run a short job to its end, and remove it from the cluster's job list.

        Args:
            module_name: The module to run.
            arguments: Its command-line arguments, unquoted.
            runtime_env: Ray's runtime environment.

        Returns:
            The last line of the job's log, which may have any length.

        Raises:
            UserError: If the job exits with status 2.
            RunError: If it fails in another way.
        """
        job_id = self.start_job(module_name, arguments, runtime_env)
        details = self._poll_until_ready(lambda: self._get_final_details(job_id))
        # Not streamed: Ray sends each line in one WebSocket message, which is limited to 4 MiB.
        log_parts = [self._poll_until_ready(lambda: self._client.get_job_logs(job_id))]
        exit_status = _report_exit_status(details, log_parts.append)
        last_line = log_parts[-1].strip().rpartition("\n")[2]
        with self._translate_errors():
            self._client.delete_job(job_id)
        if exit_status == 0:
            return last_line
        error_type = UserError if exit_status == _USER_ERROR_EXIT_STATUS else RunError
        raise error_type(f"On the head node: {last_line}")

    def _get_final_details(self, job_id: str) -> JobDetails | None:
        details = self._client.get_job_info(job_id)
        return details if details.status.is_terminal() else None

    def _poll_until_ready[Value](self, poll: Callable[[], Value | None]) -> Value:
        """Return the first result of `poll` that is not None, retrying after lost connections."""
        failure_count = 0
        with self._translate_errors():
            while True:
                try:
                    value = poll()
                except (*_CONNECTION_ERRORS, RuntimeError):
                    failure_count += 1
                    if failure_count > _MAX_RETRIES:
                        raise
                else:
                    if value is not None:
                        return value
                    failure_count = 0
                time.sleep(_POLL_INTERVAL_SECONDS * 2**failure_count)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise UserError(AUTHENTICATION_FAILED_MESSAGE) from None
        except _CONNECTION_ERRORS as error:
            raise UserError(
                f"Cannot reach a Ray dashboard at {self._address}. "
                "Check --address, and that `ray dashboard cluster.yaml` is running."
            ) from error
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise RunError(f"The Ray dashboard rejected the request: {reason}") from error


def _report_exit_status(details: JobDetails, write_text: Callable[[str], object]) -> int:
    """Return an ended job's exit status, writing Ray's explanation if its log cannot have one."""
    if details.status == JobStatus.SUCCEEDED:
        return 0
    if details.driver_exit_code is not None and details.driver_exit_code > 0:
        return int(details.driver_exit_code)
    message = (details.message or "").strip()[:_MAX_STATUS_MESSAGE_LENGTH]
    write_text(f"The job {details.status.lower()}: {message}\n")
    return 1
