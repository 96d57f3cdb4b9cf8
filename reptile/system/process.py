"""Process-wide state: CPUs, the environment, standard streams, signals and the allocator."""

import ctypes
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2

# Two threads that redirected a descriptor at once could each restore the other's null device.
_redirection_lock = threading.RLock()
_is_tuning_enabled = False


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and any container quota allow."""
    from loky import cpu_count

    return int(cpu_count())


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], thread_count: int
) -> list[R]:
    """Apply `function` to at least one item, on up to `thread_count` threads, keeping the order.

    The first item runs alone, so that a function which compiles on first use does so once.
    """
    first_result = function(items[0])
    with ThreadPoolExecutor(thread_count) as executor:
        return [first_result, *executor.map(function, items[1:])]


def is_inside_ray_job() -> bool:
    """Return whether Ray's Jobs API started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment `variables` within the block, and restore their values afterwards."""
    original_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def suppress_native_output(*, include_stdout: bool = False) -> Iterator[None]:
    """Discard standard error, and optionally standard output, at the file descriptor.

    Native libraries write there before any log level can apply.
    """
    descriptors = [_STDERR_DESCRIPTOR]
    if include_stdout:
        descriptors.append(_STDOUT_DESCRIPTOR)
    with _redirection_lock:
        saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in descriptors}
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            with Path(os.devnull).open("wb") as null_device:
                for descriptor in descriptors:
                    os.dup2(null_device.fileno(), descriptor)
            yield
        finally:
            sys.stdout.flush()
            for descriptor, original in saved_descriptors.items():
                os.dup2(original, descriptor)
                os.close(original)


@contextmanager
def treat_sigterm_as_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that one code path saves and cleans up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    original_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, original_handler)


def enable_process_tuning() -> None:
    """Declare that this process runs only reptile, which may then tune global state."""
    global _is_tuning_enabled
    _is_tuning_enabled = True
    # A prefetching thread would otherwise hold the GIL for 5 ms, as long as a GPU's whole step.
    sys.setswitchinterval(1e-4)
    if _HAS_GLIBC:
        # Keep freed blocks: page-faulting them in again would slow every step.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)


def is_process_tuning_enabled() -> bool:
    """Return whether `enable_process_tuning` has been called."""
    return _is_tuning_enabled


def release_freed_memory() -> None:
    """Return the allocator's free blocks to the operating system."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def block_optional_imports(*module_names: str) -> Iterator[None]:
    """Speed up imports in the block by hiding `module_names` and pausing garbage collection.

    Does nothing unless process tuning is enabled.
    """
    if not _is_tuning_enabled:
        yield
        return
    blocked_names = [name for name in module_names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_names))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        for name in blocked_names:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
