"""Device selection, and the GPU's code path run on the CPU."""

import numpy as np
import pytest

import reptile
from reptile import Model, UserError
from reptile.backend import device, photo_encoder, runtime
from reptile.backend.predictor import LocalPredictor, QuantizedPredictor, create_predictor_for
from reptile.backend.runner import LocalRunner
from reptile.config import load_recipe
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.parallel_reader import LazyInput
from reptile.data.preprocessors import images
from reptile.inference.prediction import compute_query_batches
from tests.backend.test_dinov2 import EXPECTED_EMBEDDINGS, PIXELS


@pytest.fixture
def simulate_gpu(monkeypatch):
    def simulate(diagnosis=""):
        monkeypatch.setattr(device, "has_nvidia_device", lambda: True)
        monkeypatch.setattr(device, "_diagnose_device", lambda: diagnosis)
        monkeypatch.setattr(photo_encoder, "BATCH_SIZE", 2)
        monkeypatch.delattr(images, "encode_photo")
        monkeypatch.delattr(images, "prepare_frozen_blocks")

    return simulate


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delattr(device, "_diagnose_device")  # it would import TensorFlow


def test_resolve_device_selects_cpu_silently_without_gpu(no_gpu, capsys):
    assert device.resolve_device("auto") == "cpu"
    assert capsys.readouterr().err == ""


def test_resolve_device_rejects_absent_gpu(no_gpu):
    with pytest.raises(UserError, match="no NVIDIA GPU"):
        device.resolve_device("gpu")


def test_resolve_device_reports_reason_for_fallback(simulate_gpu, capsys):
    simulate_gpu("No kernel image.")
    assert device.resolve_device("auto") == "cpu"
    assert capsys.readouterr().err == "Running on the CPU. No kernel image.\n"


def test_resolve_device_rejects_unusable_gpu(simulate_gpu):
    simulate_gpu("No kernel image.")
    with pytest.raises(UserError, match="No kernel image"):
        device.resolve_device("gpu")


def test_use_device_hides_gpu_only_within_block(monkeypatch):
    monkeypatch.setattr(runtime.tf.config, "get_visible_devices", lambda _: ["GPU:0"])
    with runtime.use_device("cpu"):
        assert not runtime.is_gpu_visible()
    assert runtime.is_gpu_visible()


@pytest.mark.parametrize(
    ("diagnosis", "expected"), [("", LocalPredictor), ("Hidden.", QuantizedPredictor)]
)
def test_create_predictor_for_uses_litert_only_on_cpu(simulate_gpu, diagnosis, expected):
    simulate_gpu(diagnosis)
    assert type(create_predictor_for(load_recipe("pretrained", {}), TOKEN_SPEC, 1)) is expected


def test_gpu_path_predicts_published_embeddings_around_invalid_query(encoder, simulate_gpu):
    simulate_gpu()
    contents = (b"nonsense", *PIXELS)
    queries = [LazyInput(f"query {index}", content) for index, content in enumerate(contents)]
    [batch] = compute_query_batches(Model.load("dinov2-small"), LocalRunner("auto", 1), queries)
    assert len(batch.errors) == 1
    np.testing.assert_allclose(batch.outputs, EXPECTED_EMBEDDINGS, atol=1e-3)


def test_gpu_path_builds_tokens_independent_of_batch(encoder, simulate_gpu, tmp_path, capsys):
    simulate_gpu()
    photos = np.array([*PIXELS, PIXELS[0]])
    store = reptile.build((photos, ["a", "b", "a"]), tmp_path / "out.h5", kind="photo", workers=1)
    assert capsys.readouterr().err.count("Device: GPU.") == 1
    np.testing.assert_array_equal(store.tokens[0], store.tokens[1])
    assert not np.array_equal(store.tokens[0], store.tokens[2])
