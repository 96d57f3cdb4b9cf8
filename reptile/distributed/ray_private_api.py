"""Every use of Ray's private API.

Ray reads the environment variables for these switches only at import, which the caller's program
may already have done.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray._private import ray_constants, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.autoscaler.v2.sdk import get_cluster_status


@contextmanager
def disable_worker_logs() -> Iterator[None]:
    """Stop Ray from reporting worker failures on standard output."""
    with _override_attribute(worker, "_worker_logs_enabled", value=False):
        yield


@contextmanager
def disable_uv_runtime_env() -> Iterator[None]:
    """Stop Ray from uploading the working directory when the process runs under `uv run`."""
    with _override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", value=False):
        yield


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Bind to loopback only, as if RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER had been 0 at import."""
    with _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", value=False):
        yield


def reset_token_cache() -> None:
    """Clear Ray's cached authentication token, since each cluster has a different one."""
    AuthenticationTokenLoader.instance().reset_cache()


def describe_autoscaler_status() -> str:
    """Return a summary of failed and pending node launches, or "" if there are none."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    failed = [
        f"{launch.ray_node_type_name} failed to launch: {launch.details}"
        for launch in status.failed_launches[:1]
    ]
    requested = [
        f"{launch.count} {launch.ray_node_type_name} requested"
        for launch in status.pending_launches
    ]
    starting = [f"{node.ray_node_type_name} starting" for node in status.pending_nodes[:1]]
    return "; ".join(failed + requested + starting)


@contextmanager
def _override_attribute(module: object, name: str, *, value: object) -> Iterator[None]:
    original = getattr(module, name)  # Raises if Ray renames it; setattr alone would not.
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
