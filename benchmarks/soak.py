"""Inject faults into a run at random times, and compare its weights with a fault-free run's.

python -m benchmarks.soak [FAULT_COUNT] [SEED]
"""

import math
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import psutil

import reptile
from tests.support.cluster import (
    DriverProcess,
    LoopbackCluster,
    find_tagged_processes,
    start_loopback_cluster,
)
from tests.support.commands import TINY_SETTINGS, to_set_options, wait_until

STEPS_PER_FAULT = 60
EXTRA_STEPS = 200
MAX_MEMORY_GROWTH = 1.15  # From the first half of the run to the second.


def measure_private_megabytes(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


class SoakRun:
    """One training run on a cluster, with a method for each kind of fault."""

    def __init__(
        self, cluster: LoopbackCluster, run_directory: Path, arguments: list, rng: random.Random
    ) -> None:
        overrides = {"cluster.checkpoint_seconds": 0, "cluster.timeout_seconds": 4}
        self._arguments = [*arguments, "--address", cluster.address, *to_set_options(overrides)]
        self._cluster = cluster
        self._run_directory = run_directory
        self._rng = rng
        self.driver_tags: list[str] = []
        self.shutdown_seconds: list[float] = []
        self.interrupted_write_count = 0
        self.memory_samples: dict[str, list[float]] = {"Driver": [], "Worker": []}
        self.driver = self._start_driver()

    def inject_fault(self, fault: Callable[[SoakRun], None]) -> None:
        """Apply `fault`, and wait for the run to get past its current checkpoint."""
        initial_step = self.driver.checkpoint_step
        fault(self)
        self.driver.wait_for_checkpoint()
        assert self.driver.checkpoint_step > initial_step, f"rolled back from step {initial_step}"
        assert "corrupt" not in self.driver.log, self.driver.log

    def sample_memory(self) -> None:
        """Record the private memory of the driver and of the largest worker."""
        with suppress(psutil.Error):
            driver_megabytes = measure_private_megabytes(psutil.Process(self.driver.process.pid))
            actors = self._cluster.find_worker_actors()
            worker_megabytes = max(map(measure_private_megabytes, actors))
            self.memory_samples["Driver"].append(driver_megabytes)
            self.memory_samples["Worker"].append(worker_megabytes)

    def kill_actor(self) -> None:
        self._signal_actor(signal.SIGKILL)

    def suspend_actor(self) -> None:
        self._signal_actor(signal.SIGSTOP)

    def replace_node(self) -> None:
        self._cluster.remove_node(self._rng.randrange(len(self._cluster.nodes)))
        self._cluster.add_node()

    def kill_driver(self) -> None:
        self.driver.close()
        self.interrupted_write_count += self._has_partial_checkpoint()
        self.driver = self._start_driver()

    def kill_driver_during_write(self) -> None:
        while not self._has_partial_checkpoint():
            assert self.driver.is_running, self.driver.log
        self.kill_driver()

    def interrupt_driver(self) -> None:
        start_time = time.monotonic()
        self.driver.process.send_signal(self._rng.choice([signal.SIGINT, signal.SIGTERM]))
        assert self.driver.process.wait() == 130, self.driver.log
        self.shutdown_seconds.append(round(time.monotonic() - start_time, 1))
        self.kill_driver()

    def close(self) -> None:
        self.driver.close()

    def _signal_actor(self, signal_number: int) -> None:
        with suppress(psutil.Error):
            self._rng.choice(self._cluster.find_worker_actors()).send_signal(signal_number)

    def _has_partial_checkpoint(self) -> bool:
        paths = (self._run_directory / "checkpoints").iterdir()
        return any(path.name.endswith(".partial") for path in paths)

    def _start_driver(self) -> DriverProcess:
        driver = DriverProcess(self._run_directory, *self._arguments, env=self._cluster.env)
        self.driver_tags.append(driver.tag)
        return driver


FAULTS = (
    SoakRun.kill_actor,
    SoakRun.suspend_actor,
    SoakRun.replace_node,
    SoakRun.kill_driver,
    SoakRun.kill_driver_during_write,
    SoakRun.interrupt_driver,
)


def run_with_faults(
    run: SoakRun, faults: Sequence[Callable[[SoakRun], None]], rng: random.Random
) -> str:
    """Inject `faults` in order, and return the final weights_sha256."""
    run.driver.wait_for_checkpoint()
    for fault_number, fault in enumerate(faults, 1):
        time.sleep(rng.uniform(0, 0.5))
        run.sample_memory()
        print(f"{fault_number}. step {run.driver.checkpoint_step}: {fault.__name__}", flush=True)
        run.inject_fault(fault)
    return run.driver.wait_for_result()["weights_sha256"]


def check_memory_growth(name: str, samples: Sequence[float]) -> None:
    midpoint = len(samples) // 2
    first_half = statistics.median(samples[:midpoint])
    second_half = statistics.median(samples[midpoint:])
    print(f"{name} private memory, median of each half: {first_half:.0f} MB, {second_half:.0f} MB.")
    assert second_half < MAX_MEMORY_GROWTH * first_half


def main(fault_count: int = 30, seed: int = 0) -> None:
    rng = random.Random(seed)
    faults = rng.sample(FAULTS * math.ceil(fault_count / len(FAULTS)), fault_count)
    step_count = STEPS_PER_FAULT * fault_count + EXTRA_STEPS
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        store = reptile.build("scribbles", root / "store.h5", quiet=True)
        arguments = [store.path, f"--steps={step_count}", *to_set_options(TINY_SETTINGS)]
        with DriverProcess(root / "reference", *arguments) as driver:
            expected_sha256 = driver.wait_for_result()["weights_sha256"]
        with start_loopback_cluster() as cluster:
            cluster.add_node()
            cluster.add_node()
            run_directory = root / "with_faults"
            with closing(SoakRun(cluster, run_directory, arguments, rng)) as run:
                assert run_with_faults(run, faults, rng) == expected_sha256, "the weights differ"
            wait_until(lambda: not cluster.find_worker_actors(), timeout_seconds=30)
            assert not any(map(find_tagged_processes, run.driver_tags))
            assert not list(run_directory.rglob("*.partial"))
    fault_counts = dict(Counter(fault.__name__ for fault in faults))
    print(f"Identical weights and no remaining processes after {fault_counts}.")
    print(f"Kills that interrupted a write: {run.interrupted_write_count}.")
    print(f"Shutdown times after SIGINT or SIGTERM: {run.shutdown_seconds} s.")
    for name, samples in run.memory_samples.items():
        check_memory_growth(name, samples)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
