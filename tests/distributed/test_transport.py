"""A pool on several loopback nodes, with the tree and with ObjectStoreTransport."""

import os
import signal
from unittest import mock

import numpy as np
import psutil
import pytest

from reptile.distributed import pool as pool_module
from reptile.distributed.placement import Placement
from reptile.distributed.pool import WorkerPool
from reptile.distributed.transport import ObjectStoreTransport
from tests.distributed.fake_worker import FakeWorker, describe_workers, merge_scaled_vectors
from tests.support.cluster import RESULT_LOSS_MESSAGE, start_loopback_cluster

NODE_CPU_COUNTS = (1, 1, 2)
WORKER_COUNT = sum(NODE_CPU_COUNTS)
ITEM_COUNT = 11
VECTOR = np.ones(100_000, np.float32)  # Too large for Ray to inline in a message.


@pytest.fixture(scope="module")
def cluster():
    with start_loopback_cluster() as cluster:
        for cpu_count in NODE_CPU_COUNTS:
            cluster.add_node(num_cpus=cpu_count, object_store_memory=80 << 20)
        with cluster.connect():
            yield cluster


@pytest.fixture(scope="module")
def pool(cluster):
    transport = ObjectStoreTransport()
    with WorkerPool(FakeWorker, Placement(WORKER_COUNT), transport, min_timeout_seconds=20) as pool:
        describe_workers(pool, WORKER_COUNT)
        yield pool


def assert_reduction_is_correct(pool):
    items, total = pool.reduce_items(
        FakeWorker.scale_vector, VECTOR, range(ITEM_COUNT), merge_scaled_vectors
    )
    assert items == list(range(ITEM_COUNT))
    assert (total == sum(range(ITEM_COUNT))).all()


def test_reduce_items_merges_in_order_without_ray_calls(pool):
    with mock.patch.object(ObjectStoreTransport, "send_call", side_effect=AssertionError):
        assert_reduction_is_correct(pool)


def test_compute_item_alternates_with_reduce_items_on_open_links(pool):
    pool.compute_item(FakeWorker.list_scaled_vectors, VECTOR, 1)
    assert_reduction_is_correct(pool)
    with mock.patch("socket.create_connection", side_effect=AssertionError):
        assert (pool.compute_item(FakeWorker.list_scaled_vectors, VECTOR, 3) == 3).all()


def test_workers_listen_on_loopback_only(pool):
    for pid, _ in describe_workers(pool, WORKER_COUNT):
        connections = psutil.Process(pid).net_connections()
        hosts = {entry.laddr.ip for entry in connections if entry.status == psutil.CONN_LISTEN}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_reduce_items_completes_while_any_one_worker_is_suspended(pool):
    for pid, _ in describe_workers(pool, WORKER_COUNT):
        assert_reduction_is_correct(pool)
        os.kill(pid, signal.SIGSTOP)
        try:
            with mock.patch.object(pool_module.logger, "warning") as log_warning:
                assert_reduction_is_correct(pool)
        finally:
            os.kill(pid, signal.SIGCONT)
        log_warning.assert_not_called()
        describe_workers(pool, WORKER_COUNT)


def test_map_items_recomputes_result_lost_with_node(cluster, pool, monkeypatch):
    collect_results = ObjectStoreTransport.collect_results

    def remove_node_before_first_collection(transport, handles, timeout_seconds):
        if len(cluster.nodes) == len(NODE_CPU_COUNTS):
            cluster.remove_node()
        return collect_results(transport, handles, timeout_seconds)

    describe_workers(pool, WORKER_COUNT)
    monkeypatch.setattr(
        ObjectStoreTransport, "collect_results", remove_node_before_first_collection
    )
    with mock.patch.object(pool_module.logger, "warning") as log_warning:
        vectors = pool.map_items(FakeWorker.list_scaled_vectors, VECTOR, range(ITEM_COUNT))
    assert [vector[0] for vector in vectors] == list(range(ITEM_COUNT))
    assert any(RESULT_LOSS_MESSAGE in call.args[0] for call in log_warning.mock_calls)


def test_reduce_items_completes_after_node_is_lost(cluster, pool):
    assert_reduction_is_correct(pool)
    cluster.remove_node()
    assert_reduction_is_correct(pool)
