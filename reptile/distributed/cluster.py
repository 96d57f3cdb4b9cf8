"""Starting a private Ray cluster, or connecting to an existing one."""

import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import AuthenticationError

import reptile
from reptile.distributed import ray_private_api
from reptile.errors import UserError
from reptile.system.process import get_cpu_count, is_inside_ray_job, override_environment

# `ray up` writes the cluster configuration to this file in the head node's home directory.
BOOTSTRAP_CONFIG_FILE = "ray_bootstrap_config.yaml"
AUTHENTICATION_FAILED_MESSAGE = (
    "Ray authentication failed: the token is wrong or missing. "
    "Set RAY_AUTH_TOKEN to the cluster's token, or write it to ~/.ray/auth_token."
)
_CONNECT_TIMEOUT_SECONDS = 5
_PRIVATE_TOKEN = secrets.token_hex(32)
_LOGGING_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


@contextmanager
def local_ray() -> Iterator[None]:
    """Start a private Ray cluster on loopback, for several runs or a Ray Tune search to share.

    If this process is already connected to Ray, that cluster is used instead.

    Raises:
        UserError: On Windows.
    """
    with connect_to_cluster(None):
        yield


@contextmanager
def connect_to_cluster(address: str | None) -> Iterator[bool]:
    """Connect to Ray for the duration of the block, reusing any existing connection.

    Args:
        address: HOST:PORT or "auto". With None, a Ray job connects to its own cluster, and any
            other process starts a private one.

    Yields:
        Whether a private cluster was started.

    Raises:
        UserError: On Windows, or if the cluster is unreachable or rejects the token.
    """
    if sys.platform == "win32":
        raise UserError(
            "Training is not supported on Windows. Use WSL, or `reptile submit` to a cluster."
        )
    if ray.is_initialized():
        yield False
        return
    if not address and is_inside_ray_job():
        address = "auto"
    with ExitStack() as stack:
        ray_private_api.reset_token_cache()
        stack.callback(ray_private_api.reset_token_cache)
        stack.enter_context(ray_private_api.disable_worker_logs())
        stack.enter_context(ray_private_api.disable_uv_runtime_env())
        if address:
            stack.callback(ray.shutdown)
            _join_cluster(address)
        else:
            home = stack.enter_context(use_private_environment())
            stack.callback(ray.shutdown, wait_for_processes=True)
            cpu_count = get_cpu_count()
            with override_environment({"HOME": str(home)}):
                ray.init("local", num_cpus=cpu_count, include_dashboard=False, **_LOGGING_OPTIONS)
        yield not address


def create_private_environment(home: Path) -> dict[str, str]:
    """Prepare `home` for a Ray cluster that binds to loopback and makes no outside connections.

    Args:
        home: An existing directory, which becomes HOME for Ray's processes.

    Returns:
        The environment variables to start those processes with.
    """
    # Without this file in HOME, Ray queries cloud metadata addresses at start-up.
    (home / BOOTSTRAP_CONFIG_FILE).write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),  # Hides this cluster from other Ray instances, and them from it.
        "PYTHONUSERBASE": site.getuserbase(),  # Packages installed under the real HOME.
        "CUDA_CACHE_PATH": os.environ.get("CUDA_CACHE_PATH", str(Path.home() / ".nv/ComputeCache")),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _PRIVATE_TOKEN,
    }


@contextmanager
def use_private_environment() -> Iterator[Path]:
    """Apply `create_private_environment` to this process, except for HOME.

    The caller's code keeps its real HOME, so set HOME only while starting Ray's processes.

    Yields:
        The temporary home directory for Ray's processes.
    """
    # Ray creates Unix sockets here, and their paths are limited to about 100 bytes.
    with tempfile.TemporaryDirectory(
        prefix="reptile-", dir="/tmp", ignore_cleanup_errors=True
    ) as directory:
        home = Path(directory)
        variables = create_private_environment(home)
        del variables["HOME"]
        with override_environment(variables), ray_private_api.restrict_to_loopback():
            yield home


def get_current_node_id() -> str:
    """Return the ID of the Ray node that runs this process."""
    return str(ray.get_runtime_context().get_node_id())


def _join_cluster(address: str) -> None:
    if "://" in address:
        raise UserError(
            f"--address={address} must be auto or the HOST:PORT of a cluster that includes this "
            "machine. To reach a cluster from outside, use `reptile submit`."
        )
    # A job's runtime environment already ships the code to every node.
    package_directory = str(Path(reptile.__file__).parent)
    runtime_env = None if is_inside_ray_job() else {"py_modules": [package_directory]}
    try:
        if address != "auto":
            _check_port_is_open(address)  # ray.init would retry for many minutes.
        ray.init(address, runtime_env=runtime_env, **_LOGGING_OPTIONS)
    except AuthenticationError:
        raise UserError(AUTHENTICATION_FAILED_MESSAGE) from None
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"Cannot connect to a Ray cluster at {address}: {reason}") from error


def _check_port_is_open(address: str) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
