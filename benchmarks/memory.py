"""Memory use over a long run, against the size of the store, and on very large query sets."""

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import NO_EVALUATION, BenchmarkContext, Settings, print_result, time_call
from benchmarks.synthetic import write_drawings, write_noise_images
from tests.support.cluster import find_worker_actors
from tests.support.commands import REPTILE_EXECUTABLE


class MemoryTrace(NamedTuple):
    """Memory use in MB, shape (samples,)."""

    resident: np.ndarray
    private: np.ndarray  # resident and not shared, so without a memory-mapped store


SAMPLING_INTERVAL_SECONDS = 0.1
MAX_WORKER_MEGABYTES = 1000
MAX_PREDICT_MEGABYTES = 2000
SHORT_RUN = NO_EVALUATION | {"meta.steps": 1000}
LONG_RUN_STEPS = 20_000
SMALL_NETWORK = {"network.widths": [8, 16]}
STORE_IMAGE_COUNTS = (2000, 20_000)
STORE_IMAGE_SIZE = 84
DRAWING_CLASS_COUNT = 5000
DRAWING_QUERY_COUNT = 100_000
PHOTO_QUERY_COUNT = 10_000
PHOTO_SIZE = (4032, 3024)


def measure_training_memory(context: BenchmarkContext) -> None:
    """Measure a worker's memory by recipe, over a long run, and by store size with the build's."""

    def trace_worker(store_path: Path, recipe: str, settings: Settings) -> MemoryTrace:
        command = context.make_train_command(store_path, recipe, settings)
        return _trace_memory(command, _find_largest_worker)

    flash = trace_worker(context.store_path, "flash", {})
    paper = trace_worker(context.store_path, "paper-5way", SHORT_RUN)
    for name, megabytes in {
        "peak resident, `flash`": flash.resident.max(),
        "median resident, `paper-5way`": np.median(paper.resident),
        "peak resident, `paper-5way`": paper.resident.max(),
        "peak private, `paper-5way`": paper.private.max(),
    }.items():
        print_result(f"Worker, {name}", [megabytes], "MB", maximum=MAX_WORKER_MEGABYTES)

    settings = NO_EVALUATION | SMALL_NETWORK | {"meta.steps": LONG_RUN_STEPS, "task.ways": 2}
    fifths = np.array_split(trace_worker(context.store_path, "quick", settings).private, 5)
    growth = np.median(fifths[-1]) / np.median(fifths[1])  # the first fifth includes start-up
    name = f"Worker, private, end ÷ start of {LONG_RUN_STEPS:,} steps"
    print_result(name, [growth], "×", maximum=1.05)

    settings = SHORT_RUN | SMALL_NETWORK | {"task.ways": 4, "task.shots": 2}
    for image_count in STORE_IMAGE_COUNTS:
        source = write_noise_images(context.allocate_path(".npz"), image_count, STORE_IMAGE_SIZE)
        store_path = context.allocate_path(".h5")
        options = ["-o", store_path, f"--size={STORE_IMAGE_SIZE}", "--color"]
        build = _trace_memory([REPTILE_EXECUTABLE, "build", source, *options], lambda main: [main])
        worker = trace_worker(store_path, "photos", settings)
        size = f"{source.stat().st_size / 1e6:.0f} MB of pixels"
        print_result(f"Build, peak private, {size}", [build.private.max()], "MB")
        print_result(f"Worker, median private, {size}", [np.median(worker.private)], "MB")


def measure_prediction_memory(context: BenchmarkContext) -> None:
    """Measure `predict`'s memory with many classes and queries, and with large photos."""
    drawings = write_drawings(context.allocate_path(), DRAWING_CLASS_COUNT, range(2))
    name = f"{DRAWING_QUERY_COUNT:,} queries among {DRAWING_CLASS_COUNT:,} classes"
    _measure_predict(name, drawings, context.allocate_path(), DRAWING_QUERY_COUNT)

    photos = context.allocate_path()
    for index in range(6):
        class_directory = photos / str(index % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        coarse_pixels = np.random.default_rng(index).integers(0, 256, (90, 120, 3), np.uint8)
        Image.fromarray(coarse_pixels).resize(PHOTO_SIZE).save(class_directory / f"{index}.jpg")
    name = f"{PHOTO_QUERY_COUNT:,} photos of {np.prod(PHOTO_SIZE) / 1e6:.0f} megapixels"
    _measure_predict(name, photos, context.allocate_path(), PHOTO_QUERY_COUNT)


def _measure_predict(
    name: str, support_directory: Path, query_directory: Path, query_count: int
) -> None:
    # Hard links save disk space, and each one is still decoded.
    examples = sorted(support_directory.glob("*/*"))
    query_directory.mkdir()
    for index in range(query_count):
        example = examples[index % len(examples)]
        (query_directory / f"{index}{example.suffix}").hardlink_to(example)
    command = [REPTILE_EXECUTABLE, "predict", query_directory, "--support", support_directory]
    seconds, trace = time_call(_trace_memory, [*command, "--json"], _find_process_tree)
    peak = [trace.resident.max()]
    print_result(f"{name}, peak resident, all processes", peak, "MB", maximum=MAX_PREDICT_MEGABYTES)
    print_result(f"{name}, end to end", [seconds], "s")


def _find_process_tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _find_largest_worker(driver: psutil.Process) -> list[psutil.Process]:
    """Return the worker with the most resident memory, or no process before workers start."""
    workers = find_worker_actors([driver.pid])
    return sorted(workers, key=lambda worker: worker.memory_info().rss)[-1:]


def _trace_memory(
    command: Sequence[object], select_processes: Callable[[psutil.Process], list[psutil.Process]]
) -> MemoryTrace:
    """Run `command`, sampling the total memory of the processes that are selected from it."""
    arguments = list(map(str, command))
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error):  # a process may exit while it is sampled
            usages = [selected.memory_info() for selected in select_processes(process)]
            resident_bytes = sum(usage.rss for usage in usages)
            shared_bytes = sum(usage.shared for usage in usages)
            if resident_bytes:
                samples.append((resident_bytes, resident_bytes - shared_bytes))
        time.sleep(SAMPLING_INTERVAL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with status {process.returncode}.")
    return MemoryTrace(*np.transpose(samples) / 1e6)
