"""Moving the arguments and results of Ray calls between the driver and its workers."""

from collections.abc import Sequence
from typing import Any, Protocol, override

import ray

from reptile.distributed.actor import WorkerCall, WorkerHandle
from reptile.distributed.file_channel import IS_FILE_CHANNEL_SUPPORTED, FileChannel


class Transport(Protocol):
    """How a WorkerPool exchanges data with one worker at a time.

    Attributes:
        is_local: Whether it requires every worker to run on the driver's machine as its user.
    """

    is_local: bool

    def register_worker(self, worker: WorkerHandle) -> None:
        """Allocate the resources for a new `worker`, before it starts."""

    def release_worker(self, worker: WorkerHandle) -> None:
        """Free the resources of a killed `worker`."""

    def share_input(self, shared_input: Any) -> Any:
        """Return a handle to `shared_input` for any number of `send_call`s."""

    def send_call(self, worker: WorkerHandle, call: WorkerCall, input_handle: Any) -> None:
        """Start a call, and set `worker.future` to a reference to its compute time in seconds.

        Args:
            worker: An idle worker.
            call: The function to call on it, and its items.
            input_handle: From `share_input`.
        """

    def receive_result(self, worker: WorkerHandle) -> Any:
        """Return a handle for `collect_results` to the result of `worker`'s finished call."""

    def collect_results(self, handles: Sequence[Any], timeout_seconds: float) -> list[Any]:
        """Bring results to the driver.

        Args:
            handles: From `receive_result`.
            timeout_seconds: Maximum time to wait.

        Returns:
            The results in order.

        Raises:
            RayError: If a result was lost or did not arrive in time.
        """


class FileTransport(Transport):
    """A transport for workers on the driver's machine, with one FileChannel for each."""

    is_local = True

    def __init__(self) -> None:
        """Start with no channels."""
        self._channels: dict[WorkerHandle, FileChannel] = {}

    @override
    def register_worker(self, worker: WorkerHandle) -> None:
        channel = FileChannel.create()
        self._channels[worker] = channel
        worker.actor.open_channel.remote(channel.path)

    @override
    def release_worker(self, worker: WorkerHandle) -> None:
        self._channels.pop(worker).close()

    @override
    def share_input(self, shared_input: Any) -> Any:
        return shared_input

    @override
    def send_call(self, worker: WorkerHandle, call: WorkerCall, input_handle: Any) -> None:
        self._channels[worker].write_message((call.call_id, call.items, input_handle))
        worker.future = worker.actor.call_through_channel.remote(call.method)

    @override
    def receive_result(self, worker: WorkerHandle) -> Any:
        return self._channels[worker].read_message()

    @override
    def collect_results(self, handles: Sequence[Any], timeout_seconds: float) -> list[Any]:
        return list(handles)


class ObjectStoreTransport(Transport):
    """A transport for any cluster, through Ray's object store."""

    is_local = False

    def __init__(self) -> None:
        """Start with no pending results."""
        self._result_references: dict[WorkerHandle, Any] = {}

    @override
    def register_worker(self, worker: WorkerHandle) -> None:
        pass

    @override
    def release_worker(self, worker: WorkerHandle) -> None:
        self._result_references.pop(worker, None)

    @override
    def share_input(self, shared_input: Any) -> Any:
        return ray.put(shared_input)

    @override
    def send_call(self, worker: WorkerHandle, call: WorkerCall, input_handle: Any) -> None:
        future, result_reference = worker.actor.call_method.remote(call, input_handle)
        worker.future = future
        self._result_references[worker] = result_reference

    @override
    def receive_result(self, worker: WorkerHandle) -> Any:
        return self._result_references.pop(worker)

    @override
    def collect_results(self, handles: Sequence[Any], timeout_seconds: float) -> list[Any]:
        return list(ray.get(list(handles), timeout=timeout_seconds))


def create_transport(*, is_private: bool) -> Transport:
    """Return the fastest usable transport.

    Args:
        is_private: Whether the cluster is private, so that every worker runs on this machine as
            this user.
    """
    if is_private and IS_FILE_CHANNEL_SUPPORTED:
        return FileTransport()
    return ObjectStoreTransport()
