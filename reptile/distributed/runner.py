"""Preprocessing and prediction on a Ray cluster, where each worker is a `LocalRunner`."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, override

import ray

from reptile.backend.device import Device
from reptile.backend.runner import InputFunction, LocalRunner, Runner
from reptile.config import ClusterConfig
from reptile.data.encoder.quantized import install_frozen_blocks, prepare_frozen_blocks
from reptile.data.example_reader import LoaderSelector
from reptile.data.parallel_reader import LazyInput
from reptile.data.preprocessors import Preprocessor
from reptile.data.remote_files import RemoteFile
from reptile.distributed.cluster import connect_to_cluster
from reptile.distributed.executor import RemotePredictor, probe_gpu
from reptile.distributed.placement import Placement, plan_placement
from reptile.distributed.pool import WorkerPool
from reptile.distributed.transport import create_transport
from reptile.errors import UserError
from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs
from reptile.system.arrays import AnyArray, Float32Array
from reptile.system.process import enable_process_tuning, get_cpu_count, treat_sigterm_as_interrupt

logger = logging.getLogger(__name__)

_MIN_TIMEOUT_SECONDS = 120  # a worker's first call may convert or download the encoder
_MAX_DECODING_THREADS = 8  # for each GPU


@dataclass(frozen=True)
class _RoundPolicy:
    """Inputs are sent in rounds, which bound the driver's memory and the work lost to a fault."""

    initial_inputs_per_worker: int = 4
    min_seconds: float = 2  # a shorter round doubles the next, to amortize the synchronization
    max_inputs: int = 4096
    max_uploaded_bytes: int = 1 << 28


_POLICY = _RoundPolicy()


class _Task(NamedTuple):
    """What all calls of one `map_inputs` share.

    Attributes:
        function: The function to apply.
        frozen_blocks: Ray's reference to the encoder's LiteRT model, if the workers need it.
    """

    function: InputFunction[Any]
    frozen_blocks: Any


class ClusterRunner(Runner):
    """A runner whose workers start when they are first needed. Use `open_cluster_runner`."""

    def __init__(self, config: ClusterConfig, exit_stack: ExitStack) -> None:
        """Place workers by `config`. Closing `exit_stack` stops them."""
        super().__init__()
        self._config = config
        self._exit_stack = exit_stack
        self._pools: dict[Device, WorkerPool[Any]] = {}
        if config.device == "gpu":  # fails now if the cluster can have no GPU
            self._network_placement = plan_placement(
                config, None, is_private=False, probe_gpu=probe_gpu
            )

    @override
    def select_device(self, preprocessor: Preprocessor) -> Device:
        return self._network_device if preprocessor.is_pretrained else "cpu"

    @override
    def read_examples_or_errors[T](
        self,
        preprocessor: Preprocessor,
        select_loader: LoaderSelector[T],
        inputs: Sequence[LazyInput],
    ) -> Iterator[T | UserError]:
        def read_part(runner: LocalRunner, part: Sequence[LazyInput]) -> Iterator[T | UserError]:
            return runner.read_examples_or_errors(preprocessor, select_loader, part)

        return self._run_rounds(read_part, inputs, preprocessor, self.select_device(preprocessor))

    @override
    def map_inputs[T](
        self, function: InputFunction[T], inputs: Sequence[LazyInput], preprocessor: Preprocessor
    ) -> Iterator[T]:
        return self._run_rounds(function, inputs, preprocessor, self._network_device)

    @override
    def compute_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        predictor = RemotePredictor(self._get_pool(self._network_device))
        return predictor.compute_outputs(model, inputs)

    @override
    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        predictor = RemotePredictor(self._get_pool(self._network_device))
        return predictor.predict_episodes(model, episodes)

    @cached_property
    def _network_placement(self) -> Placement:
        return plan_placement(self._config, None, is_private=False, probe_gpu=probe_gpu)

    @property
    def _network_device(self) -> Device:
        return "gpu" if self._network_placement.uses_gpu else "cpu"

    def _get_pool(self, device: Device) -> WorkerPool[Any]:
        if device not in self._pools:
            if device == "gpu":
                placement = self._network_placement
            else:
                config = self._config.model_copy(update={"device": "cpu"})
                placement = plan_placement(config, None, is_private=False, probe_gpu=probe_gpu)
            self.report_device(device)
            logger.info("%s", placement)
            transport = create_transport(is_private=False)
            create_worker = partial(_create_worker, device)
            pool = WorkerPool(create_worker, placement, transport, _MIN_TIMEOUT_SECONDS)
            self._pools[device] = self._exit_stack.enter_context(pool)
        return self._pools[device]

    def _run_rounds[T](
        self,
        function: InputFunction[T],
        inputs: Sequence[LazyInput],
        preprocessor: Preprocessor,
        device: Device,
    ) -> Iterator[T]:
        frozen_blocks = None
        if preprocessor.is_pretrained and device == "cpu":
            frozen_blocks = ray.put(prepare_frozen_blocks().model_content)
        task = _Task(function, frozen_blocks)
        pool = self._get_pool(device)
        method = partial(_run_task)  # a new object, because the pool times each method
        inputs_per_worker = _POLICY.initial_inputs_per_worker
        start = 0
        while start < len(inputs):
            round_size = min(inputs_per_worker * max(1, pool.worker_count), _POLICY.max_inputs)
            items = _load_local_content(inputs[start : start + round_size])
            start_time = time.monotonic()
            results = pool.map_items(method, task, items)
            if time.monotonic() - start_time < _POLICY.min_seconds:
                inputs_per_worker = min(2 * inputs_per_worker, _POLICY.max_inputs)
            start += len(items)
            yield from results


@contextmanager
def open_cluster_runner(
    address: str, device: str, worker_count: int | None
) -> Iterator[ClusterRunner]:
    """Connect to a cluster for the block, in which SIGTERM raises KeyboardInterrupt.

    Args:
        address: HOST:PORT or "auto".
        device: "auto", "cpu" or "gpu".
        worker_count: Default: one for each GPU that the cluster can have, or else for each CPU.

    Yields:
        The runner.

    Raises:
        UserError: If the cluster is unreachable or too small.
    """
    config = ClusterConfig.model_validate({"workers": worker_count, "device": device})
    # ray.init installs its own SIGTERM handler, so this one must be installed second.
    with connect_to_cluster(address), treat_sigterm_as_interrupt(), ExitStack() as exit_stack:
        yield ClusterRunner(config, exit_stack)


def _load_local_content(inputs: Sequence[LazyInput]) -> list[LazyInput]:
    """Read the files that only the driver can see. At the size limit, return fewer inputs."""
    items = []
    byte_count = 0
    for lazy_input in inputs:
        content = _read_local_content(lazy_input)
        items.append(LazyInput(lazy_input.name, content))
        byte_count += len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
        if byte_count > _POLICY.max_uploaded_bytes:
            break
    return items


def _read_local_content(lazy_input: LazyInput) -> Any:
    content = lazy_input.content
    if isinstance(content, RemoteFile):
        return content
    try:
        content = content() if callable(content) else content
        return Path(content).read_bytes() if isinstance(content, str | Path) else content
    except (OSError, ValueError) as error:  # the worker reports it in this input's position
        return partial(_raise_read_error, getattr(error, "strerror", None) or str(error))


# The functions below run in Ray's worker processes.


def _raise_read_error(reason: str) -> bytes:
    raise ValueError(reason)


def _create_worker(device: Device) -> LocalRunner:
    enable_process_tuning()
    if device == "gpu":
        return LocalRunner(device, 1, min(get_cpu_count(), _MAX_DECODING_THREADS))
    # Set through the environment, because many stages never import TensorFlow.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    os.environ["TF_NUM_INTEROP_THREADS"] = "1"
    return LocalRunner(device, 1)


def _run_task(runner: LocalRunner, task: _Task, inputs: Sequence[LazyInput]) -> list[Any]:
    if task.frozen_blocks is not None:
        install_frozen_blocks(lambda: ray.get(task.frozen_blocks))
    return list(task.function(runner, inputs))
