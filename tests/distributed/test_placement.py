"""Runs whose caller already holds a GPU, on a private cluster with two logical GPUs."""

import os

import pytest
import ray
from ray import tune

import reptile
from reptile.config import ClusterConfig
from reptile.distributed.placement import plan_placement
from reptile.distributed.pool import WorkerPool
from reptile.distributed.transport import ObjectStoreTransport
from tests.distributed.fake_worker import FakeWorker, list_visible_gpus
from tests.support.cluster import requires_no_real_gpu, start_loopback_cluster
from tests.support.commands import TINY_SETTINGS, wait_until

GPU_COUNT = 2
TRIAL_TIMEOUT_SECONDS = 180


@pytest.fixture(scope="module")
def cluster():
    with start_loopback_cluster(num_cpus=2, num_gpus=GPU_COUNT) as cluster, cluster.connect():
        yield cluster


def run_trial(trial_function, bundles, storage_path):
    """Run one Ray Tune trial, and return its metrics. The trial itself holds `bundles[0]`."""
    wait_until(lambda: ray.available_resources().get("GPU") == GPU_COUNT)
    tuner = tune.Tuner(
        tune.with_resources(trial_function, tune.PlacementGroupFactory(bundles)),
        tune_config=tune.TuneConfig(time_budget_s=TRIAL_TIMEOUT_SECONDS),
        run_config=tune.RunConfig(storage_path=str(storage_path), verbose=0),
    )
    [result] = tuner.fit()
    assert result.error is None
    return result.metrics


@pytest.mark.parametrize(
    ("bundles", "workers_per_gpu", "expected_gpu_ids"),
    [
        pytest.param([{"CPU": 1, "GPU": 0.5}], 2, ["held", "held"], id="fraction"),
        pytest.param([{"CPU": 1, "GPU": 1}, {"GPU": 1}], 1, ["held", "other"], id="spare_bundle"),
    ],
)
def test_pool_uses_gpu_held_by_tune_trial(
    cluster, tmp_path, bundles, workers_per_gpu, expected_gpu_ids
):
    def list_worker_gpus(_):
        config = ClusterConfig(device="gpu", workers_per_gpu=workers_per_gpu)
        placement = plan_placement(config, 6, is_private=False, probe_gpu=None)
        with WorkerPool(FakeWorker, placement, ObjectStoreTransport(), 30) as pool:
            gpu_ids = list_visible_gpus(pool, placement.worker_count)
        return {"held_id": os.environ["CUDA_VISIBLE_DEVICES"], "worker_ids": ",".join(gpu_ids)}

    metrics = run_trial(list_worker_gpus, bundles, tmp_path)
    names_by_id = {"0": "other", "1": "other"} | {metrics["held_id"]: "held"}
    gpu_names = sorted(names_by_id[gpu_id] for gpu_id in metrics["worker_ids"].split(","))
    assert gpu_names == expected_gpu_ids


@requires_no_real_gpu
def test_train_probes_gpu_held_by_tune_trial(cluster, store, tmp_path):
    store_path = store.path

    def train_one_step(_):
        settings = TINY_SETTINGS | {"evaluation.test": False}
        result = reptile.train(store_path, out=tmp_path / "run", steps=1, settings=settings)
        return {"steps": result.steps}

    assert run_trial(train_one_step, [{"CPU": 1, "GPU": 1}], tmp_path / "tune")["steps"] == 1
