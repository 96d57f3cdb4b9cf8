"""The tree of links that broadcasts a batch's input to the workers and merges their results.

The first worker of each node is its leader. Leaders form a binomial tree below the driver, so
the input enters each node once and one result leaves it. The node's other workers are children
of its leader, through shared memory. Every subtree holds consecutive workers, so results merge
in item order.
"""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

from reptile.distributed.file_channel import IS_FILE_CHANNEL_SUPPORTED
from reptile.distributed.link import (
    HANDSHAKE_TIMEOUT_SECONDS,
    Endpoint,
    Link,
    Message,
    SharedMemory,
    connect_link,
    open_listener,
)

logger = logging.getLogger(__name__)


class Subtree(NamedTuple):
    """A worker and its descendants.

    Attributes:
        rank: The worker's index in the batch.
        endpoint: Where it accepts links.
        shares_memory: Whether it can open its parent's SharedMemory.
        children: In rank order.
    """

    rank: int
    endpoint: Endpoint
    shares_memory: bool
    children: tuple[Subtree, ...] = ()


class TreeRequest(NamedTuple):
    """One batch. Every worker receives all of it, and runs the entry of `calls` at its rank."""

    calls: Sequence[Any]
    shared_input: Any
    merge: Callable[..., Any]


class TimedResult(NamedTuple):
    """The merged result of consecutive calls, and the compute time of each in seconds."""

    value: Any
    durations: tuple[float, ...]


def plan_tree(
    node_ids: Sequence[str], endpoints: Sequence[Endpoint], *, is_local: bool
) -> tuple[Subtree, ...]:
    """Arrange workers in a tree.

    Args:
        node_ids: The node of each worker. Workers of one node are consecutive.
        endpoints: The endpoint of each worker.
        is_local: Whether every worker can open the driver's SharedMemory.

    Returns:
        The driver's children: every worker if `is_local`, and otherwise at most two leaders.
    """
    leaves = [
        Subtree(rank, endpoint, shares_memory=IS_FILE_CHANNEL_SUPPORTED)
        for rank, endpoint in enumerate(endpoints)
    ]
    if is_local:
        return tuple(leaves)
    leaders = []
    for _, node_leaves in groupby(leaves, key=lambda leaf: node_ids[leaf.rank]):
        leader, *others = node_leaves
        leaders.append(leader._replace(shares_memory=False, children=tuple(others)))
    # Pairing neighbors follows the tree of algorithm/reduction.py, so that with equal shards
    # whose size is a power of two, each subtree's result is a single partial sum.
    while len(leaders) > 2:
        for index in range(len(leaders) // 2):
            parent = leaders[index]
            child = leaders.pop(index + 1)
            leaders[index] = parent._replace(children=(*parent.children, child))
    return tuple(leaders)


class ChildLinks:
    """The links from the driver, or from a worker, to its children."""

    def __init__(self, children: Sequence[Subtree]) -> None:
        """Prepare to connect to `children` at the first request."""
        self._children = children
        self._links_by_rank: dict[int, Link] = {}
        self._memory = SharedMemory() if any(child.shares_memory for child in children) else None

    def broadcast_request(self, request: Message, deadline: float = math.inf) -> None:
        """Send `request` to every child, before the `time.monotonic` value `deadline`."""
        shared_request = None
        # The last child's subtree is the deepest, so it starts first.
        for child in reversed(self._children):
            link = self._get_link(child, deadline)
            if self._memory and child.shares_memory:
                shared_request = shared_request or self._memory.store_message(request)
                link.send_request(shared_request)
            else:
                link.send_request(request)

    def merge_replies(
        self, total: TimedResult | None, merge: Callable[..., Any], deadline: float = math.inf
    ) -> TimedResult:
        """Merge each child's result into `total` as it arrives, before `deadline`."""
        for child in self._children:
            reply: TimedResult = self._get_link(child, deadline).receive_message().load_value()
            if total is not None:
                value = merge(total.value, reply.value)
                reply = TimedResult(value, total.durations + reply.durations)
            total = reply
        assert total is not None
        return total

    def close(self) -> None:
        """Close the links, which makes each child close its own."""
        for link in self._links_by_rank.values():
            link.close()

    def _get_link(self, child: Subtree, deadline: float) -> Link:
        # After the deadline, data that has already arrived is still accepted.
        timeout_seconds = max(deadline - time.monotonic(), 0.01)
        if child.rank not in self._links_by_rank:
            link = connect_link(child.endpoint, min(timeout_seconds, HANDSHAKE_TIMEOUT_SECONDS))
            self._links_by_rank[child.rank] = link
            link.send_request(Message.from_value(child))
        link = self._links_by_rank[child.rank]
        if deadline < math.inf:
            link.set_timeout(timeout_seconds)
        return link


class TreeServer:
    """A worker's part in the tree. It serves each parent's link in a background thread.

    Attributes:
        endpoint: Where it accepts links.
    """

    def __init__(self, host: str, run_call: Callable[[Any, Any], TimedResult]) -> None:
        """Listen on `host`, and answer requests with `run_call(call, shared_input)`."""
        self._run_call = run_call
        self._listener, self.endpoint = open_listener(host)
        threading.Thread(target=self._accept_links, daemon=True).start()

    def _accept_links(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._serve_link, args=[connection], daemon=True).start()

    def _serve_link(self, connection: socket.socket) -> None:
        try:
            with closing(Link(connection)) as parent:
                parent.set_timeout(HANDSHAKE_TIMEOUT_SECONDS)
                parent.authenticate_peer(self.endpoint.secret, is_server=True)
                parent.set_timeout(None)
                subtree: Subtree = parent.receive_message().load_value()
                with closing(ChildLinks(subtree.children)) as children:
                    while True:
                        self._serve_request(parent, subtree.rank, children)
        except Exception:
            # The closed links tell the driver, whose Ray call then raises any error of the worker.
            logger.debug("Closed a tree link.", exc_info=True)

    def _serve_request(self, parent: Link, rank: int, children: ChildLinks) -> None:
        message = parent.receive_message()
        children.broadcast_request(message)
        request: TreeRequest = message.load_value()
        result = self._run_call(request.calls[rank], request.shared_input)
        parent.send_reply(Message.from_value(children.merge_replies(result, request.merge)))
