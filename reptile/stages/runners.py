"""Choosing between this machine and a cluster. Ray is imported only for a cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from reptile.backend.runner import LocalRunner, Runner, validate_runner_options


@contextmanager
def open_runner(device: str, address: str | None, worker_count: int | None) -> Iterator[Runner]:
    """Create the runner of one stage. It logs the device that it uses.

    Args:
        device: "auto", "cpu" or "gpu".
        address: A Ray cluster's HOST:PORT, or "auto". None means this machine, without Ray.
        worker_count: The number of Ray workers, or of local processes.

    Yields:
        The runner.

    Raises:
        UserError: If an argument is invalid, or the device or the cluster is unavailable.
    """
    validate_runner_options(device, worker_count)
    with ExitStack() as stack:
        runner: Runner
        if address:
            from reptile.distributed.runner import open_cluster_runner

            runner = stack.enter_context(open_cluster_runner(address, device, worker_count))
        else:
            runner = LocalRunner(device, worker_count)
        yield runner
        runner.report_device()
