"""Choosing between the CPU and a GPU. Without an NVIDIA device, TensorFlow is not imported."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Literal

from reptile.errors import UserError

logger = logging.getLogger(__name__)

type Device = Literal["cpu", "gpu"]

_WSL_DRIVER_PATH = Path("/usr/lib/wsl/lib/libcuda.so.1")  # WSL has no /dev/nvidia0


def has_nvidia_device() -> bool:
    """Return whether this process may use an NVIDIA GPU, without loading any library."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*")) or _WSL_DRIVER_PATH.exists()


def validate_device(device: str) -> None:
    """Raise `UserError` unless `device` is "auto", "cpu" or "gpu"."""
    if device not in ("auto", "cpu", "gpu"):
        raise UserError(f"--device must be auto, cpu or gpu; got {device!r}.")


def resolve_device(requested_device: str) -> Device:
    """Choose the device on which this process runs networks.

    Args:
        requested_device: "cpu", "gpu", or "auto" for a GPU if there is a usable one. With "auto",
            an unusable GPU is reported with the reason.

    Returns:
        The device.

    Raises:
        UserError: If "gpu" is requested and there is no usable GPU.
    """
    if requested_device == "cpu":
        return "cpu"
    if not has_nvidia_device():
        reason = "This process has no NVIDIA GPU."
    elif not (reason := _diagnose_device()):
        return "gpu"
    elif requested_device == "auto":
        logger.warning("Running on the CPU. %s", reason)
    if requested_device == "gpu":
        raise UserError(f"--device gpu is unavailable. {reason} Use --device cpu.")
    return "cpu"


@cache
def _diagnose_device() -> str:
    from reptile.backend import runtime

    if error_message := runtime.diagnose_gpu():
        return error_message
    return "" if runtime.is_gpu_visible() else "This process has hidden the GPU from TensorFlow."
