"""Time the tasks of a meta-step in PyTorch on a GPU, in four ways.

Tasks run one after another or under `torch.func.vmap`, and eagerly or in a CUDA graph. The inputs
are already on the device and are not augmented, which favors the peer. Prints one JSON object;
each workload's `best_ms` is the figure to beat.

    python torch_gpu.py
"""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

BETA_2 = 0.999
LEARNING_RATE = 1e-3


class Workload(NamedTuple):
    build_network: Callable[[], nn.Module]
    compute_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    input_shape: tuple[int, ...]  # (steps, tasks, batch, ...)
    uses_bfloat16: bool


def create_batch_norm(width: int) -> nn.Module:
    return nn.BatchNorm2d(width, track_running_stats=False)


class ResidualStage(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        first_conv = nn.Conv2d(input_width, width, 3, padding=1, bias=False)
        second_conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.shrink = nn.Sequential(
            nn.ReLU(), first_conv, nn.MaxPool2d(2), create_batch_norm(width)
        )
        self.residual = nn.Sequential(nn.ReLU(), second_conv, create_batch_norm(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.shrink(x)
        return x + self.residual(x)


class TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.Linear(384, 3 * 384)
        self.output = nn.Linear(384, 384)
        self.mlp = nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projections = self.projections(functional.rms_norm(x, (384,)))
        query, key, value = projections.unflatten(-1, (18, 64)).transpose(1, 2).chunk(3, 1)
        attended = torch.softmax(query @ key.mT / 8, -1) @ value
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(functional.rms_norm(x, (384,)))


class TokenPooling(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x[:, 0], x[:, 1:].mean(1)], 1)


def build_quick_network() -> nn.Module:
    stem = nn.Conv2d(1, 16, 6, 2, bias=False).requires_grad_(requires_grad=False)
    return nn.Sequential(stem, ResidualStage(16, 64), ResidualStage(64, 192), nn.Flatten())


def build_encoder_network() -> nn.Module:
    return nn.Sequential(*(TransformerBlock() for _ in range(3)), nn.LayerNorm(384), TokenPooling())


def build_paper_network(way_count: int) -> nn.Module:
    layers = []
    for input_width in (1, 64, 64, 64):
        conv = nn.Conv2d(input_width, 64, 3, stride=2, padding=1, bias=False)
        layers += [conv, create_batch_norm(64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, way_count))


def compute_prototypical_loss(embeddings: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    first, second = functional.normalize(embeddings).chunk(2)
    return functional.cross_entropy(13 * first @ second.T, labels[: len(first)])


WORKLOADS = {
    "quick": Workload(
        build_quick_network, compute_prototypical_loss, (2, 8, 128, 1, 28, 28), uses_bfloat16=True
    ),
    "pretrained": Workload(
        build_encoder_network, compute_prototypical_loss, (2, 8, 32, 65, 384), uses_bfloat16=True
    ),
    "paper-5way": Workload(
        partial(build_paper_network, 5),
        functional.cross_entropy,
        (5, 5, 10, 1, 28, 28),
        uses_bfloat16=False,
    ),
    "paper-20way": Workload(
        partial(build_paper_network, 20),
        functional.cross_entropy,
        (10, 5, 20, 1, 28, 28),
        uses_bfloat16=False,
    ),
}


def create_meta_step(workload: Workload, *, vectorize: bool) -> Callable[[], object]:
    network = workload.build_network().cuda().to(memory_format=torch.channels_last)
    initial = {name: w.detach() for name, w in network.named_parameters() if w.requires_grad}
    dtype = torch.bfloat16 if workload.uses_bfloat16 else torch.float32
    network.to(dtype)  # for its frozen weights; `initial` stays float32
    inputs = torch.rand(workload.input_shape, device="cuda", dtype=dtype)
    labels = torch.randint(5, workload.input_shape[:3], device="cuda")
    task_count = inputs.shape[1]
    optimizer_steps = [torch.ones((), device="cuda") for _ in initial]

    def compute_loss(weights: dict, batch: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        weights = {name: weight.to(dtype) for name, weight in weights.items()}
        outputs = functional_call(network, weights, (batch,))
        return workload.compute_loss(outputs.float(), labels)

    def compute_gradients(weights: dict, batch: torch.Tensor, labels: torch.Tensor) -> list:
        if vectorize:
            return list(vmap(grad(compute_loss))(weights, batch, labels).values())
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        return torch.autograd.grad(compute_loss(leaves, batch, labels), list(leaves.values()))

    def adapt_weights(weights: dict, batches: torch.Tensor, batch_labels: torch.Tensor) -> list:
        values = list(weights.values())
        first_moments = [torch.zeros_like(value) for value in values]
        second_moments = [torch.zeros_like(value) for value in values]
        for batch, labels in zip(batches, batch_labels, strict=True):
            gradients = compute_gradients(weights, batch, labels)
            # The fused optimizer needs each gradient in its weight's memory layout.
            gradients = [
                g if g.stride() == value.stride() else torch.empty_like(value).copy_(g)
                for g, value in zip(gradients, values, strict=True)
            ]
            state = (values, gradients, first_moments, second_moments, [], optimizer_steps)
            torch._fused_adam_(
                *state,
                lr=LEARNING_RATE,
                beta1=0.0,
                beta2=BETA_2,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        return values

    def run_vectorized() -> list:
        replicas = {name: w.expand(task_count, *w.shape).clone() for name, w in initial.items()}
        return [weight.sum(0) for weight in adapt_weights(replicas, inputs, labels)]

    def run_sequential() -> list:
        sums = [torch.zeros_like(weight) for weight in initial.values()]
        for task_index in range(task_count):
            weights = {name: weight.clone() for name, weight in initial.items()}
            adapted = adapt_weights(weights, inputs[:, task_index], labels[:, task_index])
            torch._foreach_add_(sums, adapted)
        return sums

    return run_vectorized if vectorize else run_sequential


def capture_cuda_graph(run_step: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    return graph.replay


def measure_median_ms(run_step: Callable[[], object]) -> float:
    durations = []
    for _ in range(25):
        start_time = time.perf_counter()
        run_step()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return round(1000 * statistics.median(durations[5:]), 3)


def measure_workload(workload: Workload) -> dict[str, float]:
    results = {}
    for name, vectorize in (("sequential", False), ("vmap", True)):
        run_step = create_meta_step(workload, vectorize=vectorize)
        results[f"{name}_eager_ms"] = measure_median_ms(run_step)
        results[f"{name}_cuda_graph_ms"] = measure_median_ms(capture_cuda_graph(run_step))
    return results | {"best_ms": min(results.values())}


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # as reptile computes float32
    print(json.dumps({name: measure_workload(workload) for name, workload in WORKLOADS.items()}))
