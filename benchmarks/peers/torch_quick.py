"""Time a meta-step of the `quick` recipe in PyTorch: 8 tasks of 2 inner steps on 128 images.

Sampling, warps and orthogonalization are omitted, which biases the comparison in PyTorch's favor.
Prints one JSON object; `best_ms` is the fastest configuration. Needs torch_reptile.py beside it.

    python -m venv .peer && .peer/bin/pip install torch==2.16.0 numpy
    .peer/bin/python torch_quick.py
"""

import json
from collections.abc import Callable

import torch
from torch import nn
from torch_reptile import make_meta_step, measure_median_ms

META_BATCH_SIZE = 8
INNER_STEPS = 2
WAYS = 64
LOGIT_SCALE = 13
TIMED_STEPS = 6


class ResidualStage(nn.Module):
    """A convolution that halves the resolution, followed by a residual convolution."""

    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.downsample = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(output_channels),
        )
        self.residual = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(output_channels, output_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(output_channels),
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Apply the stage to `inputs`, shape (batch, channels, height, width)."""
        features = self.downsample(inputs)
        return features + self.residual(features)


def make_quick_step(*, use_bfloat16: bool, use_compile: bool) -> Callable[[], None]:
    """Create the meta-step, optionally with bfloat16 autocast and `torch.compile`."""
    stem = nn.Conv2d(1, 16, 6, 2, bias=False).requires_grad_(requires_grad=False)
    model = nn.Sequential(stem, ResidualStage(16, 64), ResidualStage(64, 192), nn.Flatten())
    model = model.to(memory_format=torch.channels_last)
    forward = torch.compile(model) if use_compile else model
    labels = torch.arange(WAYS)

    def compute_loss(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            embeddings = forward(images)
        queries, prototypes = nn.functional.normalize(embeddings.float()).chunk(2)
        return nn.functional.cross_entropy(LOGIT_SCALE * queries @ prototypes.T, labels)

    tasks = torch.rand(META_BATCH_SIZE, INNER_STEPS, 2 * WAYS, 1, 28, 28)
    return make_meta_step(model, tasks, compute_loss)


def main() -> None:
    """Time eager and compiled execution, in float32 and, if it is supported, in bfloat16."""
    dtypes = ["float32"]
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        dtypes.append("bfloat16")
    times = {}
    for mode in ("eager", "compiled"):
        for dtype in dtypes:
            step = make_quick_step(use_bfloat16=dtype == "bfloat16", use_compile=mode == "compiled")
            times[f"{mode}_{dtype}_ms"] = measure_median_ms(step, TIMED_STEPS)
    print(json.dumps({**times, "best_ms": min(times.values())}))


if __name__ == "__main__":
    main()
