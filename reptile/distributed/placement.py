"""Choosing the number of workers for a run, and the resources of each."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
import yaml
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reptile.config import ClusterConfig
from reptile.distributed.cluster import BOOTSTRAP_CONFIG_FILE, get_current_node_id
from reptile.errors import UserError

logger = logging.getLogger(__name__)

_MAX_AUTOMATIC_THREADS = 8


class HeldGpu(NamedTuple):
    """A GPU that Ray has assigned to the calling task or actor, such as a Ray Tune trial.

    The caller keeps it until the run ends, so a worker that requested it would wait forever.
    """

    node_id: str
    device_id: str  # As in CUDA_VISIBLE_DEVICES.


@dataclass(frozen=True)
class WorkerResources:
    """What one worker requests from Ray, or shares with the caller.

    Attributes:
        cpu_count: Logical CPUs to request.
        gpu_fraction: Fraction of one GPU to request.
        held_gpu: The caller's GPU to use without requesting one.
    """

    cpu_count: int = 0
    gpu_fraction: float = 0
    held_gpu: HeldGpu | None = None

    def to_ray_options(self) -> dict[str, Any]:
        """Return the options for a Ray actor or task."""
        options: dict[str, Any] = {"num_cpus": self.cpu_count, "num_gpus": self.gpu_fraction}
        if self.held_gpu:
            node_id = self.held_gpu.node_id
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return options

    def expose_held_gpu(self) -> None:
        """In the actor or task, make only `held_gpu` visible, as Ray does for a requested GPU."""
        if self.held_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.held_gpu.device_id


@dataclass(frozen=True)
class Placement:
    """The number of workers, and the device of each.

    Attributes:
        worker_count: Number of workers to request.
        thread_count: CPU threads for each worker.
        gpu_fraction: Fraction of one GPU for each worker; 0 to train on CPUs.
        in_placement_group: Whether the caller's placement group, such as a Ray Tune trial's, has
            already reserved the workers' CPUs.
        held_gpus: The caller's GPUs, which the workers fill before they request others.
    """

    worker_count: int
    thread_count: int = 1
    gpu_fraction: float = 0
    in_placement_group: bool = False
    held_gpus: tuple[HeldGpu, ...] = ()

    def __str__(self) -> str:
        if self.uses_gpu:
            return f"Workers: {self.worker_count}, each on {self.gpu_fraction:.2g} GPU."
        return f"Workers: {self.worker_count}, each on {self.thread_count} CPU thread(s)."

    @property
    def uses_gpu(self) -> bool:
        """Whether the workers compute on GPUs."""
        return self.gpu_fraction > 0

    def list_worker_resources(self) -> list[WorkerResources]:
        """Return the resources of each worker."""
        if not self.uses_gpu:
            cpu_count = 0 if self.in_placement_group else self.thread_count
            return [WorkerResources(cpu_count)] * self.worker_count
        workers_per_gpu = round(1 / self.gpu_fraction)
        shared = [WorkerResources(held_gpu=gpu) for gpu in self.held_gpus] * workers_per_gpu
        requested = [WorkerResources(gpu_fraction=self.gpu_fraction)] * self.worker_count
        return (shared + requested)[: self.worker_count]


class _ClusterCapacity(NamedTuple):
    """The most that a run can get, including nodes that the autoscaler may add."""

    cpu_count: float
    gpu_count: float
    can_autoscale: bool
    held_gpus: tuple[HeldGpu, ...]  # Included in gpu_count.


def plan_placement(
    config: ClusterConfig,
    task_count: int | None,
    *,
    is_private: bool,
    probe_gpu: Callable[[WorkerResources], str],
) -> Placement:
    """Plan one worker for each GPU, or else for each CPU, up to `task_count`.

    Args:
        config: The user's settings, which take precedence.
        task_count: Number of tasks in a meta-step; None for a stage that has no such limit.
        is_private: Whether the run has started its own cluster.
        probe_gpu: Returns why a process with the given resources cannot use its GPU, or "".

    Returns:
        The placement. On a shared cluster it may exceed what is free: the surplus workers wait in
        Ray's queue, which triggers the autoscaler.

    Raises:
        UserError: If the cluster can never fit `config.workers`, or even one worker.
    """
    group = ray.util.get_current_placement_group()
    capacity = _get_capacity(group, is_private=is_private)
    uses_gpu = _should_use_gpu(config, capacity, probe_gpu, "Training" if task_count else "Running")
    if uses_gpu:
        max_workers = int(capacity.gpu_count * config.workers_per_gpu)
    else:
        max_workers = int(capacity.cpu_count // (config.threads or 1))

    # A shared cluster with no resources and no stated limit may still be waiting for nodes.
    is_capacity_known = is_private or capacity.cpu_count > 0 or capacity.gpu_count > 0
    if is_capacity_known and (config.workers or 1) > max_workers:
        raise UserError(_describe_shortfall(config, capacity, uses_gpu=uses_gpu))
    task_count = task_count or max(config.workers or 1, max_workers)
    if (config.workers or (max_workers if uses_gpu else 0)) > task_count:
        logger.info("Using %d workers, because meta.batch_size=%d.", task_count, task_count)

    default_worker_count = max_workers if is_private or group else task_count
    cpus_per_task = int(capacity.cpu_count) // task_count if is_private else 1
    default_thread_count = max(1, min(cpus_per_task, _MAX_AUTOMATIC_THREADS))
    return Placement(
        worker_count=min(config.workers or default_worker_count, task_count),
        thread_count=config.threads or default_thread_count,
        gpu_fraction=1 / config.workers_per_gpu if uses_gpu else 0,
        in_placement_group=bool(group),
        held_gpus=capacity.held_gpus,
    )


def _should_use_gpu(
    config: ClusterConfig,
    capacity: _ClusterCapacity,
    probe_gpu: Callable[[WorkerResources], str],
    activity: str,
) -> bool:
    if config.device != "auto":
        return config.device == "gpu"
    if capacity.gpu_count == 0:
        return False
    # One probe cannot speak for several nodes. There, a worker with an unusable GPU raises.
    if capacity.can_autoscale or _count_live_nodes() > 1:
        return True
    probe = Placement(1, gpu_fraction=min(1, capacity.gpu_count), held_gpus=capacity.held_gpus)
    if error_message := probe_gpu(probe.list_worker_resources()[0]):
        logger.warning("%s on the CPU. %s", activity, error_message)
        return False
    return True


def _describe_shortfall(
    config: ClusterConfig, capacity: _ClusterCapacity, *, uses_gpu: bool
) -> str:
    demand = f"1/{config.workers_per_gpu} GPU" if uses_gpu else f"{config.threads or 1} CPU"
    return (
        f"{config.workers or 1} workers of {demand} each exceed the cluster's maximum of "
        f"{capacity.cpu_count:g} CPUs and {capacity.gpu_count:g} GPUs. "
        "Reduce --workers or change the device (--device, cluster.device)."
    )


def _count_live_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]


def _get_capacity(group: PlacementGroup | None, *, is_private: bool) -> _ClusterCapacity:
    context = ray.get_runtime_context()
    device_ids = context.get_accelerator_ids()["GPU"]
    held_gpus = tuple(HeldGpu(get_current_node_id(), device_id) for device_id in device_ids)
    if group:  # Ray schedules the caller's actors only inside its group.
        reserved_gpu_count = sum(bundle.get("GPU", 0) for bundle in group.bundle_specs)
        # Ray does not partition a GPU, so a held fraction can host as many workers as a whole.
        held_amount = context.get_assigned_resources()["GPU"] if held_gpus else 0  # type: ignore[no-untyped-call]
        return _ClusterCapacity(
            cpu_count=sum(bundle.get("CPU", 0) for bundle in group.bundle_specs),
            gpu_count=reserved_gpu_count - held_amount + len(held_gpus),
            can_autoscale=False,
            held_gpus=held_gpus,
        )
    resources = ray.cluster_resources()
    limits = {} if is_private else _read_autoscaler_limits()
    return _ClusterCapacity(
        cpu_count=max(resources.get("CPU", 0), limits.get("CPU", 0)),
        gpu_count=max(resources.get("GPU", 0), limits.get("GPU", 0)),
        can_autoscale=bool(limits),
        held_gpus=held_gpus,
    )


def _read_autoscaler_limits() -> dict[str, float]:
    """Return the CPUs and GPUs at full scale, which Ray's API does not report; {} if unknown."""
    path = Path.home() / BOOTSTRAP_CONFIG_FILE
    if not path.exists():
        return {}
    cluster_config = yaml.safe_load(path.read_bytes()) or {}
    if not cluster_config.get("available_node_types"):
        return {}
    return {name: _compute_resource_limit(cluster_config, name) for name in ("CPU", "GPU")}


def _compute_resource_limit(cluster_config: Mapping[str, Any], resource_name: str) -> float:
    max_node_count = cluster_config["max_workers"]
    head_amount = 0.0
    worker_amounts: list[float] = []
    for type_name, node_type in cluster_config["available_node_types"].items():
        amount = node_type.get("resources", {}).get(resource_name, 0)
        worker_amounts += [amount] * node_type.get("max_workers", max_node_count)
        if type_name == cluster_config["head_node_type"]:
            head_amount = amount
    return head_amount + sum(sorted(worker_amounts, reverse=True)[:max_node_count])
