import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from reptile import UserError
from reptile.data.encoder import quantized
from reptile.data.encoder.quantized import LiteRTRunner, QuantizedBlockCache, encode_photo

WEIGHTS = np.zeros(4, np.float32)
INPUTS = np.arange(7 * 12, dtype=np.uint8).reshape(7, 2, 2, 3)
EXPECTED_OUTPUTS = 2.0 * INPUTS
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "flipped bit": lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:],
}


@pytest.fixture(scope="module")
def model_content():
    """A LiteRT model that adds its input to itself, built without TensorFlow."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    shape = [1, *INPUTS.shape[1:]]
    graph = schema.SubGraphT(
        tensors=[schema.TensorT(shape=shape, name=name) for name in ("inputs", "outputs")],
        inputs=[0],
        outputs=[1],
        operators=[schema.OperatorT(inputs=[0, 0], outputs=[1])],
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.ADD)],
        subgraphs=[graph],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("REPTILE_CACHE", str(tmp_path))
    return tmp_path / "encoder"


@pytest.fixture
def convert(model_content, monkeypatch):
    convert = Mock(return_value=model_content)
    monkeypatch.setattr(quantized, "_convert_frozen_blocks", convert)
    return convert


@pytest.fixture(params=["frozen", "trainable"])
def load_and_run(request, convert):
    """Return a function that reads the cache as a new process would, and runs one example."""

    def run_frozen_blocks():
        quantized._load_frozen_runner.cache_clear()
        return encode_photo(INPUTS[0])

    def run_trainable_blocks():
        return QuantizedBlockCache(1).run_blocks(WEIGHTS, INPUTS[:1], convert)[0]

    return run_frozen_blocks if request.param == "frozen" else run_trainable_blocks


@pytest.fixture
def overlap_invocations(monkeypatch):
    """Make two threads both set their inputs before either runs; fail if they are serialized."""
    barrier = threading.Barrier(2, timeout=30)
    invoke = Interpreter.invoke

    def invoke_after_barrier(interpreter):
        barrier.wait()
        invoke(interpreter)

    monkeypatch.setattr(Interpreter, "invoke", invoke_after_barrier)


def simulate_read_only_cache(monkeypatch):
    """File modes would not restrict root, as which tests may run."""
    for name in ("utime", "mkdir", "replace"):
        monkeypatch.setattr(os, name, Mock(side_effect=PermissionError(13, "Permission denied")))
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)


@pytest.mark.parametrize("thread_count", [1, 3, 16])
def test_run_batch_keeps_order_for_any_thread_count(model_content, thread_count):
    outputs = LiteRTRunner(model_content, thread_count).run_batch(INPUTS)
    np.testing.assert_array_equal(outputs, EXPECTED_OUTPUTS)


def test_encode_photo_runs_threads_concurrently(convert, overlap_invocations):
    with ThreadPoolExecutor(2) as executor:
        outputs = list(executor.map(encode_photo, INPUTS[:6]))
    np.testing.assert_array_equal(outputs, EXPECTED_OUTPUTS[:6])
    assert convert.call_count == 1


def test_run_blocks_runs_threads_concurrently(convert, overlap_invocations):
    cache = QuantizedBlockCache(1)
    batches = np.split(INPUTS[:6], 2)
    with ThreadPoolExecutor(2) as executor:
        outputs = list(executor.map(cache.run_blocks, [WEIGHTS] * 2, batches, [convert] * 2))
    np.testing.assert_array_equal(np.concatenate(outputs), EXPECTED_OUTPUTS[:6])
    assert convert.call_count == 1


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_cache_rebuilds_corrupt_file_once(load_and_run, convert, cache_directory, corruption):
    load_and_run()
    [path] = cache_directory.iterdir()
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(load_and_run(), EXPECTED_OUTPUTS[0])
    assert convert.call_count == 2


def test_cache_serves_model_when_read_only(load_and_run, convert, monkeypatch):
    load_and_run()
    simulate_read_only_cache(monkeypatch)
    np.testing.assert_array_equal(load_and_run(), EXPECTED_OUTPUTS[0])
    assert convert.call_count == 1


def test_run_blocks_converts_new_weights_when_cache_is_read_only(convert, monkeypatch):
    simulate_read_only_cache(monkeypatch)
    outputs = QuantizedBlockCache(1).run_blocks(WEIGHTS, INPUTS, convert)
    np.testing.assert_array_equal(outputs, EXPECTED_OUTPUTS)


def test_encode_photo_rejects_empty_read_only_cache(convert, monkeypatch):
    simulate_read_only_cache(monkeypatch)
    with pytest.raises(UserError, match="REPTILE_CACHE"):
        encode_photo(INPUTS[0])


def test_run_blocks_evicts_old_models_except_frozen_blocks(convert, cache_directory):
    encode_photo(INPUTS[0])
    cache = QuantizedBlockCache(1)
    for offset in range(10):
        cache.run_blocks(WEIGHTS + offset, INPUTS, convert)
    prefixes = sorted(path.name.split("-")[0] for path in cache_directory.iterdir())
    assert prefixes == ["frozen"] + ["trainable"] * 8
