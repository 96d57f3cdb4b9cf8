"""Running a whole batch as one exchange with the tree of workers, with no Ray call.

The exchange either succeeds or is abandoned. The pool then calls each worker through Ray, which
identifies the faulty one. The others return the result that they have already computed.
"""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from typing import Any, NamedTuple

from reptile.distributed.actor import AnyWorkerMethod, WorkerCall, WorkerHandle
from reptile.distributed.link import Message
from reptile.distributed.tree import ChildLinks, TimedResult, TreeRequest, plan_tree

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _BackoffPolicy:
    """After n consecutive failures, the next 2ⁿ − 2 batches skip the tree."""

    max_exponent: int = 8
    warning_failure_count: int = 5


_BACKOFF = _BackoffPolicy()


class _Timing(NamedTuple):
    """What a method's previous exchange would have taken with no straggler."""

    min_seconds_per_item: float
    transfer_seconds: float


class TreeCollective:
    """The driver's end of the tree. Its links stay open for as long as the workers are the same."""

    def __init__(
        self,
        compute_straggler_limit: Callable[[float], float],
        initial_timeout_seconds: float,
        *,
        is_local: bool,
    ) -> None:
        """Start with no links.

        Args:
            compute_straggler_limit: Maps an exchange's expected duration to its timeout.
            initial_timeout_seconds: The timeout of a method's first exchange.
            is_local: Whether every worker can open the driver's shared memory.
        """
        self._compute_straggler_limit = compute_straggler_limit
        self._initial_timeout_seconds = initial_timeout_seconds
        self._is_local = is_local
        # Links are authenticated but not encrypted, so they must not bypass Ray's TLS.
        self._is_enabled = is_local or os.environ.get("RAY_USE_TLS", "").lower() in (
            "",
            "0",
            "false",
        )
        self._workers: list[WorkerHandle] = []
        self._links = ChildLinks(())
        self._timings: dict[AnyWorkerMethod, _Timing] = {}
        self._failure_count = 0
        self._batches_to_skip = 0

    def reduce_calls(
        self,
        workers: Sequence[WorkerHandle],
        calls: Sequence[WorkerCall],
        shared_input: Any,
        merge: Callable[..., Any],
    ) -> TimedResult | None:
        """Run one call on each worker, and merge the results on their way to the driver.

        Args:
            workers: Idle workers, sorted by node.
            calls: The call of each worker, all of one method.
            shared_input: Passed to every call.
            merge: An associative function of any number of consecutive results.

        Returns:
            The merged result, or None if a worker failed, was unreachable or was a straggler.
        """
        if self._batches_to_skip or not self._is_enabled:
            self._batches_to_skip = max(self._batches_to_skip - 1, 0)
            return None
        self._select_workers(workers)
        request = Message.from_value(TreeRequest(calls, shared_input, merge))
        timeout_seconds = self._compute_timeout(calls)
        start_time = time.monotonic()
        try:
            self._links.broadcast_request(request, start_time + timeout_seconds)
            result = self._links.merge_replies(None, merge, start_time + timeout_seconds)
        except (OSError, AuthenticationError) as error:
            if isinstance(error, TimeoutError):  # The calls or the network may have become slower.
                self._timings[calls[0].method] = _Timing(0, timeout_seconds)
            self._handle_failure(error)
            return None
        except BaseException:
            self.close()  # Otherwise the next batch would read this one's replies.
            raise
        self._record_success(calls, result.durations, time.monotonic() - start_time)
        return result

    def close(self) -> None:
        """Close the links. The next batch opens new ones, with new shared memory."""
        self._links.close()
        self._links = ChildLinks(())
        self._workers = []

    def _select_workers(self, workers: Sequence[WorkerHandle]) -> None:
        if list(workers) != self._workers:
            self.close()
            node_ids = [worker.node_id for worker in workers]
            endpoints = [worker.endpoint for worker in workers]
            self._links = ChildLinks(plan_tree(node_ids, endpoints, is_local=self._is_local))
            self._workers = list(workers)

    def _compute_timeout(self, calls: Sequence[WorkerCall]) -> float:
        timing = self._timings.get(calls[0].method)
        if timing is None:
            return self._initial_timeout_seconds
        compute_seconds = timing.min_seconds_per_item * max(len(call.items) for call in calls)
        return self._compute_straggler_limit(compute_seconds + timing.transfer_seconds)

    def _record_success(
        self, calls: Sequence[WorkerCall], durations: Sequence[float], elapsed_seconds: float
    ) -> None:
        self._failure_count = 0
        min_seconds_per_item = min(
            seconds / len(call.items) for call, seconds in zip(calls, durations, strict=True)
        )
        transfer_seconds = max(elapsed_seconds - max(durations), 0)
        self._timings[calls[0].method] = _Timing(min_seconds_per_item, transfer_seconds)

    def _handle_failure(self, error: Exception) -> None:
        self.close()
        self._failure_count += 1
        self._batches_to_skip = 2 ** min(self._failure_count, _BACKOFF.max_exponent) - 2
        if self._failure_count == _BACKOFF.warning_failure_count:
            logger.warning(
                "Direct connections to the workers failed %d times in a row (%s); using slower "
                "Ray calls. Allow TCP on all ports between the cluster's nodes.",
                self._failure_count,
                error,
            )
