import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from reptile import UserError
from reptile.distributed.cluster import connect_to_cluster
from reptile.system.process import get_cpu_count
from tests.support.cluster import (
    TAG_VARIABLE,
    find_tagged_processes,
    make_unauthorized_environment,
    start_loopback_cluster,
)
from tests.support.commands import REPTILE_EXECUTABLE, run_reptile

STRACE_EXECUTABLE = shutil.which("strace")
WORKER_COUNT = min(2, get_cpu_count())


def test_connect_to_cluster_rejects_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="WSL"), connect_to_cluster(None):
        pass


class TestExistingCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with start_loopback_cluster(num_cpus=1, resources={"existing": 1}) as cluster:
            yield cluster

    def test_connect_to_cluster_joins_address_after_private_cluster(self, cluster):
        program = f"""
import ray
from reptile.distributed.cluster import connect_to_cluster
for address in (None, {cluster.address!r}):
    with connect_to_cluster(address):
        print(ray.get(ray.remote(lambda: "existing" in ray.cluster_resources()).remote()))
"""
        output = subprocess.check_output([sys.executable, "-c", program], env=cluster.env)
        assert output.split() == [b"False", b"True"]

    @pytest.mark.parametrize("token", ["wrong", None])
    def test_train_reports_invalid_token(self, cluster, train_arguments, tmp_path, token):
        env = make_unauthorized_environment(cluster, tmp_path, token)
        arguments = [*train_arguments, "--address", cluster.address]
        process = run_reptile("train", *arguments, env=env, cwd=tmp_path, expected_status=2)
        assert "the token is wrong or missing" in process.stderr


@pytest.mark.ray
class TestPrivateCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def local_run(train_arguments, tmp_path_factory):
        """A run on several workers, under strace if it is installed."""
        directory = tmp_path_factory.mktemp("local_run")
        trace_path = directory / "trace"
        command = [REPTILE_EXECUTABLE, "train", *train_arguments, f"--workers={WORKER_COUNT}"]
        command += ["--out", directory / "run", "--json"]
        if STRACE_EXECUTABLE:
            trace_options = ["-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto"]
            command = [STRACE_EXECUTABLE, *trace_options, "-o", trace_path, *command]
        # A private cluster must ignore RAY_ADDRESS.
        env = os.environ | {TAG_VARIABLE: str(directory), "RAY_ADDRESS": "127.0.0.1:9"}
        process = subprocess.run(command, capture_output=True, text=True, env=env)
        assert process.returncode == 0, process.stderr
        return SimpleNamespace(
            result=json.loads(process.stdout),
            log=process.stderr,
            remaining_processes=find_tagged_processes(str(directory)),
            trace_path=trace_path,
        )

    def test_train_gives_same_weights_as_one_worker(self, local_run, reference_run):
        assert local_run.result["weights_sha256"] == reference_run["weights_sha256"]

    def test_train_logs_placement(self, local_run):
        assert f"Workers: {WORKER_COUNT}, each on 1 CPU" in local_run.log

    def test_train_logs_no_library_output(self, local_run):
        stages = ("Training", "Starting", "Waiting", "Calibrating", "Scoring", "Writing", "Workers")
        assert [line for line in local_run.log.splitlines() if not line.startswith(stages)] == []

    def test_train_leaves_no_processes(self, local_run):
        assert local_run.remaining_processes == []

    @pytest.mark.skipif(not STRACE_EXECUTABLE, reason="requires strace to record socket addresses")
    def test_train_uses_only_loopback_addresses(self, local_run):
        trace = local_run.trace_path.read_text()
        addresses = set(re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', trace))
        assert addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
