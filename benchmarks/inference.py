"""The time of inference, evaluation and data access, through the command line and Python."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import (
    BenchmarkContext,
    Checkout,
    compute_ratios,
    print_comparison,
    print_result,
    time_call,
    time_command,
    time_python,
)
from benchmarks.synthetic import EXAMPLES_PER_CLASS, write_drawings
from reptile import EpisodeLoader
from tests.support.images import write_labeled_photos


class SupportSize(NamedTuple):
    """The shape of a support set."""

    class_count: int
    shots: int


SUPPORT_SIZES = [SupportSize(5, 3), SupportSize(200, 10)]
LINEAR_EPISODES = 2000
PROTOTYPE_EPISODES = 10_000
LOADER_EPISODES = 20_000
PREDICTION_CLASSES = 20
BULK_QUERIES_PER_CLASS = 500
OMNIGLOT_IMAGE_SIZE = 105


def measure_predict_startup(context: BenchmarkContext) -> None:
    """Time `predict` of one image with a saved drawing or photo classifier, in each checkout."""
    support_directories = {
        "drawing": write_drawings(context.allocate_path(), 3, range(3)),
        "photo": write_labeled_photos(context.allocate_path(), range(3), range(3)),
    }
    for kind, support_directory in support_directories.items():
        query = min(support_directory.glob("*/*"))
        variants = {}
        for name, checkout in context.checkouts.items():
            classifier_path = context.allocate_path(".h5")
            checkout.run_json("fit", support_directory, "--no-adapt", "-o", classifier_path)
            variants[name] = partial(_time_predict, checkout, query, classifier_path)
            variants[name]()  # warms the bytecode, encoder and page caches
        timings = context.alternate_variants(variants)
        for index, unit in enumerate(("s", "CPU-s")):
            times = {name: [timing[index] for timing in timings[name]] for name in timings}
            print_comparison(f"`predict` start-up, saved {kind} classifier ({unit})", times, unit)


def measure_evaluation(context: BenchmarkContext) -> None:
    """Time `evaluate` with a linear head, which fine-tunes each episode, and a prototype head."""
    store = str(context.store_path)

    def time_evaluate(recipe: str, episode_count: int) -> dict[str, list[float]]:
        result = context.train_without_evaluation(context.store_path, recipe, {"meta.steps": 20})
        model = result["model"]
        return _time_both_interfaces(
            context,
            ["evaluate", model, store, "--episodes", episode_count],
            f"reptile.evaluate({model!r}, {store!r}, episodes={episode_count})",
        )

    for interface, times in time_evaluate("paper-5way", LINEAR_EPISODES).items():
        name = f"{LINEAR_EPISODES:,} linear-head episodes with start-up, {interface}"
        print_result(name, [LINEAR_EPISODES / time for time in times], "episodes/s", minimum=40)
    for interface, times in time_evaluate("quick", PROTOTYPE_EPISODES).items():
        name = f"{PROTOTYPE_EPISODES:,} prototype episodes with start-up, {interface}"
        print_result(name, times, "s", maximum=15)


def measure_prediction(context: BenchmarkContext) -> None:
    """Time `predict --support` on one query for each class, and on many."""

    def write_images(indices: range) -> str:
        root = context.allocate_path()
        return str(write_drawings(root, PREDICTION_CLASSES, indices, OMNIGLOT_IMAGE_SIZE))

    support = write_images(range(1))

    def time_predict(query_indices: range) -> dict[str, list[float]]:
        queries = write_images(query_indices)
        classifier = f"reptile.Classifier().fit_folder({support!r})"
        return _time_both_interfaces(
            context,
            ["predict", queries, "--support", support],
            f"{classifier}.predict(glob.glob({queries + '/*/*'!r}))",
        )

    for interface, times in time_predict(range(1, 2)).items():
        name = f"Predict {PREDICTION_CLASSES} queries with start-up, {interface}"
        print_result(name, times, "s", maximum=6)
    query_count = PREDICTION_CLASSES * BULK_QUERIES_PER_CLASS
    for interface, times in time_predict(range(BULK_QUERIES_PER_CLASS)).items():
        name = f"Predict {query_count:,} queries with start-up, {interface}"
        print_result(name, [query_count / time for time in times], "queries/s", minimum=1000)


def measure_classifier_commands(context: BenchmarkContext) -> None:
    """Time `fit`, `check`, `predict` and `export` on small and large sets of drawings."""
    for class_count, shots in SUPPORT_SIZES:
        support = str(write_drawings(context.allocate_path(), class_count, range(shots)))
        queries = str(write_drawings(context.allocate_path(), class_count, range(shots, 2 * shots)))
        classifier_path = str(context.allocate_path(".h5"))
        export_path = str(context.allocate_path(".keras"))
        classifier = f"reptile.Classifier.load({classifier_path!r})"
        command_arguments = {
            "fit": [support, "-o", classifier_path, "--force"],
            "check": [support],
            "predict": [queries, "--classifier", classifier_path],
            "export": ["--classifier", classifier_path, "-o", export_path, "--force"],
        }
        statements = {
            "fit": f"reptile.Classifier().fit_folder({support!r}).save({classifier_path!r})",
            "check": f"reptile.check({support!r})",
            "predict": f"{classifier}.judge(glob.glob({queries + '/*/*'!r}))",
            "export": f"{classifier}.export({export_path!r}, force=True)",
        }
        for command, arguments in command_arguments.items():
            timings = _time_both_interfaces(context, [command, *arguments], statements[command])
            for interface, times in timings.items():
                name = f"`{command}`, {class_count}-way {shots}-shot, {interface}"
                print_result(name, times, "s")


def measure_episode_loader(context: BenchmarkContext) -> None:
    """Measure `EpisodeLoader`'s throughput, and its dependence on the number of classes."""

    def measure_rate(loader: EpisodeLoader) -> float:
        seconds, episode_count = time_call(sum, (1 for _ in loader))
        return episode_count / seconds

    def measure_feature_rate(class_count: int) -> float:
        features = np.ones((EXAMPLES_PER_CLASS * class_count, 64), np.float32)
        labels = np.arange(len(features)) % class_count
        return measure_rate(EpisodeLoader(features, labels, episodes=LOADER_EPISODES))

    rates = context.alternate_variants(
        {"few": partial(measure_feature_rate, 100), "many": partial(measure_feature_rate, 10_000)}
    )
    name = "`EpisodeLoader`, 100 classes of 64 features"
    print_result(name, rates["few"], "episodes/s", minimum=10_000)
    ratios = compute_ratios(rates["many"], rates["few"])
    print_result("`EpisodeLoader` throughput, 10,000 classes ÷ 100", ratios, "×", minimum=0.8)
    loader = EpisodeLoader.from_store(context.store_path, queries=14, episodes=LOADER_EPISODES)
    store_rates = context.repeat_measurement(partial(measure_rate, loader))
    print_result("`EpisodeLoader`, Omniglot's store", store_rates, "episodes/s", minimum=10_000)


def measure_file_commands(context: BenchmarkContext) -> None:
    """Time `build`, `--help` and `inspect`."""
    build_times = context.repeat_measurement(
        lambda: time_command("build", context.omniglot_directory, "-o", context.allocate_path())
    )
    print_result("`reptile build`, Omniglot's zip files", build_times, "s", maximum=8)
    for arguments in (["--help"], ["inspect", context.store_path]):
        times = [time_command(*arguments) for _ in range(7)]
        print_result(f"`reptile {arguments[0]}`", times, "s", maximum=0.5)


def _time_both_interfaces(
    context: BenchmarkContext, arguments: list[object], statement: str
) -> dict[str, list[float]]:
    return context.alternate_variants(
        {"command": partial(time_command, *arguments), "Python": partial(time_python, statement)}
    )


def _time_predict(checkout: Checkout, query: Path, classifier_path: Path) -> tuple[float, float]:
    """Return the wall-clock seconds and the CPU-seconds of one `predict` command."""
    start = os.times()
    seconds, _ = time_call(checkout.run_json, "predict", query, "--classifier", classifier_path)
    end = os.times()
    user_seconds = end.children_user - start.children_user
    system_seconds = end.children_system - start.children_system
    return seconds, user_seconds + system_seconds
