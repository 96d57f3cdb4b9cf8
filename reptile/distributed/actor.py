"""The Ray actor that hosts one worker, and the driver's handle to it."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from reptile.distributed.cluster import get_current_node_id
from reptile.distributed.file_channel import FileChannel
from reptile.distributed.link import Endpoint
from reptile.distributed.placement import WorkerResources
from reptile.distributed.tree import TimedResult, TreeServer
from reptile.errors import RunError

# Called in the actor as method(worker, shared_input, items). Like a method of the worker's class,
# it must be the same object in every call, since the pool records timings by method.
type WorkerMethod[Worker, Shared, Item, Result] = Callable[[Worker, Shared, Sequence[Item]], Result]
type AnyWorkerMethod = WorkerMethod[Any, Any, Any, Any]

_RESULT_TIMEOUT_SECONDS = 1
_MAX_ERROR_LENGTH = 200


class WorkerCall(NamedTuple):
    """The part of a batch that one worker computes. IDs increase from one batch to the next."""

    call_id: int
    method: AnyWorkerMethod
    items: Sequence[Any]


class CallRunner:
    """Runs a worker's calls one at a time, whether they arrive through the tree or through Ray.

    The driver repeats an abandoned tree call through Ray, and the two may arrive in either order.
    The worker computes it once.
    """

    def __init__(self, worker: object) -> None:
        """Run calls on `worker`."""
        self._worker = worker
        self._lock = threading.Lock()
        self._latest_call_id = -1
        self._tree_result: TimedResult | None = None  # Of the latest call.

    def run_tree_call(self, call: WorkerCall, shared_input: Any) -> TimedResult:
        """Run `call`, and keep its result until the next call.

        Raises:
            RunError: If this call or a later one has already arrived through Ray.
        """
        with self._lock:
            if call.call_id <= self._latest_call_id:
                raise RunError(f"Call {call.call_id} arrived after call {self._latest_call_id}.")
            self._tree_result = self._compute_result(call, shared_input)
            return self._tree_result

    def run_ray_call(self, call: WorkerCall, shared_input: Any) -> TimedResult:
        """Return the kept result of `call` if there is one, or else run it."""
        with self._lock:
            if self._tree_result and call.call_id == self._latest_call_id:
                return self._tree_result
            return self._compute_result(call, shared_input)

    def _compute_result(self, call: WorkerCall, shared_input: Any) -> TimedResult:
        self._latest_call_id = call.call_id
        self._tree_result = None
        start_time = time.monotonic()
        value = call.method(self._worker, shared_input, call.items)
        return TimedResult(value, (time.monotonic() - start_time,))


class WorkerActor:
    """The Ray actor class. It holds one worker object of any type."""

    def open_channel(self, path: Path) -> None:
        """Open the driver's FileChannel at `path`, for `call_through_channel`."""
        self._channel = FileChannel.open(path)

    def start_worker(
        self, create_worker: Callable[[], object], resources: WorkerResources
    ) -> tuple[str, Endpoint]:
        """Call `create_worker` with the device of `resources`.

        Returns:
            This actor's node ID, and its endpoint in the tree, on the address that Ray uses.
        """
        resources.expose_held_gpu()
        self._runner = CallRunner(create_worker())
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        server = TreeServer(host, self._runner.run_tree_call)
        return get_current_node_id(), server.endpoint

    @ray.method(num_returns=2)
    def call_method(self, call: WorkerCall, shared_input: Any) -> tuple[float, Any]:
        """Call `call.method(worker, shared_input, call.items)`.

        Returns:
            The compute time in seconds and the result, as separate Ray objects. The driver waits
            for the first, so that a result that it does not need stays on this node.
        """
        result = self._runner.run_ray_call(call, shared_input)
        return result.durations[0], result.value

    def call_through_channel(self, method: AnyWorkerMethod) -> float:
        """Call `method` with the arguments in the channel, and write the result back to it.

        Returns:
            The compute time in seconds.
        """
        call_id, items, shared_input = self._channel.read_message()
        result = self._runner.run_ray_call(WorkerCall(call_id, method, items), shared_input)
        self._channel.write_message(result.value)
        return result.durations[0]


class WorkerHandle:
    """The driver's handle to one WorkerActor, which runs one call at a time.

    Attributes:
        actor: Ray's actor handle.
        resources: What the actor requested from Ray.
        node_id: The actor's node, or "" until its worker has started.
        endpoint: Where the actor accepts tree links, once its worker has started.
        future: The object reference of the latest call.
    """

    endpoint: Endpoint

    def __init__(self, resources: WorkerResources) -> None:
        """Create an actor with `resources`, without waiting for Ray to schedule it."""
        actor_class: Any = ray.remote(WorkerActor)
        # Task events serve only Ray's dashboard, and cost the driver time in every step.
        options = resources.to_ray_options() | {"enable_task_events": False}
        self.actor = actor_class.options(**options).remote()
        self.resources = resources
        self.node_id = ""
        self._scheduled_future = self.actor.__ray_ready__.remote()
        self._scheduled_time: float | None = None
        self.future = self._scheduled_future

    def start_worker(self, create_worker: Callable[[], object]) -> None:
        """Have the actor call `create_worker`. `future` then resolves to its node and endpoint."""
        self.future = self.actor.start_worker.remote(create_worker, self.resources)

    def measure_startup_seconds(self) -> float:
        """Return the time since the actor was first seen running, or 0 while it awaits a node."""
        if self._scheduled_time is None:
            scheduled, _ = ray.wait([self._scheduled_future], timeout=0)
            if not scheduled:
                return 0.0
            self._scheduled_time = time.monotonic()
        return time.monotonic() - self._scheduled_time

    def resolve_future(self) -> Any:
        """Return the value of `future`, which is expected to be ready.

        Raises:
            RayError: If the call failed or is still running.
        """
        return ray.get(self.future, timeout=_RESULT_TIMEOUT_SECONDS)


def wait_for_workers(
    workers: Collection[WorkerHandle], max_count: int, timeout_seconds: float
) -> list[WorkerHandle]:
    """Wait for the latest calls of some workers to finish.

    Args:
        workers: The workers to wait for. May be empty.
        max_count: Return as soon as this many calls have finished.
        timeout_seconds: Maximum time to wait.

    Returns:
        At most `max_count` workers whose calls succeeded or failed.
    """
    if not workers:
        return []
    futures = [worker.future for worker in workers]
    finished_futures = set(ray.wait(futures, num_returns=max_count, timeout=timeout_seconds)[0])
    return [worker for worker in workers if worker.future in finished_futures]


def format_ray_error(error: RayError) -> str:
    """Return the root cause of `error` as one short line."""
    if isinstance(error, GetTimeoutError):
        return "timed out"
    cause = error.cause if isinstance(error, RayTaskError) else error
    first_line = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {first_line[:_MAX_ERROR_LENGTH]}"
