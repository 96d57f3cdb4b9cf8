"""Measure costs at the usual input size and at 10 times it. Exit with status 1 if a bound fails.

Costs are CPU-seconds of this process or bytes, so other load on the machine affects them little.
"""

import argparse
import faulthandler
import io
import math
import os
import statistics
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import reptile
from benchmarks.harness import create_parser, format_number, parse_path, print_header, print_row
from benchmarks.synthetic import make_noise_features, write_csv, write_drawings
from reptile.data.preprocessors import create_preprocessor
from reptile.data.sources.file_listing import list_files
from reptile.system.log import suppress_messages
from reptile.training.plan import make_plan
from tests.support.images import encode_image
from tests.support.page_images import draw_symbol

SCALE = 10
MAX_LINEAR_RATIO = 15  # at 10× the size, a linear cost grows 10× and a quadratic one 100×
MAX_EQUAL_RATIO = 1.2  # "no more than", allowing for timing noise
SECTION_TIMEOUT_SECONDS = 600  # turns a hang into a failure
DRAWING_SIZE = (1200, 900)
DRAWING_COUNT = 12
MAX_DRAWING_SECONDS = 0.05
COLUMN_COUNT = 60
TASK_COUNT = 1000
TASK_ID_LENGTHS = (50, 10_000)
MAX_STORE_TO_TABLE_RATIO = 10
LINKED_DIRECTORY_COUNT = 3
MAX_WALK_SECONDS = 0.1
CHECK_EXAMPLE_COUNT = 20_000
CHECK_FEATURE_COUNT = 16
CHECK_COPY_COUNT = 5  # of each example, so that merging duplicates is measured too


@dataclass(frozen=True)
class Growth:
    """One cost at two input sizes, with its bounds.

    Attributes:
        name: What was measured, at which two sizes.
        unit: The unit of `costs`.
        costs: The cost at the first size and at the second.
        max_ratio: Upper bound on the second cost divided by the first.
        max_costs: Upper bound on each cost.
    """

    name: str
    unit: str
    costs: Sequence[float]
    max_ratio: float = math.inf
    max_costs: tuple[float, float] = (math.inf, math.inf)

    @property
    def ratio(self) -> float:
        """The second cost divided by the first, or NaN if the first is 0."""
        return self.costs[1] / self.costs[0] if self.costs[0] else math.nan

    @property
    def is_within_bounds(self) -> bool:
        """Whether no bound is exceeded."""
        return not (self.ratio > self.max_ratio or np.greater(self.costs, self.max_costs).any())

    def format_cells(self) -> list[str]:
        """Return the cells of this measurement's table row."""
        limits = zip(("first", "second", "ratio"), (*self.max_costs, self.max_ratio), strict=True)
        bounds = [f"{name} ≤ {format_number(limit)}" for name, limit in limits if limit < math.inf]
        costs = [f"{format_number(cost)} {self.unit}" for cost in self.costs]
        ratio = "" if math.isnan(self.ratio) else format_number(self.ratio)
        verdict = "met" if self.is_within_bounds else "FAILED"
        return [self.name, *costs, ratio, f"{', '.join(bounds)}: {verdict}"]


def measure_cpu_seconds(calls: Sequence[Callable[[], object]], round_count: int) -> list[float]:
    """Return the minimum CPU-seconds of each of `calls` over `round_count` alternating rounds."""
    best_times = [math.inf] * len(calls)
    for _ in range(round_count):
        for index, call in enumerate(calls):
            start_time = time.process_time()
            call()
            best_times[index] = min(best_times[index], time.process_time() - start_time)
    return best_times


def measure_prediction(_: argparse.Namespace) -> Iterator[Growth]:
    """Predicting one drawing costs no more than predicting two."""
    support_directory = write_drawings(Path("support"), 5, range(4))
    classifier = reptile.Classifier(adapt=False).fit_folder(support_directory)
    queries = sorted(support_directory.glob("*/*"))
    calls = [partial(classifier.predict, queries[:count]) for count in (1, 2, SCALE)]
    one, two, many = measure_cpu_seconds(calls, round_count=10)
    yield Growth("Predict 2 drawings, then 1", "CPU-s", (two, one), MAX_EQUAL_RATIO)
    yield Growth(f"Predict 1 drawing, then {SCALE}", "CPU-s", (one, many), MAX_LINEAR_RATIO)


def measure_preprocessing(arguments: argparse.Namespace) -> Iterator[Growth]:
    """Decoding and preprocessing a clean 1200×900 drawing takes at most 0.05 CPU-seconds."""
    preprocessor = create_preprocessor(reptile.Model.load("handwriting").preprocessing)
    large_size = tuple(round(length * math.sqrt(SCALE)) for length in DRAWING_SIZE)
    times = []
    for content in _load_drawings(arguments.data):
        large_image = Image.open(io.BytesIO(content)).resize(large_size, Image.Resampling.NEAREST)
        files = (content, encode_image(large_image, compress_level=1))
        calls = [partial(preprocessor.load_example, file) for file in files]
        times.append(measure_cpu_seconds(calls, round_count=2))
    costs = [statistics.mean(size_times) for size_times in zip(*times, strict=True)]
    name = "Preprocess a {}×{} drawing, then {}×{}".format(*DRAWING_SIZE, *large_size)
    yield Growth(name, "CPU-s", costs, MAX_LINEAR_RATIO, (MAX_DRAWING_SECONDS, math.inf))


def measure_table_columns(_: argparse.Namespace) -> Iterator[Growth]:
    """A table's build is linear in its columns."""
    column_counts = (COLUMN_COUNT, SCALE * COLUMN_COUNT)
    task_ids = [f"task{index}" for index in range(10)]
    tables = [_write_table(f"columns{count}.csv", task_ids, count) for count in column_counts]
    costs = measure_cpu_seconds([partial(_build_table, table) for table in tables], round_count=2)
    name = "Build a table of {:,} columns, then {:,}".format(*column_counts)
    yield Growth(name, "CPU-s", costs, MAX_LINEAR_RATIO)


def measure_task_id_length(_: argparse.Namespace) -> Iterator[Growth]:
    """One long task ID is rejected, or leaves the store in proportion to the table."""
    task_ids = [f"task{index}" for index in range(TASK_COUNT - 1)]
    for usual_length in TASK_ID_LENGTHS:
        lengths = (usual_length, SCALE * usual_length)
        store_sizes = []
        for length in lengths:
            table = _write_table(f"id{length}.csv", ["x" * length, *task_ids], column_count=4)
            try:
                store_sizes.append(_build_table(table).path.stat().st_size)
            except reptile.UserError as error:
                if f"{length:,} characters" not in str(error):
                    raise
                store_sizes.append(0)
        max_size = MAX_STORE_TO_TABLE_RATIO * table.stat().st_size
        name = "Store with a task ID of {:,} characters, then {:,} (0: rejected)".format(*lengths)
        yield Growth(name, "bytes", store_sizes, max_costs=(max_size, max_size))


def measure_link_cycles(_: argparse.Namespace) -> Iterator[Growth]:
    """The walk of directories that all link to each other ends at once."""

    def walk_directories(root: Path) -> None:
        with suppress(reptile.UserError):  # reports the cycle
            list_files(root)

    directory_counts = (LINKED_DIRECTORY_COUNT, SCALE * LINKED_DIRECTORY_COUNT)
    calls = []
    for directory_count in directory_counts:
        root = write_drawings(Path.cwd() / f"links{directory_count}", directory_count, range(1))
        for directory, target in permutations(root.iterdir(), 2):
            (directory / f"link{target.name}").symlink_to(target)
        calls.append(partial(walk_directories, root))
    costs = measure_cpu_seconds(calls, round_count=3)
    name = "Walk {} directories that link to each other, then {}".format(*directory_counts)
    yield Growth(name, "CPU-s", costs, max_costs=(MAX_WALK_SECONDS, MAX_WALK_SECONDS))


def measure_check(_: argparse.Namespace) -> Iterator[Growth]:
    """`check` is linear in its examples.

    They are feature vectors, because the linear cost of embedding images would hide the rest.
    """
    from reptile.backend.inner_loop import InnerLoop

    plan = make_plan(make_noise_features(2000, CHECK_FEATURE_COUNT), "features")
    inner_loop = InnerLoop(plan.recipe, plan.store.preprocessing.shape)
    model = plan.create_initial_model(inner_loop.create_initial_parameters())

    def check_examples(example_count: int) -> None:
        class_count = 4
        rng = np.random.default_rng(0)
        labels = rng.integers(class_count, size=example_count // CHECK_COPY_COUNT)
        centroids = rng.normal(size=(class_count, CHECK_FEATURE_COUNT))
        features = centroids[labels] + rng.normal(size=(len(labels), CHECK_FEATURE_COUNT))
        copies = features.astype(np.float32).repeat(CHECK_COPY_COUNT, 0)
        reptile.check((copies, labels.repeat(CHECK_COPY_COUNT)), model=model, adapt=False)

    check_examples(200)  # traces the network
    example_counts = (CHECK_EXAMPLE_COUNT, SCALE * CHECK_EXAMPLE_COUNT)
    calls = [partial(check_examples, count) for count in example_counts]
    name = "`check` {:,} examples, then {:,}".format(*example_counts)
    yield Growth(name, "CPU-s", measure_cpu_seconds(calls, round_count=1), MAX_LINEAR_RATIO)


def _load_drawings(data_directory: Path | None) -> list[bytes]:
    """Return PNG files of `DRAWING_SIZE`: evenly spaced in letters.zip, or else synthetic."""
    if data_directory is None:
        symbols = (draw_symbol(seed).convert("RGB") for seed in range(DRAWING_COUNT))
        return [encode_image(ImageOps.pad(image, DRAWING_SIZE, color="white")) for image in symbols]
    with zipfile.ZipFile(data_directory / "letters.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".png"))
        return [archive.read(name) for name in names[:: math.ceil(len(names) / DRAWING_COUNT)]]


def _write_table(file_name: str, task_ids: Sequence[str], column_count: int) -> Path:
    """Write 20 rows for each task, with a target and `column_count` random features."""
    rng = np.random.default_rng(0)
    header = ["task", "y", *(f"x{index}" for index in range(column_count))]
    rows = (
        [task_id, *values]
        for task_id in task_ids
        for values in rng.normal(size=(20, 1 + column_count)).round(4).tolist()
    )
    return write_csv(Path(file_name), header, rows)


def _build_table(table: Path) -> reptile.Store:
    return reptile.build(table, table.with_suffix(".h5"), force=True, task="task", target="y")


SECTIONS = {
    "prediction": measure_prediction,
    "preprocessing": measure_preprocessing,
    "columns": measure_table_columns,
    "task_id": measure_task_id_length,
    "links": measure_link_cycles,
    "check": measure_check,
}


def main() -> None:
    """Run the selected sections and print one table."""
    parser = create_parser("benchmarks.growth", __doc__, SECTIONS)
    parser.add_argument(
        "data", nargs="?", type=parse_path, help="directory with letters.zip (default: synthetic)"
    )
    arguments = parser.parse_args()
    failed_names = []
    print_header("Benchmark", "First", "Second", "Ratio", "Bounds")
    with tempfile.TemporaryDirectory() as directory, chdir(directory), suppress_messages():
        os.environ["REPTILE_CACHE"] = directory
        for name in arguments.only:
            faulthandler.dump_traceback_later(SECTION_TIMEOUT_SECONDS, exit=True)
            for growth in SECTIONS[name](arguments):
                print_row(*growth.format_cells())
                if not growth.is_within_bounds:
                    failed_names.append(growth.name)
        faulthandler.cancel_dump_traceback_later()
    if failed_names:
        raise SystemExit(f"Bounds exceeded: {'; '.join(failed_names)}")


if __name__ == "__main__":
    main()
