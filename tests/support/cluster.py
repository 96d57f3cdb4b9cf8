"""Real Ray clusters on loopback and real training drivers, for tests and benchmarks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from ray.cluster_utils import Cluster

from reptile.distributed.cluster import (
    BOOTSTRAP_CONFIG_FILE,
    connect_to_cluster,
    create_private_environment,
    use_private_environment,
)
from reptile.system.process import override_environment
from tests.support.commands import REPTILE_EXECUTABLE, wait_until

CLUSTER_CONFIG_PATH = Path(__file__).parents[2] / "cluster.yaml"
# Inherited by every descendant of a process, so that orphans can be found.
TAG_VARIABLE = "REPTILE_TEST_TAG"
# Jobs run `python`, which must resolve to this environment's interpreter.
EXECUTABLE_SEARCH_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Parts of the driver's warnings.
WORKER_FAILURE_MESSAGE = "retrying its tasks"
RESULT_LOSS_MESSAGE = "Failed to collect worker results"

requires_no_real_gpu = pytest.mark.skipif(
    bool(shutil.which("nvidia-smi")) and Path("/dev/nvidia0").exists(),
    reason="requires logical GPUs with no device behind them",
)


def find_tagged_processes(tag):
    """Return the live processes whose TAG_VARIABLE equals `tag`."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            has_tag = process.environ().get(TAG_VARIABLE) == tag
            if has_tag and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def kill_tagged_processes(tag):
    for process in find_tagged_processes(tag):
        with suppress(psutil.Error):
            process.kill()


def find_worker_actors(ancestor_pids):
    """Return the WorkerActor processes that descend from any of `ancestor_pids`."""
    descendants = []
    for pid in ancestor_pids:
        with suppress(psutil.Error):
            descendants += psutil.Process(pid).children(recursive=True)
    actors = []
    for process in descendants:
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::WorkerActor"):
                actors.append(process)
    return actors


def get_raylet_pid(node):
    return node.all_processes["raylet"][0].process.pid


class DriverProcess:
    """`reptile train` in the background, for fault injection. Killed on leaving its context."""

    def __init__(self, run_directory, *arguments, env=None, program=(REPTILE_EXECUTABLE,)):
        self.run_directory = Path(run_directory)
        self.tag = f"{run_directory}-{time.time_ns()}"
        self._log_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*program, "train", *map(str, arguments), f"--out={run_directory}", "--json"],
            stdout=subprocess.PIPE,
            stderr=self._log_file,
            env=(env or os.environ) | {TAG_VARIABLE: self.tag},
            start_new_session=True,
            # A shell's background job, which pytest may be, inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        """The standard error so far."""
        return os.pread(self._log_file.fileno(), 1 << 20, 0).decode()

    @property
    def checkpoint_step(self):
        """The step of the newest checkpoint, or 0 if there is none."""
        paths = self.run_directory.glob("checkpoints/step-*.h5")
        return max((int(path.stem.removeprefix("step-")) for path in paths), default=0)

    @property
    def is_running(self):
        return self.process.poll() is None

    def wait_for_checkpoint(self):
        """Wait for a checkpoint newer than the current one."""
        initial_step = self.checkpoint_step
        wait_until(lambda: self.checkpoint_step > initial_step or not self.is_running)
        assert self.is_running, self.log

    def wait_for_result(self):
        """Wait for a successful exit, and return the parsed JSON result."""
        output = self.process.stdout.read()
        assert self.process.wait() == 0, self.log
        return json.loads(output)

    def close(self):
        self.process.kill()
        self.process.communicate()
        self._log_file.close()


class LoopbackCluster:
    """A head node with no CPUs by default, and worker nodes with separate caches."""

    def __init__(self, home, **head_options):
        self.home = home
        self.nodes = []
        self._added_node_count = 0
        self._private_environment = create_private_environment(home)
        self._private_environment["PATH"] = EXECUTABLE_SEARCH_PATH
        self.env = os.environ | self._private_environment
        self._cluster = Cluster(shutdown_at_exit=False)
        self.head = self._start_node("head", {"num_cpus": 0} | head_options)
        self.address = self._cluster.address
        self.dashboard_url = f"http://{self.head.webui_url}"

    def add_node(self, **options):
        self._added_node_count += 1
        name = f"node{self._added_node_count}"
        self.nodes.append(self._start_node(name, {"num_cpus": 1} | options))

    def remove_node(self, index=0):
        self._cluster.remove_node(self.nodes.pop(index), allow_graceful=False)

    @contextmanager
    def connect(self):
        """Connect this process as a driver, with the cluster's private HOME."""
        with override_environment({"HOME": str(self.home)}), connect_to_cluster(self.address):
            yield

    def find_worker_actors(self):
        return find_worker_actors(map(get_raylet_pid, self.nodes))

    def shutdown(self):
        with override_environment(self._private_environment):
            self._cluster.shutdown()
        kill_tagged_processes(str(self.home))  # A killed node can orphan its agents.

    def _start_node(self, name, options):
        defaults = {
            "include_dashboard": False,
            "dashboard_port": 0,
            "dashboard_agent_listen_port": 0,
        }
        node_environment = {"REPTILE_CACHE": str(self.home / name), TAG_VARIABLE: str(self.home)}
        with override_environment(self._private_environment | node_environment):
            return self._cluster.add_node(**defaults | options)


@contextmanager
def start_loopback_cluster(**head_options):
    """Yield a LoopbackCluster, with this process's environment set up to connect to it."""
    with use_private_environment() as home:
        cluster = LoopbackCluster(home, **head_options)
        try:
            yield cluster
        finally:
            cluster.shutdown()


def make_unauthorized_environment(cluster, home, token):
    """Return a client's environment with the incorrect `token`, or with no token if it is None."""
    (home / BOOTSTRAP_CONFIG_FILE).write_text("{}")
    env = {name: value for name, value in cluster.env.items() if not name.startswith("RAY_AUTH")}
    env["HOME"] = str(home)
    if token is not None:
        env["RAY_AUTH_TOKEN"] = token
    return env
