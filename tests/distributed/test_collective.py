"""TreeCollective with real links, to workers that are threads of this process."""

import threading
from itertools import count, pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from reptile import RunError
from reptile.algorithm.meta_optimizer import Parameters
from reptile.algorithm.reduction import PartialSum, compute_mean, merge_partial_sums
from reptile.distributed import collective as collective_module
from reptile.distributed.actor import CallRunner, WorkerCall
from reptile.distributed.collective import TreeCollective
from reptile.distributed.tree import TreeServer, plan_tree

TASK_COUNT = 21
WEIGHTS = np.random.default_rng(0).normal(size=1_000).astype(np.float32)
CALL_IDS = count()


class ThreadWorker:
    """Serves as both the worker and the driver's handle to it."""

    def __init__(self, node_id):
        self.node_id = node_id
        self.call_count = 0
        self.before_call = lambda: None
        self.runner = CallRunner(self)
        self.endpoint = TreeServer("127.0.0.1", self.runner.run_tree_call).endpoint


def compute_deltas(worker, weights, task_indices):
    worker.before_call()
    worker.call_count += 1
    return merge_partial_sums(
        PartialSum(index, 1, Parameters(np.sin(weights * index), weights[:0], weights), 0.0)
        for index in task_indices
    )


def create_calls(call_count):
    bounds = [TASK_COUNT * index // call_count for index in range(call_count + 1)]
    return [WorkerCall(next(CALL_IDS), compute_deltas, range(*pair)) for pair in pairwise(bounds)]


def create_collective(timeout_seconds=30, *, is_local=False):
    return TreeCollective(lambda _: timeout_seconds, timeout_seconds, is_local=is_local)


def reduce_deltas(collective, workers, calls=None):
    calls = calls or create_calls(len(workers))
    return collective.reduce_calls(workers, calls, WEIGHTS, merge_partial_sums)


@pytest.fixture
def workers():
    return [ThreadWorker(node_id) for node_id in "aabcd"]


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("node_ids", ["a", "aaa", "abc", "aabcccde", "abcdefghi"])
def test_reduce_calls_gives_same_bits_for_any_topology(node_ids, is_local):
    reference = SimpleNamespace(before_call=lambda: None, call_count=0)
    expected, _ = compute_mean(compute_deltas(reference, WEIGHTS, range(TASK_COUNT)))
    workers = [ThreadWorker(node_id) for node_id in node_ids]
    collective = create_collective(is_local=is_local)
    for worker_count in (len(workers), len(workers), 1):
        result = reduce_deltas(collective, workers[:worker_count])
        np.testing.assert_equal(compute_mean(result.value)[0], expected)
    collective.close()


def test_plan_tree_links_driver_to_two_nodes_and_each_node_once():
    node_ids = [str(rank // 8) for rank in range(64)]
    leaders = plan_tree(node_ids, [None] * 64, is_local=False)
    assert [leader.rank for leader in leaders] == [0, 32]
    assert [child.rank for child in leaders[0].children] == [*range(1, 8), 8, 16]


def test_reduce_calls_recovers_after_worker_raises(workers):
    collective = create_collective()
    workers[2].before_call = mock.Mock(side_effect=[ZeroDivisionError, None])
    assert reduce_deltas(collective, workers) is None
    assert reduce_deltas(collective, workers) is not None
    collective.close()


def test_ray_call_reuses_results_after_leader_hangs(workers):
    resume_event = threading.Event()
    workers[0].before_call = resume_event.wait
    calls = create_calls(len(workers))
    assert reduce_deltas(create_collective(timeout_seconds=0.3), workers, calls) is None
    resume_event.set()
    for worker, call in zip(workers, calls, strict=True):
        result = worker.runner.run_ray_call(call, WEIGHTS)
        assert result.value[0].first_task_index == call.items[0]
        assert worker.call_count == 1


def test_call_runner_rejects_tree_call_that_ray_overtook(workers):
    [call] = create_calls(1)
    workers[0].runner.run_ray_call(call, WEIGHTS)
    with pytest.raises(RunError, match="arrived after"):
        workers[0].runner.run_tree_call(call, WEIGHTS)


def test_reduce_calls_backs_off_and_warns_when_workers_are_unreachable(workers):
    collective = create_collective()
    with (
        mock.patch("socket.create_connection", side_effect=ConnectionRefusedError) as connect,
        mock.patch.object(collective_module.logger, "warning") as log_warning,
    ):
        assert not any(reduce_deltas(collective, workers) for _ in range(100))
    assert connect.call_count == 6
    log_warning.assert_called_once()


def test_reduce_calls_declines_when_ray_uses_tls(workers, monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert reduce_deltas(create_collective(), workers) is None
