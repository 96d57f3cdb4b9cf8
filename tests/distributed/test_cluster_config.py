"""The launcher configuration, cluster.yaml. Nothing here contacts a cloud."""

import os
import re
import subprocess
from importlib.metadata import version

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.cluster import CLUSTER_CONFIG_PATH


@pytest.fixture
def config():
    return yaml.safe_load(CLUSTER_CONFIG_PATH.read_text())


def test_cluster_config_passes_ray_validation(config):
    validate_config(prepare_config(config))


def test_cluster_config_pins_installed_ray_minor_version():
    text = CLUSTER_CONFIG_PATH.read_text()
    [pinned_version] = set(re.findall(r"(?:ray:|ray\[default\]==)([\d.]+)", text))
    assert pinned_version.split(".")[:2] == version("ray").split(".")[:2]


def test_cluster_config_binds_dashboard_to_loopback(config):
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_cluster_config_requires_token(config):
    assert config["auth_mode"] == "token"


def test_cluster_config_sets_image_for_each_node_type(config):
    for node_type in config["available_node_types"].values():
        assert "ImageId" in node_type["node_config"]


@pytest.mark.parametrize(
    ("key", "extras"), [("head_setup_commands", "cloud"), ("worker_setup_commands", "cloud,gpu")]
)
def test_setup_commands_install_only_latest_built_wheel(config, tmp_path, key, extras):
    # The latest build is neither first nor last by name or version.
    for build_time, wheel_version in enumerate(["0.1", "0.3", "0.2"]):
        wheel_path = tmp_path / f"reptile_fewshot-{wheel_version}-py3-none-any.whl"
        wheel_path.touch()
        os.utime(wheel_path, (build_time, build_time))
    [mount_directory] = config["file_mounts"]
    mock_pip = r'pip() { printf "%s\n" "$@"; }'
    script = "\n".join([mock_pip, *config[key]]).replace(mount_directory, str(tmp_path))
    pip_arguments = subprocess.check_output(["bash", "-e", "-c", script], text=True).splitlines()
    wheel_arguments = [argument for argument in pip_arguments if ".whl" in argument]
    assert wheel_arguments == [str(wheel_path), f"{wheel_path}[{extras}]"]
