"""Accuracy, open-set rejection and speed of the installed command on real support sets."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.datasets import ARCHIVES, Datasets, Task, get_link_name
from benchmarks.harness import (
    compute_ratios,
    create_parser,
    parse_path,
    print_header,
    print_result,
    print_results_header,
    print_row,
    run_peer,
    run_reptile_json,
    time_call,
    time_command,
)
from reptile.evaluation.intervals import compute_wilson_interval

DATASET_NAMES = ("grocery", "signs", "maths")
OPEN_SET_COLUMNS = ("Dataset", "Known accepted", "Unknown rejected", "Expected calibration error")
UNKNOWN_QUERY_FRACTION = 0.2  # the calibration error weights the queries to this mix
CALIBRATION_BINS = 10
ONE_SHOT_TASKS = 10
SPEED_ROUNDS = 3
SMALL_SUPPORT_CLASSES = {
    "similar": ("Golden-Delicious", "Granny-Smith", "Pink-Lady"),
    "distinct": ("Banana", "Leek", "Lime"),
}

type Predictions = list[dict[str, Any]]


@dataclass(frozen=True)
class ExampleBenchmarks:
    """The sections of this benchmark.

    Attributes:
        datasets: The extracted data.
        dataset_names: The datasets to score.
        seed_count: Number of support sets to sample from each.
        check_options: Extra options for `reptile check`.
        peer_python: An interpreter with PyTorch and transformers, or None to skip the peer.
    """

    datasets: Datasets
    dataset_names: Sequence[str]
    seed_count: int
    check_options: Sequence[str]
    peer_python: Path | None

    def measure_accuracy(self) -> None:
        """Print the 5-shot accuracy with and without fine-tuning, as the mean and range."""
        print_header("Dataset", "Queries", "Fine-tuned, %", "`fit`, s", "Not fine-tuned, %")
        for name in self.dataset_names:
            accuracies = []
            fit_times = []
            frozen_accuracies = []
            for seed in range(self.seed_count):
                support, queries = self._write_task(self.datasets.sample_task(name, seed))
                classifier_path = support.with_suffix(".h5")
                fit_times.append(time_command("fit", support, "-o", classifier_path))
                is_correct = _predict_correctness(queries, "--classifier", classifier_path)
                accuracies.append(100 * is_correct.mean())
                is_frozen_correct = _predict_correctness(
                    queries, "--support", support, "--no-adapt"
                )
                frozen_accuracies.append(100 * is_frozen_correct.mean())
            low, high = compute_wilson_interval(int(is_correct.sum()), len(is_correct))
            cells = map(_format_mean_and_range, (accuracies, fit_times, frozen_accuracies))
            print_row(name, f"{len(is_correct):,}, ±{100 * (high - low) / 2:.1f}", *cells)

    def measure_frozen_accuracy(self) -> None:
        """Print the accuracy of the published encoder, here and in the peer, for seed 0."""
        print_header("Dataset", "reptile", "PyTorch")
        for name in sorted(set(self.dataset_names) - {"maths"}):
            support, queries = self._write_task(self.datasets.sample_task(name, 0))
            options = ["--support", support, "--no-adapt", "--model=dinov2-small"]
            accuracy = _predict_correctness(queries, *options).mean()
            peer_accuracy = ""
            if self.peer_python:
                peer_accuracy = f"{self._run_photo_peer(support, queries)['accuracy']:.1%}"
            print_row(name, f"{accuracy:.1%}", peer_accuracy)

    def measure_open_set(self) -> None:
        """Print the rejection rates when half of the classes have 5 support examples each."""
        print_header(*OPEN_SET_COLUMNS)
        for name, subsets in self._list_subsets(self.seed_count).items():
            tasks = [
                self.datasets.sample_task(subset, seed).select_known_classes(seed)
                for seed, subset in enumerate(subsets)
            ]
            self._print_open_set_row(name, tasks)

    def measure_one_shot_open_set(self) -> None:
        """Print the rejection rates when 3 classes have one support example each."""
        print_header(*OPEN_SET_COLUMNS)
        for name, subsets in self._list_subsets(ONE_SHOT_TASKS).items():
            tasks = []
            for seed, subset in enumerate(subsets[:ONE_SHOT_TASKS]):
                task = self.datasets.sample_task(subset, seed, shots=1)
                tasks.append(task.select_known_classes(seed, 3).subsample_unknown_queries())
            self._print_open_set_row(f"{name}, 3-way 1-shot", tasks)

    def measure_check(self) -> None:
        """Mislabel one example of each support set, and print its rank among `check`'s suspects."""
        print_header("Dataset", "Seed", "Estimated accuracy", "Rank of the label error", "Time")
        for name in sorted(set(self.dataset_names) - {"grocery"}):
            for seed in range(self.seed_count):
                support = self.datasets.sample_task(name, seed).support
                rng = np.random.default_rng(seed)
                true_label, wrong_label = rng.choice(sorted(support), 2, replace=False)
                mislabeled_path = support[true_label].pop()
                support[wrong_label].append(mislabeled_path)
                directory = self.datasets.write_class_directories(support)
                seconds, result = time_call(
                    run_reptile_json, "check", directory, *self.check_options
                )
                suspects = [Path(suspect["path"]).name for suspect in result["suspects"]]
                link_name = get_link_name(mislabeled_path)
                rank = suspects.index(link_name) + 1 if link_name in suspects else "not found"
                estimate = f"{result['accuracy']:.1%} ± {result['ci95']:.1%}"
                print_row(name, seed, estimate, rank, f"{seconds:.0f} s")

    def measure_speed(self) -> None:
        """Print the throughput on photos against the peer, and the latency of small tasks."""
        print_results_header()
        task = self.datasets.sample_task("grocery", 0)
        support, queries = self._write_task(task)
        query_count = sum(map(len, task.queries.values()))
        classifier_path = support.with_suffix(".h5")
        run_reptile_json("fit", support, "-o", classifier_path)
        rates = []
        peer_rates = []
        for _ in range(SPEED_ROUNDS):
            seconds = time_command("predict", queries, "--classifier", classifier_path)
            rates.append(query_count / seconds)
            if self.peer_python:
                peer_rates.append(self._run_photo_peer(support, queries)["queries_per_second"])
        print_result("`predict --classifier`, end to end", rates, "queries/s")
        if self.peer_python:
            print_result("PyTorch, without start-up", peer_rates, "queries/s")
            print_result("reptile ÷ PyTorch", compute_ratios(rates, peer_rates), "×", minimum=2)

        for description, labels in SMALL_SUPPORT_CLASSES.items():
            classes = {label: task.support[label] for label in labels}
            directory = self.datasets.write_class_directories(classes)
            arguments = ["predict", task.queries[labels[0]][0], "--support", directory]
            times = [time_command(*arguments) for _ in range(SPEED_ROUNDS)]
            print_result(f"3-way 5-shot, {description} classes, one query", times, "s", maximum=10)

    def _list_subsets(self, repeat_count: int) -> dict[str, list[str]]:
        """Return, for each table row, the dataset to sample each of its tasks from."""
        subsets = {name: [name] * repeat_count for name in self.dataset_names}
        return {"omniglot": self.datasets.list_alphabets(), **subsets}

    def _write_task(self, task: Task) -> tuple[Path, Path]:
        support = self.datasets.write_class_directories(task.support)
        return support, self.datasets.write_class_directories(task.queries)

    def _run_photo_peer(self, support: Path, queries: Path) -> dict[str, Any]:
        return run_peer(self.peer_python, "torch_photos.py", support, queries)

    def _print_open_set_row(self, name: str, tasks: Sequence[Task]) -> None:
        predictions = []
        known_flags = []
        for task in tasks:
            support, queries = self._write_task(task)
            for prediction in run_reptile_json("predict", queries, "--support", support):
                predictions.append(prediction)
                known_flags.append(_get_true_label(prediction) in task.support)
        is_known = np.array(known_flags)
        is_match = np.array([prediction["match"] for prediction in predictions])
        outcomes = (is_match[is_known], ~is_match[~is_known])
        rates = [f"{outcome.mean():.1%} of {len(outcome):,}" for outcome in outcomes]
        print_row(name, *rates, f"{_compute_calibration_error(predictions, is_known):.3f}")


def _compute_calibration_error(predictions: Predictions, is_known: np.ndarray) -> float:
    probabilities = np.array([prediction["probability"] for prediction in predictions])
    known_weight = (1 - UNKNOWN_QUERY_FRACTION) / is_known.sum()
    unknown_weight = UNKNOWN_QUERY_FRACTION / (~is_known).sum()
    weights = np.where(is_known, known_weight, unknown_weight)
    bin_indices = np.minimum(CALIBRATION_BINS * probabilities, CALIBRATION_BINS - 1).astype(int)
    errors = probabilities - _compute_correctness(predictions)
    return np.abs(np.bincount(bin_indices, weights * errors)).sum()


def _get_true_label(prediction: dict[str, Any]) -> str:
    return Path(prediction["path"]).parent.name


def _compute_correctness(predictions: Predictions) -> np.ndarray:
    return np.array([row["label"] == _get_true_label(row) for row in predictions])


def _predict_correctness(queries: Path, *options: object) -> np.ndarray:
    return _compute_correctness(run_reptile_json("predict", queries, *options))


def _format_mean_and_range(values: Sequence[float]) -> str:
    return f"{np.mean(values):.1f} ({min(values):.1f}-{max(values):.1f})"


SECTIONS = {
    "accuracy": ExampleBenchmarks.measure_accuracy,
    "frozen": ExampleBenchmarks.measure_frozen_accuracy,
    "open_set": ExampleBenchmarks.measure_open_set,
    "one_shot": ExampleBenchmarks.measure_one_shot_open_set,
    "check": ExampleBenchmarks.measure_check,
    "speed": ExampleBenchmarks.measure_speed,
}


def main() -> None:
    """Run the selected sections, each of which prints a table."""
    parser = create_parser("benchmarks.examples", __doc__, SECTIONS)
    parser.add_argument("data", type=Path, help=f"directory with {', '.join(ARCHIVES)}")
    parser.add_argument("--sets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--draws", type=int, default=3, help="support sets sampled per dataset")
    parser.add_argument("--check-options", nargs="*", default=[], help="passed to `reptile check`")
    parser.add_argument(
        "--peer-python", type=parse_path, help="an interpreter with PyTorch and transformers"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmarks = ExampleBenchmarks(
            datasets=Datasets(arguments.data, Path(temporary_directory)),
            dataset_names=arguments.sets,
            seed_count=arguments.draws,
            check_options=arguments.check_options,
            peer_python=arguments.peer_python,
        )
        for name in arguments.only:
            SECTIONS[name](benchmarks)


if __name__ == "__main__":
    main()
