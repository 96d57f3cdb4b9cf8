"""Check and time the programs that `benchmarks.gpu --export` wrote. Needs only JAX and NumPy.

python benchmarks/stablehlo_client.py DIRECTORY

A program takes the arrays `arr_0`, `arr_1`, ... of its .npz file. Its first result is the weight
delta, summed over the tasks. Prints one JSON object for each program.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# With the CPU's float32 delta, by `network.precision`.
MIN_COSINES = {"float32": 0.999, "auto": 0.95}
WARMUP_COUNT = 10
REPEAT_COUNT = 50


def compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    return float(first @ second / np.linalg.norm(first) / np.linalg.norm(second))


def measure_median_ms(run_step: Callable[[], object]) -> float:
    durations = []
    for _ in range(WARMUP_COUNT + REPEAT_COUNT):
        start_time = time.perf_counter()
        run_step()
        durations.append(time.perf_counter() - start_time)
    return round(1000 * statistics.median(durations[WARMUP_COUNT:]), 3)


def measure_program(program_path: Path) -> dict[str, object]:
    import jax
    import jax.extend

    recipe_name, precision = program_path.name.split(".")[:2]
    arrays = dict(np.load(program_path.with_name(f"{recipe_name}.npz")))
    expected_delta = arrays.pop("expected_delta")
    host_inputs = [arrays[f"arr_{index}"] for index in range(len(arrays))]
    client = jax.extend.backend.get_backend()
    options = jax.extend.backend.get_compile_options(1, 1)
    start_time = time.perf_counter()
    program = client.compile_and_load(program_path.read_text(), client.devices()[:1], options)
    compile_seconds = time.perf_counter() - start_time
    device_inputs = jax.device_put(host_inputs)

    def run_on_device() -> object:
        return jax.block_until_ready(program.execute(device_inputs))

    def run_with_transfers() -> list[np.ndarray]:
        return jax.device_get(program.execute(jax.device_put(host_inputs)))

    return {
        "recipe": recipe_name,
        "precision": precision,
        "device": client.devices()[0].device_kind,
        "cosine": round(compute_cosine(run_with_transfers()[0], expected_delta), 6),
        "compile_seconds": round(compile_seconds, 1),
        "device_ms": measure_median_ms(run_on_device),
        "with_transfers_ms": measure_median_ms(run_with_transfers),
    }


def main(directory: Path) -> None:
    has_mismatch = False
    for program_path in sorted(directory.glob("*.mlir")):
        result = measure_program(program_path)
        print(json.dumps(result), flush=True)
        has_mismatch |= not result["cosine"] >= MIN_COSINES[result["precision"]]
    sys.exit("A delta differs from the CPU's." if has_mismatch else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
