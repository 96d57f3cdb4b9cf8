"""The encoder's frozen and trainable blocks as int8-quantized LiteRT models, for CPU inference.

Each model takes one image at a time, so an image's output never depends on its batch. Everything
here is thread-safe, and threads run concurrently.
"""

import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reptile.data.encoder.weights import WEIGHTS_SHA256, fetch_weights_file
from reptile.errors import RunError, UserError
from reptile.system.arrays import AnyArray, Float32Array
from reptile.system.files import get_cache_directory, get_cache_path, write_file
from reptile.system.process import suppress_native_output
from reptile.system.progress import report_phase

logger = logging.getLogger(__name__)

_CACHE_NAME = "encoder"
_CACHE_VERSION = 3  # of the graphs and the file layout; a new one invalidates the cached files
_MAX_CACHED_MODELS = 8  # besides the frozen blocks
_CHECKSUM_BYTES = 4  # each cached model is followed by its CRC-32
_FROZEN_FILE = f"frozen-{WEIGHTS_SHA256[:16]}-{_CACHE_VERSION}.tflite"

_frozen_runner_lock = threading.Lock()


class LiteRTRunner:
    """Runs a LiteRT model that has one input and one output.

    An interpreter is stateful, so each running thread takes its own from a pool, which grows to
    the largest number of concurrent threads.

    Attributes:
        model_content: The bytes of its .tflite file.
    """

    def __init__(self, model_content: bytes, thread_count: int = 1) -> None:
        """Create a runner. Interpreters are created when they are first needed.

        Args:
            model_content: The bytes of a .tflite file.
            thread_count: Number of threads among which a batch is divided.
        """
        self.model_content = model_content
        self._thread_count = thread_count
        self._idle_interpreters: SimpleQueue[Any] = SimpleQueue()

    def run_batch(self, inputs: AnyArray) -> Float32Array:
        """Run the model on each example.

        Args:
            inputs: Shape (examples, ...), with at least one example.

        Returns:
            The outputs, shape (examples, ...).
        """
        shard_count = min(self._thread_count, len(inputs))
        if shard_count == 1:
            return self._run_shard(inputs)
        with ThreadPoolExecutor(shard_count) as executor:
            outputs = executor.map(self._run_shard, np.array_split(inputs, shard_count))
            return np.concatenate(list(outputs))

    def _run_shard(self, inputs: AnyArray) -> Float32Array:
        try:
            interpreter = self._idle_interpreters.get_nowait()
        except Empty:
            interpreter = self._create_interpreter()
        [input_details] = interpreter.get_input_details()
        [output_details] = interpreter.get_output_details()
        outputs = []
        for example in inputs:
            interpreter.set_tensor(input_details["index"], example[None].astype(np.float32))
            interpreter.invoke()
            outputs.append(interpreter.get_tensor(output_details["index"]))
        self._idle_interpreters.put(interpreter)
        return np.concatenate(outputs)

    def _create_interpreter(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(model_content=self.model_content, num_threads=1)
        with suppress_native_output():  # LiteRT logs the creation of its delegate
            interpreter.allocate_tensors()
        return interpreter


class QuantizedBlockCache:
    """Runs the trainable blocks with any weights, caching their LiteRT models on disk."""

    def __init__(self, thread_count: int) -> None:
        """Create a cache whose batches are divided among `thread_count` threads."""
        self._thread_count = thread_count
        self._lock = threading.Lock()
        self._latest: tuple[Float32Array, LiteRTRunner] | None = None

    def run_blocks(
        self, weights: Float32Array, tokens: AnyArray, convert: Callable[[], bytes]
    ) -> Float32Array:
        """Compute embeddings from the frozen blocks' tokens.

        Args:
            weights: The trainable blocks' weights, as one vector. It identifies the model.
            tokens: Shape (examples, *TOKEN_SPEC.shape).
            convert: Returns the LiteRT model for `weights`. It is called only if the cached
                file is missing or corrupt.

        Returns:
            The embeddings, shape (examples, 2 * HIDDEN_SIZE).
        """
        return self._get_runner(weights, convert).run_batch(tokens)

    def _get_runner(self, weights: Float32Array, convert: Callable[[], bytes]) -> LiteRTRunner:
        with self._lock:
            if self._latest is not None:
                latest_weights, runner = self._latest
                if latest_weights is weights or np.array_equal(latest_weights, weights):
                    return runner
            runner = LiteRTRunner(_load_trainable_model(weights, convert), self._thread_count)
            self._latest = (weights, runner)
            return runner


def encode_photo(pixels: NDArray[np.uint8]) -> NDArray[np.float16]:
    """Run one photo through the frozen blocks.

    Args:
        pixels: Shape (IMAGE_SIZE, IMAGE_SIZE, 3).

    Returns:
        The tokens, of shape `TOKEN_SPEC.shape`.
    """
    return np.asarray(prepare_frozen_blocks().run_batch(pixels[None])[0], np.float16)


def prepare_frozen_blocks() -> LiteRTRunner:
    """Load the frozen blocks from the cache, building them if the file is missing or corrupt.

    Returns:
        The runner that this process shares.

    Raises:
        UserError: If they must be built, and the weights or a writable cache are unavailable.
        RunError: If their conversion fails.
    """
    with _frozen_runner_lock:
        return _load_frozen_runner(get_cache_path(_CACHE_NAME) / _FROZEN_FILE)


def install_frozen_blocks(fetch_model: Callable[[], bytes]) -> None:
    """Fill an empty cache from another machine, so that this one needs no download.

    Args:
        fetch_model: Returns the `model_content` of `prepare_frozen_blocks()` on that machine.
    """
    path = get_cache_path(_CACHE_NAME) / _FROZEN_FILE
    if not path.exists():
        _write_cached_model(path, fetch_model())


@lru_cache(maxsize=1)
def _load_frozen_runner(path: Path) -> LiteRTRunner:
    model_content = _read_cached_model(path)
    if model_content is None:
        get_cache_directory(_CACHE_NAME)  # fails before the slow conversion if it is read-only
        model_content = _convert_frozen_blocks()
        _write_cached_model(path, model_content)
    return LiteRTRunner(model_content)


def _convert_frozen_blocks() -> bytes:
    """Convert in a subprocess, because neither a build nor a driver may load TensorFlow."""
    fetch_weights_file()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as directory, report_phase("Preparing the encoder, once"):
        path = Path(directory, _FROZEN_FILE)
        command = [sys.executable, "-P", "-m", "reptile.backend.dinov2", str(path)]
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
        if process.returncode:
            raise RunError(f"Cannot convert the encoder to LiteRT: {process.stderr.strip()[-300:]}")
        return path.read_bytes()


def _load_trainable_model(weights: Float32Array, convert: Callable[[], bytes]) -> bytes:
    digest = hashlib.sha256(weights.data).hexdigest()[:32]
    path = get_cache_path(_CACHE_NAME) / f"trainable-{digest}-{_CACHE_VERSION}.tflite"
    model_content = _read_cached_model(path)
    if model_content is not None:
        with suppress(OSError):  # the cache may be read-only
            os.utime(path)
        return model_content
    model_content = convert()
    try:
        _write_cached_model(path, model_content)
    except UserError as error:  # only the next process's start-up time depends on the file
        logger.warning("The converted encoder is not cached. %s", error)
    else:
        _evict_least_recently_used(path.parent)
    return model_content


def _evict_least_recently_used(directory: Path) -> None:
    paths = [path for path in directory.glob("*.tflite") if path.name != _FROZEN_FILE]
    with suppress(OSError):  # another process may be evicting them too
        for path in sorted(paths, key=os.path.getmtime)[:-_MAX_CACHED_MODELS]:
            path.unlink()


def _read_cached_model(path: Path) -> bytes | None:
    """Return the model in a cache file, or None if the file is unreadable or corrupt."""
    try:
        file_content = path.read_bytes()
    except OSError:
        return None
    model_content = file_content[:-_CHECKSUM_BYTES]
    if file_content[-_CHECKSUM_BYTES:] != _compute_checksum(path, model_content):
        logger.warning("The cached model %s is corrupt; rebuilding it.", path)
        return None
    return model_content


def _write_cached_model(path: Path, model_content: bytes) -> None:
    write_file(path, model_content + _compute_checksum(path, model_content))


def _compute_checksum(path: Path, model_content: bytes) -> bytes:
    """Include the file name, so that a valid model for other weights fails the check too."""
    return zlib.crc32(model_content, zlib.crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES)
