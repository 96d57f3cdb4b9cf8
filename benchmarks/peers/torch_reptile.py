"""Time a meta-step of batched Reptile in PyTorch, in the paper's Omniglot setting.

The inputs are ready in memory and nothing is sampled, which biases the comparison in PyTorch's
favor. Prints one JSON object; `best_ms` is the fastest configuration.

    python -m venv .peer && .peer/bin/pip install torch==2.16.0 numpy
    .peer/bin/python torch_reptile.py paper-5way
"""

import argparse
import json
import os
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


class Workload(NamedTuple):
    """The inner loop of a recipe."""

    ways: int
    batch_size: int
    inner_steps: int


WORKLOADS = {"paper-5way": Workload(5, 10, 5), "paper-20way": Workload(20, 20, 10)}
META_BATCH_SIZE = 5
WARMUP_STEPS = 3


def make_meta_step(
    model: nn.Module, tasks: Sequence[Sequence[Any]], compute_loss: Callable[[Any], torch.Tensor]
) -> Callable[[], None]:
    """Create a function that runs one meta-step.

    Args:
        model: The network, whose trainable parameters are updated in place.
        tasks: For each task, the batch of each inner step.
        compute_loss: Returns the loss of `model` on one batch.

    Returns:
        The function.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, lr=1e-3, betas=(0.0, 0.999), fused=True)

    def run_meta_step() -> None:
        initial_weights = [weight.detach().clone() for weight in weights]
        weight_sums = [torch.zeros_like(weight) for weight in weights]
        for batches in tasks:
            for batch in batches:
                optimizer.zero_grad()
                compute_loss(batch).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(weight_sums, weights)
                torch._foreach_copy_(weights, initial_weights)
        with torch.no_grad():
            torch._foreach_lerp_(weights, torch._foreach_div(weight_sums, len(tasks)), 0.5)

    return run_meta_step


def measure_median_ms(run_step: Callable[[], None], repeat_count: int) -> float:
    """Return the median milliseconds of `repeat_count` calls of `run_step`, after a warm-up."""
    times = timeit.repeat(run_step, number=1, repeat=WARMUP_STEPS + repeat_count)
    return round(1000 * statistics.median(times[WARMUP_STEPS:]), 1)


def make_paper_step(workload: Workload, *, use_compile: bool) -> Callable[[], None]:
    """Create the meta-step of the paper's network, optionally with `torch.compile`."""
    layers: list[nn.Module] = []
    for input_channels in (1, 64, 64, 64):
        layers += [
            nn.Conv2d(input_channels, 64, 3, stride=2, padding=1),
            nn.BatchNorm2d(64, track_running_stats=False),
            nn.ReLU(),
        ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, workload.ways))
    model = model.to(memory_format=torch.channels_last)
    forward = torch.compile(model) if use_compile else model

    def make_batch() -> tuple[torch.Tensor, torch.Tensor]:
        images = torch.rand(workload.batch_size, 1, 28, 28)
        return images, torch.randint(workload.ways, (workload.batch_size,))

    def compute_loss(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(forward(images), labels)

    tasks = [[make_batch() for _ in range(workload.inner_steps)] for _ in range(META_BATCH_SIZE)]
    return make_meta_step(model, tasks, compute_loss)


def main() -> None:
    """Time eager and compiled execution, on one thread and on all cores."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=30, help="number of timed meta-steps")
    parser.add_argument("--eager-only", action="store_true", help="skip torch.compile")
    arguments = parser.parse_args()

    times = {}
    for mode in ("eager",) if arguments.eager_only else ("eager", "compiled"):
        for thread_count in sorted({1, os.cpu_count() or 1}):
            torch.set_num_threads(thread_count)
            torch.compiler.reset()
            step = make_paper_step(WORKLOADS[arguments.workload], use_compile=mode == "compiled")
            times[f"{mode}_{thread_count}_threads_ms"] = measure_median_ms(step, arguments.repeats)
    print(json.dumps({"workload": arguments.workload, **times, "best_ms": min(times.values())}))


if __name__ == "__main__":
    main()
