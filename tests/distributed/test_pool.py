"""WorkerPool and its placement, on a loopback cluster with logical GPUs."""

import time
from unittest import mock

import pytest
import ray

from reptile import RunError, UserError
from reptile.config import ClusterConfig
from reptile.distributed import pool as pool_module
from reptile.distributed.placement import Placement, plan_placement
from reptile.distributed.pool import WorkerPool
from reptile.distributed.supervisor import MAX_ATTEMPTS
from reptile.distributed.transport import FileTransport, ObjectStoreTransport
from tests.distributed.fake_worker import FakeWorker, describe_workers, list_visible_gpus
from tests.support.cluster import requires_no_real_gpu, start_loopback_cluster
from tests.support.commands import run_reptile, wait_until

TASK_COUNT = 6


@pytest.fixture(scope="module")
def cluster():
    with start_loopback_cluster(num_cpus=1, num_gpus=2) as cluster, cluster.connect():
        yield cluster


def start_pool(transport_class=ObjectStoreTransport, **settings):
    placement = plan_placement(
        ClusterConfig(**settings), TASK_COUNT, is_private=False, probe_gpu=lambda resources: ""
    )
    return WorkerPool(FakeWorker, placement, transport_class(), min_timeout_seconds=30)


def test_pool_gives_each_worker_one_gpu(cluster):
    with start_pool() as pool:
        assert list_visible_gpus(pool, 2) == ["0", "1"]


def test_pool_shares_gpus_with_workers_per_gpu(cluster):
    with start_pool(workers_per_gpu=2) as pool:
        assert list_visible_gpus(pool, 4) == ["0", "0", "1", "1"]


def test_plan_placement_reports_capacity_when_workers_exceed_it(cluster):
    with pytest.raises(UserError, match=r"3 workers.*1 CPUs and 2 GPUs"):
        start_pool(workers=3)


def test_pool_replaces_worker_that_hangs_at_startup(cluster, tmp_path):
    marker_path = tmp_path / "first_attempt"

    def create_worker():
        if not marker_path.exists():
            marker_path.touch()
            time.sleep(600)
        return FakeWorker()

    transport = ObjectStoreTransport()
    with WorkerPool(create_worker, Placement(1), transport, min_timeout_seconds=0.4) as pool:
        assert len(pool.map_items(FakeWorker.describe_process, None, [0])) == 1


@pytest.mark.parametrize("transport_class", [FileTransport, ObjectStoreTransport])
def test_map_items_reassigns_straggler_shard_to_idle_worker(cluster, transport_class):
    items = list(range(TASK_COUNT))
    with start_pool(transport_class) as pool:
        slow_pid, _ = describe_workers(pool, 2)[0]
        with mock.patch.object(pool_module.logger, "warning") as log_warning:
            for _ in range(2):  # In the second batch, the straggler is still busy with the first.
                assert pool.map_items(FakeWorker.hang_in_process, slow_pid, items) == items
        assert pool.worker_count == 2
        log_warning.assert_not_called()


def test_map_items_reports_cause_of_repeated_failure(cluster):
    expected_message = f"{MAX_ATTEMPTS} times: ZeroDivisionError: the cause"
    with start_pool(workers=1) as pool, pytest.raises(RunError, match=expected_message):
        pool.map_items(FakeWorker.raise_error, ZeroDivisionError("the cause"), [0])


@requires_no_real_gpu
def test_train_rejects_unusable_gpu_when_requested(cluster, train_arguments, tmp_path):
    arguments = [*train_arguments, "--address", cluster.address, "--set=cluster.device=gpu"]
    process = run_reptile(
        "train", *arguments, "--out", tmp_path, env=cluster.env, expected_status=2
    )
    assert "cluster.device=cpu" in process.stderr


@requires_no_real_gpu
def test_train_falls_back_to_cpu_when_gpu_is_unusable(cluster, train_arguments, tmp_path):
    arguments = [*train_arguments, "--steps=1", "--address", cluster.address]
    process = run_reptile("train", *arguments, "--out", tmp_path, env=cluster.env)
    assert "Training on the CPU. TensorFlow cannot use the GPU" in process.stderr


def test_pool_uses_node_added_later(cluster):
    with start_pool() as pool:
        describe_workers(pool, 2)
        cluster.add_node(num_gpus=1)
        assert list_visible_gpus(pool, 3) == ["0", "0", "1"]
    cluster.remove_node()
    wait_until(lambda: ray.cluster_resources()["GPU"] == 2)
