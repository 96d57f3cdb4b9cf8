"""Imports TensorFlow quietly, and configures its devices and threads."""

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from reptile.errors import UserError
from reptile.system.process import (
    block_optional_imports,
    is_process_tuning_enabled,
    suppress_native_output,
)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Otherwise any process that predicts would reserve all of a GPU's memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# TensorFlow enables oneDNN only on the newest x86 processors, but it speeds up the others too.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Keras imports these if they are installed, which takes a third of its start-up time.
_OPTIONAL_MODULES = ("matplotlib", "pandas", "scipy", "sklearn", "tensorboard")
with suppress_native_output(), block_optional_imports(*_OPTIONAL_MODULES):
    import keras
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python import xla

__all__ = [
    "configure_devices",
    "diagnose_gpu",
    "disable_tf32",
    "has_native_bfloat16",
    "is_gpu_visible",
    "keras",
    "tf",
    "use_device",
    "xla",
]

if keras.backend.backend() != "tensorflow":
    raise UserError(
        f"The Keras backend is {keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow."
    )
if is_process_tuning_enabled():
    tf.get_logger().setLevel("ERROR")

_is_placed_on_cpu = ContextVar("is_placed_on_cpu", default=False)
_tf32_lock = threading.Lock()
_tf32_settings: list[bool] = []  # the setting before each `disable_tf32` that is in progress


def configure_devices(thread_count: int, *, use_gpu: bool) -> None:
    """Configure a worker process, before its first TensorFlow operation.

    Args:
        thread_count: Number of threads for each operation.
        use_gpu: Whether to run on the GPU that Ray assigned, or to hide all GPUs.

    Raises:
        UserError: If `use_gpu` is true, and TensorFlow cannot use the GPU.
    """
    tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if not use_gpu:
        tf.config.set_visible_devices([], "GPU")
    elif error_message := diagnose_gpu():
        raise UserError(f"{error_message} To train on CPUs, use --set cluster.device=cpu.")


def diagnose_gpu() -> str:
    """Return why TensorFlow cannot use this process's GPU, or an empty string if it can."""
    if not tf.config.list_physical_devices("GPU"):
        return 'TensorFlow cannot use the GPU: it needs an NVIDIA GPU, and pip install ".[gpu]".'
    try:  # a GPU is listed even if this build has no kernels for it, or cuDNN is missing
        with tf.device("GPU:0"):
            _run_probe().numpy()
            tf.function(_run_probe, jit_compile=True, autograph=False)().numpy()
    except tf.errors.OpError as error:
        reason = error.message.strip().splitlines()[-1][:200]
        return f"TensorFlow cannot run on the GPU: {reason}."
    return ""


def _run_probe() -> tf.Tensor:
    """Run a convolution and a product, which need cuDNN and cuBLAS."""
    images = tf.nn.conv2d(tf.ones((2, 8, 8, 4)), tf.ones((3, 3, 4, 4)), 1, "SAME")
    matrix = tf.reshape(images, (16, 32))
    return tf.matmul(matrix, matrix, transpose_b=True)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 products in full within the block. Recent GPUs round them by default.

    The setting is global, so the program's own is restored when the last thread leaves.
    """
    with _tf32_lock:
        _tf32_settings.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(enabled=False)
    try:
        yield
    finally:
        with _tf32_lock:
            tf.config.experimental.enable_tensor_float_32_execution(_tf32_settings.pop())


@contextmanager
def use_device(device: str) -> Iterator[None]:
    """With `device` "cpu", keep this thread's operations off any GPU within the block.

    Unlike hiding the GPU, this does not affect the rest of the user's program.
    """
    if device == "cpu" and is_gpu_visible():
        with tf.device("CPU:0"), _is_placed_on_cpu.set(True):
            yield
    else:
        yield


def is_gpu_visible() -> bool:
    """Return whether TensorFlow places this thread's operations on a GPU."""
    return not _is_placed_on_cpu.get() and bool(tf.config.get_visible_devices("GPU"))


def has_native_bfloat16() -> bool:
    """Return whether the device multiplies bfloat16 in hardware. Emulation is slower than fp32."""
    if not _is_placed_on_cpu.get() and (gpus := tf.config.get_visible_devices("GPU")):
        details = tf.config.experimental.get_device_details(gpus[0])
        return bool(details.get("compute_capability", (0, 0)) >= (8, 0))
    cpu_info = Path("/proc/cpuinfo")
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return uses_onednn and cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
