"""Ablate `quick`: change one setting, train for equal CPU time, and score on validation."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import reptile
from benchmarks.harness import Settings, print_header, print_row
from reptile.algorithm.meta_optimizer import MetaState
from reptile.algorithm.meta_step import run_meta_step
from reptile.sampling.task_samplers import create_task_sampler
from reptile.system.log import suppress_messages
from reptile.system.process import enable_process_tuning
from reptile.training.plan import TrainingPlan, make_plan

EPISODE_COUNT = 1000
FINE_TUNING_EPISODE_COUNT = 100
NO_WARPS = {f"augment.{key}": 0 for key in ("shift", "affine", "elastic", "class_warp", "contrast")}
LINEAR_HEAD = {
    "network.head": "linear",
    "task": {"ways": 20, "shots": 10},
    "inner": {"rate": 0.0005, "steps": 10, "batch_size": 20},
    "evaluation": {"inner_steps": 50, "batch_size": 10, "views": 1},
}
ABLATIONS = {
    "No change": {},
    "Another seed": {"seed": 1},
    "One inner step": {"inner.steps": 1},
    "Four inner steps": {"inner.steps": 4},
    "First-order MAML": {"meta.first_order_maml": True},
    "Trainable stem": {"network": {"stem": "strided", "widths": [32, 64, 192]}},
    "No cropping": {"data.crop": False},
    "Tutorial backbone": {"network": {"backbone": "tutorial", "widths": [64] * 4}},
    "Linear head, with the paper's inner loop": LINEAR_HEAD,
    "No warps": NO_WARPS,
    "No mirrored classes": {"augment.mirrored_classes": False},
    "No grouped tasks": {"task.grouped": 0},
    "No orthogonalization": {"meta.orthogonal": 0},
    "No orthogonalization or momentum": {"meta.orthogonal": 0, "meta.momentum": 0},
    "No test-time augmentation": {"evaluation.views": 1},
}


def train_for_duration(plan: TrainingPlan, cpu_seconds: float) -> reptile.Model:
    """Train `plan` in this process until it has used `cpu_seconds`, and return the model."""
    from reptile.backend.executor import LocalExecutor
    from reptile.backend.inner_loop import InnerLoop

    config = plan.recipe.meta
    inner_loop = InnerLoop(plan.recipe, plan.store.preprocessing.shape)
    task_sampler = create_task_sampler(plan.store, plan.recipe)
    executor = LocalExecutor(inner_loop, task_sampler, config.batch_size)
    state = MetaState.create(inner_loop.create_initial_parameters(), config)
    executor.compute_deltas(state)  # compiles the inner loop outside the timed region
    start_time = time.process_time()
    while (elapsed_seconds := time.process_time() - start_time) < cpu_seconds:
        # The rate decays with time, since the number of steps is not known in advance.
        rate = config.rate * (1 - elapsed_seconds / cpu_seconds)
        step_config = config.model_copy(update={"rate": rate, "final_rate": rate})
        state, _ = run_meta_step(state, executor, step_config)
    return replace(plan.create_initial_model(state.parameters), step=state.step)


def run_ablation(name: str, recipe: str, settings: Settings, arguments: argparse.Namespace) -> None:
    """Train and score one variant, and print its row."""
    with suppress_messages():
        plan = make_plan(arguments.omniglot, recipe, settings)
    model = train_for_duration(plan, arguments.seconds)
    episodes = FINE_TUNING_EPISODE_COUNT if plan.recipe.evaluation.inner_steps else EPISODE_COUNT
    score = reptile.evaluate(
        model, plan.store, ways=20, episodes=episodes, split="validation", quiet=True
    )
    print_row(name, f"{model.step:,}", f"{100 * score.accuracy:.1f} ± {100 * score.ci95:.1f}")


def main() -> None:
    """Print one row for each ablation, and one for the paper's recipe."""
    parser = argparse.ArgumentParser("python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("omniglot", type=Path, help="directory with Omniglot's two zip files")
    parser.add_argument("--seconds", type=float, default=60, help="CPU-seconds for each row")
    arguments = parser.parse_args()

    enable_process_tuning()  # before TensorFlow is imported
    from reptile.backend.runtime import configure_devices

    configure_devices(1, use_gpu=False)
    print_header("Variant", "Meta-steps", "20-way 1-shot")
    for name, settings in ABLATIONS.items():
        run_ablation(name, "quick", settings, arguments)
    run_ablation("`paper-20way`", "paper-20way", {}, arguments)


if __name__ == "__main__":
    main()
