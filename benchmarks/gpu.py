"""Check and time the program that runs a meta-step's tasks on a GPU.

python -m benchmarks.gpu [--peer-python PYTHON]   in TensorFlow, on this machine's GPU
python -m benchmarks.gpu --export DIRECTORY       as StableHLO, for benchmarks/stablehlo_client.py
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from loky import ProcessPoolExecutor

from benchmarks.stablehlo_client import MIN_COSINES, compute_cosine, measure_median_ms
from reptile.algorithm.meta_optimizer import Parameters, WeightShapes, orthogonalize_kernels
from reptile.algorithm.reduction import compute_mean
from reptile.config import Recipe
from reptile.sampling.batches import InnerLoopBatches
from reptile.sampling.task_samplers import create_task_sampler
from reptile.system.log import suppress_messages
from reptile.system.process import get_cpu_count
from reptile.training.plan import make_plan
from tests.support.datasets import make_feature_dataset
from tests.support.images import write_labeled_photos

RECIPE_NAMES = ("quick", "pretrained", "features", "table", "paper-5way", "paper-20way")
PEER_SCRIPT = Path(__file__).with_name("peers") / "torch_gpu.py"
META_STEP = 100
# From zero moments, Adam would turn the rounding error of a zero gradient into a full step.
INITIAL_MOMENT = 1e-4


class Workload(NamedTuple):
    """One meta-step, and the summed weight delta that the CPU gives for it in float32."""

    recipe: Recipe
    input_shape: tuple[int, ...]
    parameters: Parameters
    tasks: list[InnerLoopBatches]
    expected_delta: np.ndarray


def create_workload(recipe_name: str) -> Workload:
    from reptile.backend.inner_loop import InnerLoop
    from reptile.backend.runtime import configure_devices

    configure_devices(get_cpu_count(), use_gpu=False)
    with tempfile.TemporaryDirectory() as directory, suppress_messages():
        plan = make_plan(create_source(recipe_name, Path(directory)), recipe_name)
    input_shape = plan.store.preprocessing.shape
    sampler = create_task_sampler(plan.store, plan.recipe)
    tasks = [sampler.sample_task(META_STEP, index) for index in range(plan.recipe.meta.batch_size)]
    inner_loop = InnerLoop(set_precision(plan.recipe, "float32"), input_shape)
    parameters = plan.create_initial_model(inner_loop.create_initial_parameters()).parameters
    parameters = parameters._replace(moments=parameters.moments + INITIAL_MOMENT)
    mean_delta, _ = compute_mean(inner_loop.compute_deltas(parameters, META_STEP, tasks))
    return Workload(plan.recipe, input_shape, parameters, tasks, len(tasks) * mean_delta.weights)


def create_source(recipe_name: str, directory: Path) -> object:
    if recipe_name == "pretrained":
        return write_labeled_photos(directory, labels=range(28), indices=range(4))
    return {"features": make_feature_dataset(), "table": "sines"}.get(recipe_name, "scribbles")


def set_precision(recipe: Recipe, precision: str) -> Recipe:
    return recipe.with_overrides({"network.precision": precision})


def list_precisions(recipe: Recipe) -> list[str]:
    return sorted({recipe.network.precision, "float32"})


def export_workload(recipe_name: str, directory: Path) -> None:
    """Write NAME.npz, and NAME.PRECISION.mlir for the recipe's precision and for float32."""
    workload = create_workload(recipe_name)
    from reptile.backend import network_builder
    from reptile.backend.runtime import tf
    from reptile.backend.vectorized_inner_loop import VectorizedInnerLoop, stack_tasks

    optimizer_step = np.asarray(META_STEP * workload.recipe.inner.steps, np.float32)
    arguments = (workload.parameters, optimizer_step, stack_tasks(workload.tasks))
    for precision in list_precisions(workload.recipe):
        with mock.patch.object(network_builder, "has_native_bfloat16", return_value=True):
            recipe = set_precision(workload.recipe, precision)
            inner_loop = VectorizedInnerLoop(recipe, workload.input_shape)
        with inner_loop.apply_precision():
            tensors = tf.nest.map_structure(tf.constant, arguments)
            get_ir = inner_loop.compiled_delta.experimental_get_compiler_ir(*tensors)
            (directory / f"{recipe_name}.{precision}.mlir").write_text(get_ir(stage="stablehlo"))
    if workload.recipe.meta.orthogonal:
        export_orthogonalization(workload, inner_loop.weight_shapes, directory / recipe_name)
    # The program has no arguments of size 0.
    inputs = [array for array in tf.nest.flatten(arguments) if array.size]
    np.savez_compressed(
        directory / f"{recipe_name}.npz", *inputs, expected_delta=workload.expected_delta
    )


def export_orthogonalization(workload: Workload, weight_shapes: WeightShapes, stem: Path) -> None:
    """Write the program of the meta-update's orthogonalization, which a GPU worker runs too."""
    from reptile.backend.orthogonalization import DeviceOrthogonalizer
    from reptile.backend.runtime import disable_tf32, tf

    direction = workload.expected_delta
    target_rms = workload.recipe.meta.orthogonal
    function = DeviceOrthogonalizer(weight_shapes).compiled_function
    with disable_tf32():
        get_ir = function.experimental_get_compiler_ir(tf.constant(direction), target_rms)
        Path(f"{stem}-update.float32.mlir").write_text(get_ir(stage="stablehlo"))
    expected_delta = orthogonalize_kernels(direction, target_rms, weight_shapes)
    np.savez_compressed(f"{stem}-update.npz", direction, expected_delta=expected_delta)


def measure_on_gpu(workload: Workload, precision: str) -> tuple[float, float]:
    """Return the cosine with the CPU's delta, and a step's milliseconds, transfers included."""
    from reptile.backend.runtime import configure_devices
    from reptile.backend.vectorized_inner_loop import create_inner_loop

    configure_devices(get_cpu_count(), use_gpu=True)
    inner_loop = create_inner_loop(set_precision(workload.recipe, precision), workload.input_shape)

    def run_step() -> np.ndarray:
        partial_sums = inner_loop.compute_deltas(workload.parameters, META_STEP, workload.tasks)
        return sum(partial_sum.delta.weights for partial_sum in partial_sums)

    return compute_cosine(run_step(), workload.expected_delta), measure_median_ms(run_step)


def run_in_new_process(function, *arguments):
    """TensorFlow fixes its devices at the first operation, so each device needs a process."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def compare_with_peer(recipe_names: list[str], peer_python: str | None) -> None:
    peer_results = {}
    if peer_python:
        peer_results = json.loads(subprocess.check_output([peer_python, PEER_SCRIPT]))
    for recipe_name in recipe_names:
        workload = run_in_new_process(create_workload, recipe_name)
        for precision in list_precisions(workload.recipe):
            cosine, step_ms = run_in_new_process(measure_on_gpu, workload, precision)
            print(f"{recipe_name}, {precision}: {step_ms:.2f} ms, cosine {cosine:.5f}")
            assert cosine >= MIN_COSINES[precision], "The GPU's delta differs from the CPU's."
        if recipe_name in peer_results:
            print(f"{recipe_name}, PyTorch: {peer_results[recipe_name]}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--export", type=Path, metavar="DIRECTORY", help="Write StableHLO there")
    parser.add_argument("--peer-python", help="A Python that has PyTorch with CUDA")
    parser.add_argument("--only", nargs="+", choices=RECIPE_NAMES, default=RECIPE_NAMES)
    arguments = parser.parse_args()
    if not arguments.export:
        compare_with_peer(arguments.only, arguments.peer_python)
        return
    arguments.export.mkdir(parents=True, exist_ok=True)
    for recipe_name in arguments.only:
        export_workload(recipe_name, arguments.export)


if __name__ == "__main__":
    main()
