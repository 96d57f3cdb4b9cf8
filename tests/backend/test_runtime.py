import pytest

from reptile.backend import runtime
from reptile.backend.inner_loop import InnerLoop
from reptile.backend.runtime import diagnose_gpu, disable_tf32, tf
from reptile.config import load_recipe

is_tf32_enabled = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.fixture
def listed_gpu(monkeypatch):
    """A GPU that is listed. Soft placement runs its operations on the CPU."""
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda device_type: ["GPU:0"])


def test_diagnose_gpu_accepts_gpu_that_runs_kernels(listed_gpu):
    assert diagnose_gpu() == ""


def test_diagnose_gpu_reports_gpu_without_kernels(listed_gpu, monkeypatch):
    def fail_to_launch(*_):
        raise tf.errors.InternalError(None, None, "no kernel image is available for the device")

    monkeypatch.setattr(runtime.tf.nn, "conv2d", fail_to_launch)
    assert "no kernel image" in diagnose_gpu()


def test_disable_tf32_restores_setting_after_overlapping_blocks():
    first = disable_tf32()
    first.__enter__()
    with disable_tf32():
        first.__exit__(None, None, None)
        assert not is_tf32_enabled()
    assert is_tf32_enabled()


@pytest.mark.parametrize(
    ("recipe_name", "precision", "expected"),
    [("features", "auto", True), ("features", "float32", False), ("table", "auto", False)],
)
def test_compute_deltas_allows_tf32_by_precision_and_head(recipe_name, precision, expected):
    inner_loop = InnerLoop(load_recipe(recipe_name, {"network.precision": precision}), (5,))
    observed = []

    def record_setting():
        observed.append(is_tf32_enabled())
        yield from ()

    inner_loop.compute_deltas(inner_loop.create_initial_parameters(), 0, record_setting())
    assert observed == [expected]
