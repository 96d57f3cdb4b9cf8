"""Simulate large clusters with real Ray nodes and actors, whose computation is a timed wait.

python -m benchmarks.scale [--task-ms MS] [--json]

The large clusters queue for this machine's cores, so their steps are modeled. The model gives
every node cores of its own, and lets no two terms overlap:

    task + driver's CPU + meta-update + hops + work inside a node + copies on a 10 Gbit/s link
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil

from reptile.algorithm.meta_optimizer import (
    MetaState,
    Parameters,
    apply_meta_update,
    orthogonalize_kernels,
)
from reptile.algorithm.reduction import PartialSum, compute_mean, merge_partial_sums
from reptile.config import MetaOptimizerConfig, load_recipe
from reptile.distributed.link import Endpoint
from reptile.distributed.placement import Placement
from reptile.distributed.pool import WorkerPool
from reptile.distributed.transport import ObjectStoreTransport
from reptile.distributed.tree import plan_tree
from reptile.system.process import enable_process_tuning, override_environment
from tests.support.cluster import get_raylet_pid, start_loopback_cluster


class ClusterSize(NamedTuple):
    worker_count: int
    node_count: int

    @property
    def workers_per_node(self) -> int:
        return self.worker_count // self.node_count


class StepCost(NamedTuple):
    total_ms: float
    driver_ms: float  # The driver's CPU time, excluding the meta-update.
    update_ms: float
    driver_megabytes: float  # Sent and received by the driver and its node's object store.


# The kernels of the `wide` recipe. Its normalization layers add only a few hundred weights.
KERNEL_SHAPES = [(5, 5, 1, 32), (3, 3, 32, 64), (3, 3, 64, 64), (3, 3, 64, 128), (3, 3, 128, 128)]
WEIGHT_COUNT = sum(map(math.prod, KERNEL_SHAPES))
# These do not saturate two cores, so they give the cost of a hop.
HOP_CALIBRATION_SIZES = [ClusterSize(2, 2), ClusterSize(4, 4)]
# This gives the cost of sharing the input and merging the results of 8 workers inside a node.
NODE_CALIBRATION_SIZE = ClusterSize(8, 1)
# No constant is fitted to this one, so it checks the model.
VALIDATION_SIZE = ClusterSize(8, 8)
LARGEST_SIZE = ClusterSize(64, 8)
# In order of node count, since one cluster grows through them.
CLUSTER_SIZES = [NODE_CALIBRATION_SIZE, *HOP_CALIBRATION_SIZES, VALIDATION_SIZE, LARGEST_SIZE]
LINK_BITS_PER_SECOND = 10e9
# One copy of the float32 weights and moments.
TRANSFER_MS = 1000 * 2 * 32 * WEIGHT_COUNT / LINK_BITS_PER_SECOND
# With Ray's defaults, 64 workers that start on a busy machine are starved, killed and restarted.
RAY_SETTINGS = {"RAY_worker_niceness": "0", "RAY_worker_register_timeout_seconds": "600"}
WARMUP_STEPS = 5  # These open the links, and grow the sockets' buffers.
MEASURED_STEPS = 20
# The heading and format of each key of a row.
COLUMNS = {
    "workers": ("Workers", "d"),
    "nodes": ("Nodes", "d"),
    "driver_megabytes": ("Driver, MB", ".1f"),
    "driver_ms": ("Driver, ms", ".1f"),
    "update_ms": ("Update, ms", ".1f"),
    "hops": ("Hops", "d"),
    "measured_ms": ("Step, ms", ".0f"),
    "model_ms": ("Model, ms", ".0f"),
    "link_ms": ("Link, ms", ".0f"),
    "busy": ("Utilization", ".0%"),
    "speedup": ("Speedup", ".1f"),
}


class SleepingWorker:
    def __init__(self, task_ms: float) -> None:
        enable_process_tuning()
        self._task_seconds = task_ms / 1000
        noise = np.random.default_rng(0).normal(size=WEIGHT_COUNT).astype(np.float32)
        self._delta = Parameters(noise, noise[:0], noise**2)

    def compute_deltas(self, task_indices: Sequence[int]) -> list[PartialSum]:
        time.sleep(self._task_seconds * len(task_indices))
        return merge_partial_sums(PartialSum(index, 1, self._delta, 0.0) for index in task_indices)


def compute_deltas(
    worker: SleepingWorker, shared_input: object, task_indices: Sequence[int]
) -> list[PartialSum]:
    """Call the worker. This module is `__main__`, so a method would be pickled with its class."""
    return worker.compute_deltas(task_indices)


def count_tcp_bytes(pids: Sequence[int]) -> int:
    """Return the bytes that the TCP sockets of some processes have sent and received."""
    command = ["ss", "--tcp", "--info", "--processes", "--oneline", "--numeric"]
    lines = subprocess.check_output(command, text=True).splitlines()
    matching_lines = [line for line in lines if any(f"pid={pid}," in line for pid in pids)]
    return sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", "".join(matching_lines))))


def measure_step(
    pool: WorkerPool[SleepingWorker], state: MetaState, config: MetaOptimizerConfig
) -> tuple[float, float, float]:
    """Return a step's `total_ms`, `driver_ms` and `update_ms`."""
    shared_input = (state.step, state.parameters)
    task_indices = range(pool.worker_count)
    orthogonalize = partial(orthogonalize_kernels, weight_shapes=KERNEL_SHAPES)
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    partial_sums = pool.reduce_items(compute_deltas, shared_input, task_indices, merge_partial_sums)
    driver_seconds = time.process_time() - start_cpu_time
    update_start_time = time.perf_counter()
    mean_delta, _ = compute_mean(partial_sums)
    apply_meta_update(state, mean_delta, config, orthogonalize)
    end_time = time.perf_counter()
    update_seconds = end_time - update_start_time
    return 1000 * (end_time - start_time), 1000 * driver_seconds, 1000 * update_seconds


def measure_median_cost(size: ClusterSize, task_ms: float, driver_pids: Sequence[int]) -> StepCost:
    """Run steps on the connected cluster, which has `size.node_count` nodes."""
    config = load_recipe("quick").meta
    ones = np.ones(WEIGHT_COUNT, np.float32)
    state = MetaState.create(Parameters(ones, ones[:0], ones.copy()), config)
    placement = Placement(size.worker_count, gpu_fraction=1 / size.workers_per_node)
    create_worker = partial(SleepingWorker, task_ms)
    with WorkerPool(create_worker, placement, ObjectStoreTransport(), 120) as pool:
        while pool.worker_count < size.worker_count:
            pool.map_items(compute_deltas, None, [0])
        for _ in range(WARMUP_STEPS):
            measure_step(pool, state, config)
        initial_byte_count = count_tcp_bytes(driver_pids)
        timings = [measure_step(pool, state, config) for _ in range(MEASURED_STEPS)]
        byte_count = count_tcp_bytes(driver_pids) - initial_byte_count
    medians = map(statistics.median, zip(*timings, strict=True))
    return StepCost(*medians, driver_megabytes=byte_count / MEASURED_STEPS / 1e6)


def measure_costs(task_ms: float) -> dict[ClusterSize, StepCost]:
    costs = {}
    with (
        override_environment(RAY_SETTINGS),
        start_loopback_cluster(object_store_memory=400 << 20) as cluster,
        # As in a job, upload no code: a runtime environment makes each worker import Ray twice.
        mock.patch("reptile.distributed.cluster.is_inside_ray_job", return_value=True),
        cluster.connect(),
    ):
        driver_pids = [psutil.Process().pid, get_raylet_pid(cluster.head)]
        for size in CLUSTER_SIZES:
            while len(cluster.nodes) < size.node_count:
                # The workers divide a node's logical GPU. For each CPU, Ray would start a process.
                cluster.add_node(num_cpus=0, num_gpus=1, object_store_memory=100 << 20)
            costs[size] = measure_median_cost(size, task_ms, driver_pids)
    return costs


def list_fan_outs(size: ClusterSize) -> list[int]:
    """Return, for each level of the pool's tree, the most nodes that one parent sends to."""
    node_ids = [str(index) for index in range(size.node_count)]
    leaders = plan_tree(node_ids, [Endpoint("", 0, b"")] * size.node_count, is_local=False)
    fan_outs = [len(leaders)]
    while any(leader.children for leader in leaders):
        fan_outs.append(max(len(leader.children) for leader in leaders))
        leaders = tuple(child for leader in leaders for child in leader.children)
    return fan_outs


def count_hops(size: ClusterSize) -> int:
    """Return a step's sequential transfers between nodes: each level, down and then up."""
    return 2 * len(list_fan_outs(size))


def summarize_costs(costs: dict[ClusterSize, StepCost], task_ms: float) -> dict[str, Any]:
    """Fit the model's two constants, and apply it to every size."""
    residuals_ms = {
        size: cost.total_ms - task_ms - cost.driver_ms - cost.update_ms
        for size, cost in costs.items()
    }
    # A hop includes the forwarding and merging that a node's leader does for other nodes.
    hop_ms = max(0, *(residuals_ms[size] / count_hops(size) for size in HOP_CALIBRATION_SIZES))
    # Both of these sizes have two hops, so the difference is the work inside the node.
    node_ms = max(0, residuals_ms[NODE_CALIBRATION_SIZE] - residuals_ms[HOP_CALIBRATION_SIZES[0]])
    rows = {}
    for size, cost in costs.items():
        model_ms = task_ms + cost.driver_ms + cost.update_ms + count_hops(size) * hop_ms
        if size.workers_per_node > 1:
            model_ms += node_ms
        # A parent's copies queue for its link, and a level starts when the previous one ends.
        link_ms = 2 * sum(list_fan_outs(size)) * TRANSFER_MS
        single_worker_ms = size.worker_count * task_ms + cost.update_ms
        rows[size] = {
            "workers": size.worker_count,
            "nodes": size.node_count,
            "driver_megabytes": cost.driver_megabytes,
            "driver_ms": cost.driver_ms,
            "update_ms": cost.update_ms,
            "hops": count_hops(size),
            "measured_ms": cost.total_ms,
            "model_ms": model_ms,
            "link_ms": link_ms,
            "busy": task_ms / (model_ms + link_ms),
            "speedup": single_worker_ms / (model_ms + link_ms),
        }
    validation_row = rows[VALIDATION_SIZE]
    return {
        "speedup_8": validation_row["speedup"],
        "busy_64": rows[LARGEST_SIZE]["busy"],
        "measured_over_model_8": validation_row["measured_ms"] / validation_row["model_ms"],
        "task_ms": task_ms,
        "hop_ms": hop_ms,
        "node_ms": node_ms,
        "rows": list(rows.values()),
    }


def print_summary(summary: dict[str, Any]) -> None:
    print(
        f"A task takes {summary['task_ms']:.0f} ms, a hop {summary['hop_ms']:.1f} ms, "
        f"and the work inside a node of 8 workers {summary['node_ms']:.1f} ms."
    )
    print("|", " | ".join(heading for heading, _ in COLUMNS.values()), "|")
    for row in summary["rows"]:
        cells = [format(row[key], specification) for key, (_, specification) in COLUMNS.items()]
        print("|", " | ".join(cells), "|")
    print(f"On 8 nodes, the measured step is {summary['measured_over_model_8']:.2f}× the model's.")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scale",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--task-ms", type=float, default=140, help="Duration of a task. Default: `wide` on one core"
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON document")
    arguments = parser.parse_args()
    enable_process_tuning()
    summary = summarize_costs(measure_costs(arguments.task_ms), arguments.task_ms)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


if __name__ == "__main__":
    main()
