"""A fault-tolerant, elastic pool of Ray actors that is independent of what they compute."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple, Self

from ray.exceptions import RayError

from reptile.distributed.actor import (
    AnyWorkerMethod,
    WorkerCall,
    WorkerHandle,
    WorkerMethod,
    format_ray_error,
    wait_for_workers,
)
from reptile.distributed.collective import TreeCollective
from reptile.distributed.placement import Placement
from reptile.distributed.supervisor import MAX_ATTEMPTS, ActorSupervisor
from reptile.distributed.transport import Transport
from reptile.errors import RunError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SchedulingPolicy:
    poll_interval_seconds: float = 0.05
    # A call times out after this multiple of the slowest recent call's duration.
    timeout_multiplier: float = 20
    # Applied to the recorded slowest duration at each completed call.
    duration_decay: float = 0.9
    # A call is a straggler after this multiple of the batch's fastest call, plus the margin.
    straggler_multiplier: float = 2
    straggler_margin_seconds: float = 0.1

    def compute_straggler_limit(self, expected_seconds: float) -> float:
        return self.straggler_margin_seconds + self.straggler_multiplier * expected_seconds


_POLICY = _SchedulingPolicy()


@dataclass(eq=False)
class _Shard:
    """Consecutive items that are sent to a worker in one call."""

    call: WorkerCall
    failure_count: int = 0
    result_handle: Any = None
    seconds_per_item: float = math.inf  # Finite once the shard is complete.

    @property
    def is_complete(self) -> bool:
        return self.seconds_per_item < math.inf


class _PendingCall(NamedTuple):
    shard: _Shard
    start_time: float

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def is_straggler(self, min_seconds_per_item: float) -> bool:
        expected_seconds = min_seconds_per_item * len(self.shard.call.items)
        return self.elapsed_seconds > _POLICY.compute_straggler_limit(expected_seconds)


class WorkerPool[Worker]:
    """Splits items among workers, and completes them despite crashes, hangs and stragglers.

    An item may be computed more than once, so methods must be pure. Work begins as soon as one
    worker is ready. Leaving the pool's context kills its actors.
    """

    def __init__(
        self,
        create_worker: Callable[[], Worker],
        placement: Placement,
        transport: Transport,
        min_timeout_seconds: float,
    ) -> None:
        """Start the actors, without waiting for them.

        Args:
            create_worker: Called in each actor to create its worker.
            placement: The number of workers and their resources.
            transport: Carries the arguments and results of Ray calls.
            min_timeout_seconds: The shortest time after which a call counts as hung.
        """
        self._transport = transport
        self._min_timeout_seconds = min_timeout_seconds
        # Start-up may include replicating a store.
        startup_timeout_seconds = _POLICY.timeout_multiplier * min_timeout_seconds
        self._supervisor = ActorSupervisor(
            create_worker, placement.list_worker_resources(), transport, startup_timeout_seconds
        )
        create_collective = partial(
            TreeCollective,
            _POLICY.compute_straggler_limit,
            min_timeout_seconds,
            is_local=transport.is_local,
        )
        self._batch_collective = create_collective()
        # Separate links, so that alternating with a batch does not rebuild the tree each time.
        self._item_collective = create_collective()
        self._call_ids = count()
        # A straggler's call stays here after its batch has ended.
        self._pending_calls: dict[WorkerHandle, _PendingCall] = {}
        self._max_seconds_per_item: dict[AnyWorkerMethod, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._batch_collective.close()
        self._item_collective.close()
        self._supervisor.kill_actors()

    @property
    def worker_count(self) -> int:
        """The number of workers that have started."""
        return len(self._supervisor.ready_workers)

    def map_items[Shared, Item, Result](
        self,
        method: WorkerMethod[Worker, Shared, Item, Sequence[Result]],
        shared_input: Shared,
        items: Sequence[Item],
    ) -> list[Result]:
        """Compute one result for each item.

        Args:
            method: Called as `method(worker, shared_input, consecutive_items)`. It returns one
                result for each of those items.
            shared_input: Passed to every call.
            items: At least one item.

        Returns:
            The results, in the order of `items`.

        Raises:
            UserError: If a worker raised one.
            RunError: If starting, a call or collecting the results failed MAX_ATTEMPTS times.
        """
        shard_results = self._run_batch(self._plan_calls(method, items), shared_input)
        return [result for results in shard_results for result in results]

    def reduce_items[Shared, Item, Result](
        self,
        method: WorkerMethod[Worker, Shared, Item, Result],
        shared_input: Shared,
        items: Sequence[Item],
        merge: Callable[..., Result],
    ) -> Result:
        """Compute one result for all items, which the workers merge on its way to the driver.

        Unless a worker fails or is a straggler, this makes no Ray call, and the driver of a cluster
        exchanges data with at most two nodes.

        Args:
            method: Called as `method(worker, shared_input, consecutive_items)`, in any thread.
            shared_input: Passed to every call. Its arrays are read-only there, and the next batch
                overwrites them, so `method` must copy any that it keeps.
            items: At least one item. Every worker receives all of them, so they should be small.
            merge: An associative function of any number of consecutive results, whose arrays may
                be read-only.

        Returns:
            The merged results of all calls.

        Raises:
            UserError: If a worker raised one.
            RunError: If starting, a call or collecting the results failed MAX_ATTEMPTS times.
        """
        return self._reduce_batch(self._batch_collective, method, shared_input, items, merge)

    def compute_item[Shared, Item, Result](
        self,
        method: WorkerMethod[Worker, Shared, Item, Sequence[Result]],
        shared_input: Shared,
        item: Item,
    ) -> Result:
        """Return `map_items(method, shared_input, [item])[0]`, normally with no Ray call.

        This suits a short call in every step. The conditions of `reduce_items` apply to the
        arrays of `shared_input` and `item`, and those of the result may be read-only.
        """
        results: list[Result] = self._reduce_batch(
            self._item_collective, method, shared_input, [item], list
        )
        return results[0]

    def _reduce_batch[Result](
        self,
        collective: TreeCollective,
        method: AnyWorkerMethod,
        shared_input: Any,
        items: Sequence[Any],
        merge: Callable[..., Result],
    ) -> Result:
        calls = self._plan_calls(method, items)
        if workers := self._find_idle_workers()[: len(calls)]:
            result = collective.reduce_calls(workers, calls, shared_input, merge)
            if result is not None:
                for call, seconds in zip(calls, result.durations, strict=True):
                    self._record_duration(method, seconds / len(call.items))
                return merge(result.value)
        # Each call goes to the same worker again, which returns its result if it has one.
        return merge(*self._run_batch(calls, shared_input))

    def _plan_calls(self, method: AnyWorkerMethod, items: Sequence[Any]) -> list[WorkerCall]:
        """Split `items` into one call for each idle worker."""
        self._poll_workers()
        call_count = min(max(1, len(self._find_idle_workers())), len(items))
        bounds = [len(items) * index // call_count for index in range(call_count + 1)]
        return [
            WorkerCall(next(self._call_ids), method, items[start:stop])
            for start, stop in pairwise(bounds)
        ]

    def _run_batch(self, calls: Sequence[WorkerCall], shared_input: Any) -> list[Any]:
        """Complete `calls` through Ray, and return their results in order."""
        input_handle = self._transport.share_input(shared_input)
        for attempt in range(MAX_ATTEMPTS):
            shards = [_Shard(call) for call in calls]
            while not all(shard.is_complete for shard in shards):
                self._dispatch_shards(shards, input_handle)
                self._wait_for_calls()
                self._poll_workers()
            handles = [shard.result_handle for shard in shards]
            timeout_seconds = self._min_timeout_seconds * 2**attempt
            try:
                return self._transport.collect_results(handles, timeout_seconds)
            except RayError as error:
                reason = format_ray_error(error)
                logger.warning("Failed to collect worker results (%s); recomputing them.", reason)
        raise RunError(f"Collecting worker results failed {MAX_ATTEMPTS} times: {reason}")

    def _find_idle_workers(self) -> list[WorkerHandle]:
        ready_workers = self._supervisor.ready_workers
        return [worker for worker in ready_workers if worker not in self._pending_calls]

    def _dispatch_shards(self, shards: Sequence[_Shard], input_handle: Any) -> None:
        pending_shards = self._select_pending_shards(shards)
        for worker, shard in zip(self._find_idle_workers(), pending_shards, strict=False):
            self._pending_calls[worker] = _PendingCall(shard, time.monotonic())
            self._transport.send_call(worker, shard.call, input_handle)

    def _select_pending_shards(self, shards: Sequence[_Shard]) -> list[_Shard]:
        """Return the unassigned shards, then those whose latest call is a straggler."""
        min_seconds_per_item = min(shard.seconds_per_item for shard in shards)
        latest_calls = {call.shard: call for call in self._pending_calls.values()}
        unassigned = []
        straggling = []
        for shard in shards:
            if shard.is_complete:
                continue
            if shard not in latest_calls:
                unassigned.append(shard)
            elif latest_calls[shard].is_straggler(min_seconds_per_item):
                straggling.append(shard)
        return unassigned + straggling

    def _wait_for_calls(self) -> None:
        """Wait up to one poll interval for one call to finish for each running shard."""
        shards_by_worker = {
            worker: call.shard
            for worker, call in self._pending_calls.items()
            if not call.shard.is_complete
        }
        if shards_by_worker:
            shard_count = len(set(shards_by_worker.values()))
            wait_for_workers(shards_by_worker, shard_count, _POLICY.poll_interval_seconds)
        else:  # Every worker is still a straggler of a completed shard.
            wait_for_workers(self._pending_calls, 1, _POLICY.poll_interval_seconds)

    def _poll_workers(self) -> None:
        """End the calls that have finished or timed out, then add the newly started workers."""
        finished_workers = wait_for_workers(self._pending_calls, len(self._pending_calls), 0)
        for worker, call in list(self._pending_calls.items()):
            has_timed_out = call.elapsed_seconds >= self._compute_timeout(call.shard)
            if worker in finished_workers or has_timed_out:
                self._finish_call(worker)
        self._supervisor.poll_starting_actors()

    def _finish_call(self, worker: WorkerHandle) -> None:
        call = self._pending_calls.pop(worker)
        shard = call.shard
        try:
            compute_seconds = worker.resolve_future()
        except RayError as error:
            self._handle_failure(worker, shard, error)
            return
        if shard.is_complete:
            return
        shard.result_handle = self._transport.receive_result(worker)
        # A result that the worker kept from an abandoned tree call arrives in less than that time.
        shard.seconds_per_item = max(call.elapsed_seconds, compute_seconds) / len(shard.call.items)
        self._record_duration(shard.call.method, shard.seconds_per_item)

    def _record_duration(self, method: AnyWorkerMethod, seconds_per_item: float) -> None:
        decayed_max = _POLICY.duration_decay * self._max_seconds_per_item.get(method, 0)
        self._max_seconds_per_item[method] = max(seconds_per_item, decayed_max)

    def _compute_timeout(self, shard: _Shard) -> float:
        """Return the timeout for `shard` in seconds, doubled for each earlier failure."""
        # A method's first call may include compilation, so its estimate is deliberately high.
        initial_estimate = self._min_timeout_seconds / 2
        seconds_per_item = self._max_seconds_per_item.get(shard.call.method, initial_estimate)
        expected_seconds = seconds_per_item * len(shard.call.items)
        timeout = max(self._min_timeout_seconds, _POLICY.timeout_multiplier * expected_seconds)
        return timeout * 2.0**shard.failure_count

    def _handle_failure(self, worker: WorkerHandle, shard: _Shard, error: RayError) -> None:
        """Replace `worker`, and leave `shard` pending so that it is retried."""
        self._supervisor.replace_worker(worker, error)
        shard.failure_count += 1
        reason = format_ray_error(error)
        if shard.failure_count >= MAX_ATTEMPTS and not shard.is_complete:
            raise RunError(f"A worker call failed {shard.failure_count} times: {reason}") from error
        logger.warning(
            "Worker on node %.8s failed (%s); retrying its tasks.", worker.node_id, reason
        )
