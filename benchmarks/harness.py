"""Subprocess timing, checkouts to compare, and the results table that benchmarks share."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from tests.support.commands import REPTILE_EXECUTABLE, to_set_options

REPOSITORY_ROOT = Path(__file__).parents[1]
PEER_DIRECTORY = Path(__file__).with_name("peers")
NO_EVALUATION = {"evaluation.episodes": 2, "evaluation.validations": 0}
MAX_SLOWDOWN = 1.05  # "no slower than the baseline", allowing for timing noise

type Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Checkout:
    """A source tree of this project, with a private cache directory."""

    root: Path
    cache_directory: Path

    def run_json(self, *arguments: object) -> Any:
        """Run a `reptile` command with `--json` from this source tree, and parse its output.

        Another checkout runs in its own `.venv` if it has one, otherwise in this interpreter.
        """
        interpreter = self.root / ".venv/bin/python"
        if self.root == REPOSITORY_ROOT or not interpreter.exists():
            interpreter = Path(sys.executable)
        # PYTHONPATH makes Ray's workers import this tree too, not the installed one.
        variables = {"REPTILE_CACHE": str(self.cache_directory), "PYTHONPATH": str(self.root)}
        variables["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has cached bytecode
        command = [interpreter, "-m", "pipeline", *arguments, "--json"]
        return json.loads(run_command(*command, cwd=self.root, env=os.environ | variables))


@dataclass
class BenchmarkContext:
    """The options and temporary files of one `python -m benchmarks` run.

    Attributes:
        temporary_directory: Holds all generated inputs and outputs.
        omniglot_directory: Holds Omniglot's two zip files.
        round_count: Number of repetitions of each measurement.
        peer_python: An interpreter with PyTorch, or None to skip the peers.
        baseline_root: Another checkout to time beside this one, or None.
    """

    temporary_directory: Path
    omniglot_directory: Path
    round_count: int
    peer_python: Path | None = None
    baseline_root: Path | None = None
    _path_indices: Iterator[int] = field(default_factory=count, init=False)

    @cached_property
    def store_path(self) -> Path:
        """Omniglot's store, built on first use."""
        path = self.allocate_path(".h5")
        run_command(REPTILE_EXECUTABLE, "build", self.omniglot_directory, "-o", path)
        return path

    @cached_property
    def checkouts(self) -> dict[str, Checkout]:
        """The checkouts to time, by name: "current", and "baseline" if there is one."""
        roots = {"current": REPOSITORY_ROOT, "baseline": self.baseline_root}
        return {name: Checkout(root, self.allocate_path()) for name, root in roots.items() if root}

    def allocate_path(self, suffix: str = "") -> Path:
        """Return an unused path in the temporary directory."""
        return self.temporary_directory / f"output{next(self._path_indices)}{suffix}"

    def make_train_command(self, data: Path, recipe: str, settings: Settings) -> list[object]:
        """Return a `reptile train --json` command with a new run directory."""
        options = ["--recipe", recipe, "--out", self.allocate_path(), *to_set_options(settings)]
        return [REPTILE_EXECUTABLE, "train", data, *options, "--json"]

    def train_without_evaluation(
        self, data: Path, recipe: str, settings: Settings
    ) -> dict[str, Any]:
        """Train with no validation and minimal scoring, and return the JSON result."""
        command = self.make_train_command(data, recipe, {**NO_EVALUATION, **settings})
        return json.loads(run_command(*command))

    def repeat_measurement[T](self, measure: Callable[[], T]) -> list[T]:
        """Return the result of `measure` in each round."""
        return [measure() for _ in range(self.round_count)]

    def alternate_variants[T](self, variants: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Measure each variant once a round, and return the results by variant name.

        The order is reversed every round, so that drift in machine speed affects all equally.
        """
        results: dict[str, list[T]] = {name: [] for name in variants}
        names = list(variants)
        for _ in range(self.round_count):
            for name in names:
                results[name].append(variants[name]())
            names.reverse()
        return results


def create_parser(
    module: str, description: str, section_names: Iterable[str]
) -> argparse.ArgumentParser:
    """Create the argument parser of `python -m module`, with `--only` to select sections."""
    parser = argparse.ArgumentParser(f"python -m {module}", description=description)
    names = list(section_names)
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, help="sections to run (default: all)"
    )
    return parser


def parse_path(text: str) -> Path:
    """Make a path absolute. Links are kept, because a virtual environment's Python is one."""
    return Path(text).absolute()


def run_command(*command: object, **subprocess_options: Any) -> str:
    """Run `command` and return its standard output. If it fails, exit with its standard error."""
    arguments = list(map(str, command))
    process = subprocess.run(arguments, capture_output=True, text=True, **subprocess_options)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with status {process.returncode}:\n{process.stderr}")
    return process.stdout


def run_reptile_json(*arguments: object) -> Any:
    """Run the installed `reptile` command with `--json`, and parse its output."""
    return json.loads(run_command(REPTILE_EXECUTABLE, *arguments, "--json"))


def run_peer(interpreter: Path, script: str, *arguments: object) -> dict[str, Any]:
    """Run a script in `peers/` with `interpreter`, and parse its JSON output."""
    return json.loads(run_command(interpreter, PEER_DIRECTORY / script, *arguments))


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[float, T]:
    """Return the wall-clock seconds of `function(*arguments)`, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def time_command(*arguments: object) -> float:
    """Return the wall-clock seconds of the installed `reptile` command."""
    seconds, _ = time_call(run_command, REPTILE_EXECUTABLE, *arguments)
    return seconds


def time_python(statement: str) -> float:
    """Return the wall-clock seconds of `statement` in a new process, lazy imports included."""
    lines = [
        "import glob, time, reptile",
        "start_time = time.perf_counter()",
        statement,
        "print(time.perf_counter() - start_time)",
    ]
    return float(run_command(sys.executable, "-c", "\n".join(lines)))


def compute_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divide two measurements round by round."""
    pairs = zip(numerators, denominators, strict=True)
    return [numerator / denominator for numerator, denominator in pairs]


def format_number(value: float) -> str:
    """Format `value` with 3 significant digits, or as an integer from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_results_header() -> None:
    """Start the table whose rows `print_result` prints."""
    print_header("Benchmark", "Median", "Range", "Target")


def print_result(
    name: str,
    values: Sequence[float],
    unit: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
) -> None:
    """Print the median and range of a measurement, and whether the median meets its target.

    Args:
        name: What was measured.
        values: The measurement in each round.
        unit: The unit of `values`.
        minimum: The lowest acceptable median, if any.
        maximum: The highest acceptable median, if any.
    """
    median = statistics.median(values)
    target = ""
    if minimum is not None:
        target = f"≥ {minimum:,g}: {'met' if median >= minimum else 'MISSED'}"
    elif maximum is not None:
        target = f"≤ {maximum:,g}: {'met' if median <= maximum else 'MISSED'}"
    value_range = f"{format_number(min(values))} to {format_number(max(values))}"
    print_row(name, f"{format_number(median)} {unit}", value_range, target)


def print_comparison(name: str, times: Mapping[str, Sequence[float]], unit: str) -> None:
    """Print the current checkout's `times` and, if there is a baseline, its times and the ratio."""
    print_result(name, times["current"], unit)
    if "baseline" in times:
        print_result(f"{name}, baseline", times["baseline"], unit)
        ratios = compute_ratios(times["current"], times["baseline"])
        print_result(f"{name}, current ÷ baseline", ratios, "×", maximum=MAX_SLOWDOWN)
