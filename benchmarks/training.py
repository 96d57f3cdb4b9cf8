"""Training time: complete runs, and meta-steps against a baseline checkout, PyTorch and Keras."""

import json
import statistics
import sys
import timeit
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import reptile
from benchmarks.harness import (
    NO_EVALUATION,
    BenchmarkContext,
    Checkout,
    Settings,
    compute_ratios,
    print_comparison,
    print_result,
    run_command,
    run_peer,
    time_call,
)
from benchmarks.synthetic import make_noise_features, write_noise_images
from tests.support.commands import to_set_options


class PeerWorkload(NamedTuple):
    """A recipe's meta-step, and the script in `peers/` that does the same work."""

    step_count: int
    flop_per_step: int
    peer_command: tuple[str, ...]


class Workload(NamedTuple):
    """A short training run."""

    store_path: Path
    recipe: str
    step_count: int
    settings: Settings


SHORT_RUN_STEPS = 20
TEST_EPISODES = 10_000
TEST_PROTOCOLS = {
    "5-way 1-shot": {"ways": 5, "shots": 1},
    "5-way 5-shot": {"ways": 5, "shots": 5},
    "20-way 1-shot": {"ways": 20, "shots": 1},
    "20-way 5-shot": {"ways": 20, "shots": 5},
    "20-way 1-shot within an alphabet": {"ways": 20, "shots": 1, "within_group": True},
}
PAPER_ACCURACIES = (0.9539, 0.9890, 0.8814, 0.9665)  # for the first four protocols
OMNIGLOT_IMAGE_COUNT = 32_460
GEMM_SIZE = 2048
KERAS_BASELINE_COMMAND = (sys.executable, "-m", "benchmarks.keras_baseline")

# Operations per image, forward and backward, without the gradients that training does not need.
# They assume direct convolution, so Winograd convolution can exceed 100% of peak GEMM.
PAPER_FLOP = 2 * 9 * 64 * (2 * 14**2 + 3 * 64 * (7**2 + 4**2 + 2**2))
QUICK_FLOP = 12**2 * 16 * (2 * 36 + 4 * 9 * 64) + 6 * 9 * (64 * 256 * 6**2 + 192**2 * 3**2)
PEER_WORKLOADS = {
    "quick": PeerWorkload(30, 2048 * QUICK_FLOP, ("torch_quick.py",)),
    "paper-5way": PeerWorkload(300, 250 * PAPER_FLOP, ("torch_reptile.py", "paper-5way")),
    "paper-20way": PeerWorkload(100, 1000 * PAPER_FLOP, ("torch_reptile.py", "paper-20way")),
}


def measure_default_step(context: BenchmarkContext) -> None:
    """Time the default recipe's meta-step in a short run of each checkout."""
    options = to_set_options(NO_EVALUATION | {"meta.steps": SHORT_RUN_STEPS})

    def measure_step_ms(checkout: Checkout) -> float:
        arguments = [context.omniglot_directory, "--out", context.allocate_path(), *options]
        return checkout.run_json("train", *arguments)["median_step_ms"]

    variants = {
        name: partial(measure_step_ms, checkout) for name, checkout in context.checkouts.items()
    }
    print_comparison("Default recipe's meta-step", context.alternate_variants(variants), "ms")


def measure_default_run(context: BenchmarkContext) -> None:
    """Time the default `train` command with its build, and score each round's model."""
    results = _time_complete_runs(context, "Default `train`", include_build=True)
    for seed, result in enumerate(results):
        for name, protocol in TEST_PROTOCOLS.items():
            score = reptile.evaluate(
                result["model"], context.store_path, episodes=TEST_EPISODES, quiet=True, **protocol
            )
            description = f"Seed {seed}, {name}: {score.accuracy:.2%} ± {score.ci95:.2%}"
            print_result(description, [100 * score.accuracy], "%")


def measure_flash_run(context: BenchmarkContext) -> None:
    """Time `flash` from a store, and check that it outperforms the paper's accuracies."""
    for result in _time_complete_runs(context, "`flash`", "--recipe=flash", include_build=False):
        for score, paper_accuracy in zip(result["held_out"], PAPER_ACCURACIES, strict=True):
            if score["accuracy"] - score["ci95"] <= paper_accuracy:
                raise SystemExit(f"flash does not outperform the paper's {paper_accuracy}: {score}")


def compare_step_with_pytorch(context: BenchmarkContext) -> None:
    """Time a meta-step against PyTorch, and against the machine's peak float32 GEMM."""
    matrix = np.ones((GEMM_SIZE, GEMM_SIZE), np.float32)
    gemm_seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=9))
    peak_flops = 2 * GEMM_SIZE**3 / gemm_seconds
    print_result("Peak float32 GEMM, all cores", [peak_flops / 1e9], "GFLOP/s")

    def measure_peer_ms(workload: PeerWorkload) -> float:
        return run_peer(context.peer_python, *workload.peer_command)["best_ms"]

    for recipe, workload in PEER_WORKLOADS.items():
        settings = {"meta.steps": workload.step_count}
        variants = {"reptile": partial(_measure_step_ms, context, recipe, settings)}
        if context.peer_python:
            variants["PyTorch"] = partial(measure_peer_ms, workload)
        times = context.alternate_variants(variants)
        for name, values in times.items():
            print_result(f"`{recipe}` meta-step, {name}", values, "ms")
        if context.peer_python:
            speedups = compute_ratios(times["PyTorch"], times["reptile"])
            print_result(f"`{recipe}` meta-step, PyTorch ÷ reptile", speedups, "×")
        peak_ms = 1000 * workload.flop_per_step / peak_flops
        percentages = [100 * peak_ms / step_ms for step_ms in times["reptile"]]
        print_result(f"`{recipe}` throughput, of peak float32 GEMM", percentages, "%")


def measure_short_run(context: BenchmarkContext) -> None:
    """Time 100 steps of `paper-20way`, with start-up and evaluation."""

    def measure_seconds() -> float:
        command = context.make_train_command(context.store_path, "paper-20way", {"meta.steps": 100})
        seconds, _ = time_call(run_command, *command)
        return seconds

    times = context.repeat_measurement(measure_seconds)
    print_result("`paper-20way --steps 100`, end to end", times, "s", maximum=90)


def measure_worker_scaling(context: BenchmarkContext) -> None:
    """Measure the speedup of two workers over one."""

    def measure_step_ms(worker_count: int) -> float:
        settings = {"meta.steps": SHORT_RUN_STEPS, "cluster.workers": worker_count}
        return _measure_step_ms(context, "quick", settings)

    times = context.alternate_variants(
        {"one": partial(measure_step_ms, 1), "two": partial(measure_step_ms, 2)}
    )
    speedups = compute_ratios(times["one"], times["two"])
    print_result("`quick`, speedup of 2 workers over 1", speedups, "×", minimum=1.8)


def compare_other_workloads_with_keras(context: BenchmarkContext) -> None:
    """Time workloads that no optimization targets against a plain Keras training loop."""
    for name, workload in _create_other_workloads(context).items():
        settings = {**workload.settings, "meta.steps": workload.step_count}
        reptile_times = []
        keras_times = []
        for _ in range(context.round_count):
            result = context.train_without_evaluation(
                workload.store_path, workload.recipe, settings
            )
            reptile_times.append(result["median_step_ms"])
            keras_times.append(float(run_command(*KERAS_BASELINE_COMMAND, result["model"])))
        description = f"{name}, Keras loop ÷ reptile's {statistics.median(reptile_times):.1f} ms"
        print_result(description, compute_ratios(keras_times, reptile_times), "×", minimum=1)


def _create_other_workloads(context: BenchmarkContext) -> dict[str, Workload]:
    def build_store(source: Any, **options: Any) -> Path:
        return reptile.build(source, context.allocate_path(".h5"), quiet=True, **options).path

    def build_noise_store(image_count: int, size: int, channel_count: int, **options: Any) -> Path:
        source = write_noise_images(context.allocate_path(".npz"), image_count, size, channel_count)
        return build_store(source, size=size, **options)

    omniglot = context.store_path
    large_store = build_noise_store(10 * OMNIGLOT_IMAGE_COUNT, 28, 1, kind="photo")
    custom_backbone = json.loads(run_command(*KERAS_BASELINE_COMMAND))
    return {
        "Color, 32 pixels": Workload(build_noise_store(2000, 32, 3, color=True), "photos", 20, {}),
        "Color, 84 pixels": Workload(build_noise_store(2000, 84, 3, color=True), "photos", 6, {}),
        "Custom backbone": Workload(omniglot, "quick", 20, custom_backbone),
        "MLP": Workload(build_store(make_noise_features(4000, 64)), "features", 200, {}),
        "Meta-batch 1": Workload(omniglot, "quick", 30, {"meta.batch_size": 1}),
        "Meta-batch 32": Workload(omniglot, "quick", 9, {"meta.batch_size": 32}),
        "10× Omniglot's size": Workload(large_store, "quick", 20, {}),
        "Float32": Workload(omniglot, "quick", 20, {"network.precision": "float32"}),
    }


def _measure_step_ms(context: BenchmarkContext, recipe: str, settings: Settings) -> float:
    return context.train_without_evaluation(context.store_path, recipe, settings)["median_step_ms"]


def _time_complete_runs(
    context: BenchmarkContext, name: str, *options: str, include_build: bool
) -> list[dict[str, Any]]:
    """Time `train` in each checkout with a new seed each round; return the current's results."""

    def time_run(root: Path, seeds: Iterator[int]) -> tuple[float, dict[str, Any]]:
        checkout = Checkout(root, cache_directory=context.allocate_path())  # an empty cache
        data = context.omniglot_directory
        if not include_build:  # each builds its own store, since the formats may differ
            data = context.allocate_path(".h5")
            checkout.run_json("build", context.omniglot_directory, "-o", data)
        run_options = [*options, f"--seed={next(seeds)}", "--out", context.allocate_path()]
        return time_call(checkout.run_json, "train", data, *run_options)

    runs = context.alternate_variants(
        {key: partial(time_run, value.root, count()) for key, value in context.checkouts.items()}
    )
    print_comparison(name, {key: [seconds for seconds, _ in runs[key]] for key in runs}, "s")
    return [result for _, result in runs["current"]]
