"""Ray's real autoscaler on cluster.yaml's node types, with loopback nodes in place of AWS."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
)
from ray.autoscaler._private.util import prepare_config

from reptile.distributed.cluster import BOOTSTRAP_CONFIG_FILE, create_private_environment
from tests.support.cluster import (
    CLUSTER_CONFIG_PATH,
    EXECUTABLE_SEARCH_PATH,
    TAG_VARIABLE,
    kill_tagged_processes,
)
from tests.support.commands import run_reptile, wait_until

pytestmark = pytest.mark.ray

NODE_COUNT = 2  # The file allows 8, which two cores cannot run.
# A logical GPU has no device. Each worker records its assignment, then computes on the CPU.
SITECUSTOMIZE_SOURCE = """
import os, sys

def record_gpu_assignment(event, arguments):
    if event == "import" and arguments[0] == "reptile.backend.worker":
        import ray
        sys.modules["reptile.backend.runtime"].diagnose_gpu = lambda: ""
        with open(os.path.expanduser("~/gpu_assignments"), "a") as file:
            print(ray.get_runtime_context().get_node_id(), ray.get_gpu_ids(), file=file)

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    sys.addaudithook(record_gpu_assignment)
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_loopback_config(gcs_port):
    config = prepare_config(yaml.safe_load(CLUSTER_CONFIG_PATH.read_text()))
    config |= {"max_workers": NODE_COUNT, "docker": {}, "file_mounts": {}}
    node_types = config["available_node_types"]
    node_types["gpu"]["max_workers"] = NODE_COUNT
    # The fake provider requires this name for the head's node type.
    node_types[FAKE_HEAD_NODE_TYPE] = node_types.pop(config["head_node_type"])
    config["head_node_type"] = FAKE_HEAD_NODE_TYPE
    config["provider"] = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{gcs_port}",
        "launch_multiple": True,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    return config


def make_head_environment(home):
    site_directory = home / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text(SITECUSTOMIZE_SOURCE)
    return {
        **os.environ,
        **create_private_environment(home),
        TAG_VARIABLE: str(home),
        "PATH": EXECUTABLE_SEARCH_PATH,
        "PYTHONPATH": os.pathsep.join([str(site_directory), os.environ.get("PYTHONPATH", "")]),
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }


@pytest.fixture
def head_node():
    with tempfile.TemporaryDirectory(
        prefix="reptile-", dir="/tmp", ignore_cleanup_errors=True
    ) as directory:
        home = Path(directory)
        gcs_port = find_free_port()
        dashboard_port = find_free_port()
        env = make_head_environment(home)
        config_path = home / BOOTSTRAP_CONFIG_FILE
        config_path.write_text(json.dumps(make_loopback_config(gcs_port)))
        command = ["ray", "start", "--head", "--block", "--num-cpus=0", f"--port={gcs_port}"]
        command += [f"--dashboard-port={dashboard_port}", "--dashboard-host=127.0.0.1"]
        command += ["--dashboard-agent-listen-port=0", "--disable-usage-stats"]
        command += [f"--autoscaling-config={config_path}"]
        log_path = home / "log"
        with log_path.open("w") as log_file:
            process = subprocess.Popen(command, env=env, stdout=log_file, stderr=log_file)
        try:
            wait_until(lambda: "Ray runtime started" in log_path.read_text() or process.poll())
            assert process.poll() is None, log_path.read_text()
            yield SimpleNamespace(
                dashboard_url=f"http://127.0.0.1:{dashboard_port}",
                home=home,
                client_env=env | {TAG_VARIABLE: ""},
            )
        finally:
            kill_tagged_processes(str(home))
            process.wait()


def test_submit_scales_up_one_gpu_node_for_each_worker(
    head_node, train_arguments, reference_run, tmp_path
):
    arguments = ["--address", head_node.dashboard_url, "--", "train", *train_arguments]
    arguments += ["--out", "run", "--json", f"--workers={NODE_COUNT}"]
    process = run_reptile("submit", *arguments, env=head_node.client_env, cwd=tmp_path)
    assert f"Workers: {NODE_COUNT}, each on 1 GPU." in process.stderr
    assert json.loads(process.stdout)["weights_sha256"] == reference_run["weights_sha256"]
    lines = (head_node.home / "gpu_assignments").read_text().splitlines()
    gpu_ids_by_node = dict(line.split() for line in lines)
    assert len(lines) == NODE_COUNT
    assert list(gpu_ids_by_node.values()) == ["[0]"] * NODE_COUNT
