"""Starting worker actors, and replacing those that fail."""

import logging
import time
from collections.abc import Callable, Sequence

import ray
from ray.exceptions import RayError, RayTaskError

from reptile.distributed.actor import WorkerHandle, format_ray_error, wait_for_workers
from reptile.distributed.placement import WorkerResources
from reptile.distributed.ray_private_api import describe_autoscaler_status
from reptile.distributed.transport import Transport
from reptile.errors import RunError, UserError

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
_POLL_INTERVAL_SECONDS = 0.2
_STATUS_INTERVAL_SECONDS = 5


class ActorSupervisor:
    """Keeps a fixed number of worker actors either starting or ready.

    Attributes:
        ready_workers: The workers that accept calls, sorted by node so that a reduction merges
            the results of one node first.
    """

    def __init__(
        self,
        create_worker: Callable[[], object],
        worker_resources: Sequence[WorkerResources],
        transport: Transport,
        startup_timeout_seconds: float,
    ) -> None:
        """Start the actors, without waiting for them.

        Args:
            create_worker: Called in each actor to create its worker.
            worker_resources: The resources of each actor.
            transport: Is told of each actor that is started or killed.
            startup_timeout_seconds: An actor that has run this long without becoming ready is
                replaced. Time spent waiting for a node does not count.
        """
        self._create_worker = create_worker
        self._transport = transport
        self._startup_timeout_seconds = startup_timeout_seconds
        self._max_startup_failures = MAX_ATTEMPTS * len(worker_resources)
        self._startup_failure_count = 0  # Since the last successful start.
        self._starting_workers: list[WorkerHandle] = []
        self._next_poll_time = 0.0
        self.ready_workers: list[WorkerHandle] = []
        for resources in worker_resources:
            self._start_actor(resources)

    def poll_starting_actors(self) -> None:
        """Add the workers that have started to `ready_workers`, blocking while it is empty.

        Raises:
            UserError: If a worker raised one while starting.
            RunError: After MAX_ATTEMPTS consecutive start-up failures for each worker.
        """
        # A poll costs a Ray call for each starting actor, which may wait for a node indefinitely.
        if self.ready_workers and time.monotonic() < self._next_poll_time:
            return
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
        previous_status = ""
        while self._starting_workers:
            workers = self._find_started_or_hung_workers()
            if self.ready_workers and not workers:
                return
            for worker in workers:
                self._finish_startup(worker)
            if time.monotonic() > next_status_time:
                next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
                status = describe_autoscaler_status()
                if status and status != previous_status:
                    logger.info("Waiting for the autoscaler: %s", status)
                previous_status = status

    def replace_worker(self, worker: WorkerHandle, error: RayError) -> None:
        """Kill `worker`, which failed with `error`, and start another with the same resources.

        Raises:
            UserError: If that is what the worker raised, since a replacement would raise it too.
        """
        if worker in self.ready_workers:
            self.ready_workers.remove(worker)
        else:
            self._starting_workers.remove(worker)
        self._kill_actor(worker)
        if isinstance(error, RayTaskError) and isinstance(error.cause, UserError):
            raise UserError(str(error.cause)) from None
        self._start_actor(worker.resources)

    def kill_actors(self) -> None:
        """Kill every actor, ready or starting."""
        for worker in self.ready_workers + self._starting_workers:
            self._kill_actor(worker)

    def _start_actor(self, resources: WorkerResources) -> None:
        worker = WorkerHandle(resources)
        self._transport.register_worker(worker)
        worker.start_worker(self._create_worker)
        self._starting_workers.append(worker)

    def _kill_actor(self, worker: WorkerHandle) -> None:
        ray.kill(worker.actor)
        self._transport.release_worker(worker)

    def _find_started_or_hung_workers(self) -> list[WorkerHandle]:
        timeout_seconds = 0 if self.ready_workers else _POLL_INTERVAL_SECONDS
        if started_workers := wait_for_workers(self._starting_workers, 1, timeout_seconds):
            return started_workers
        return [
            worker
            for worker in self._starting_workers
            if worker.measure_startup_seconds() > self._startup_timeout_seconds
        ]

    def _finish_startup(self, worker: WorkerHandle) -> None:
        try:
            worker.node_id, worker.endpoint = worker.resolve_future()
        except RayError as error:
            self.replace_worker(worker, error)
            self._startup_failure_count += 1
            if self._startup_failure_count >= self._max_startup_failures:
                raise RunError(
                    f"Workers failed to start {self._startup_failure_count} times in a row: "
                    f"{format_ray_error(error)}"
                ) from error
            return
        self._startup_failure_count = 0
        self._starting_workers.remove(worker)
        self.ready_workers.append(worker)
        self.ready_workers.sort(key=lambda ready_worker: ready_worker.node_id)
