"""Regression with the command's defaults: error, interval coverage, time and memory."""

import argparse
import csv
import os
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

import reptile
from benchmarks.harness import (
    create_parser,
    parse_path,
    print_header,
    print_row,
    run_peer,
    run_reptile_json,
    time_call,
)
from benchmarks.synthetic import write_csv
from tests.support.commands import REPTILE_EXECUTABLE

SCORE_COLUMNS = ("Run", "MSE", "90% coverage", "Task mean's MSE", "Pooled model's MSE", "Time")
PEER_COLUMNS = ("Random intercept's MSE", "Random slope's MSE")
PARKINSONS_COLUMNS = {"task": "subject#", "target": "total_UPDRS"}
IGNORED_COLUMN = "motor_UPDRS"  # a component of the target
TIME_COLUMN = "test_time"
SPLIT_COUNT = 3
LARGE_TABLE_ROWS = 1_000_000


def measure_sines(_: argparse.Namespace) -> None:
    """Score the default and the paper's recipe on sine waves."""
    print_header(*SCORE_COLUMNS)
    for recipe in ("table", "paper-sines"):
        cells, _ = _train_and_score("sines", "--recipe", recipe)
        print_row(f"`{recipe}`", *cells)


def measure_parkinsons(arguments: argparse.Namespace) -> None:
    """Score random and later rows of the Parkinson's data, optionally against mixed models."""
    print_header(*SCORE_COLUMNS, *(PEER_COLUMNS if arguments.peer_python else ()))
    header, *rows = csv.reader(arguments.parkinsons.read_text().splitlines(), delimiter="\t")
    protocols = {
        "Random rows": PARKINSONS_COLUMNS,
        "Later rows": PARKINSONS_COLUMNS | {"order": TIME_COLUMN},
    }
    for name, columns in protocols.items():
        options = [f"--{role}={column}" for role, column in columns.items()]
        for split in range(SPLIT_COUNT):
            # The split depends on the task IDs, so renumbering the patients gives a new one.
            patient_ids = np.random.default_rng([1, split]).permutation(100)
            renumbered_rows = ([patient_ids[int(row[0])], *row[1:]] for row in rows)
            table = write_csv(Path(f"split{split}.csv"), header, renumbered_rows)
            cells, result = _train_and_score(table, *options, f"--ignore={IGNORED_COLUMN}")
            if arguments.peer_python:
                store = reptile.build(
                    table, "store.h5", force=True, quiet=True, ignore=[IGNORED_COLUMN], **columns
                )
                cells += _score_mixed_models(store, result, arguments.peer_python)
            print_row(f"{name}, split {split}", *cells)


def measure_random_intercepts(_: argparse.Namespace) -> None:
    """Score a linear problem whose tasks differ only in their intercept."""
    print_header(*SCORE_COLUMNS)
    task_count = 300
    rng = np.random.default_rng(7)
    task_ids = np.arange(task_count).repeat(25)
    features = rng.normal(size=(len(task_ids), 4))
    intercepts = rng.normal(0, 4, task_count)
    targets = features @ [2, -1, 0.5, 0] + intercepts[task_ids] + rng.normal(size=len(task_ids))
    rows = np.column_stack([task_ids, targets, features]).tolist()
    table = write_csv(Path("offsets.csv"), ["task", "y", *"abcd"], rows)
    cells, _ = _train_and_score(table, "--task=task", "--target=y")
    print_row("Random intercepts", *cells)


def measure_large_build(_: argparse.Namespace) -> None:
    """Measure the time and memory of building a large table's store."""
    print_header("Build", "Time", "Peak resident memory")
    rng = np.random.default_rng(0)
    header = ["task", "kind", "y", *(f"x{index}" for index in range(19))]
    rows = (
        [index // 50, f"kind {index % 7}", *rng.normal(size=20).round(4).tolist()]
        for index in range(LARGE_TABLE_ROWS)
    )
    table = write_csv(Path("large.csv"), header, rows)
    command = [REPTILE_EXECUTABLE, "build", table, "-o", "large.h5", "--task=task", "--target=y"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    seconds, (_, status, usage) = time_call(os.wait4, process.pid, 0)
    if status:
        raise SystemExit(f"{command} exited with status {os.waitstatus_to_exitcode(status)}.")
    name = f"{LARGE_TABLE_ROWS:,} rows, {len(header)} columns"
    print_row(name, f"{seconds:.0f} s", f"{usage.ru_maxrss / 1e6:.2f} GB")


def _train_and_score(data: str | Path, *options: str) -> tuple[list[str], dict[str, Any]]:
    """Train on `data`; return the cells of `SCORE_COLUMNS` after the first, and the JSON result."""
    seconds, result = time_call(run_reptile_json, "train", data, *options)
    [score] = result["held_out"]
    cells = [f"{score['mse']:.3g} ± {score['ci95']:.2g}", f"{score['coverage']:.1%}"]
    cells += [f"{baseline['mse']:.3g}" for baseline in score["baselines"].values()]
    return [*cells, f"{seconds:.0f} s"], result


def _score_mixed_models(store: reptile.Store, result: dict[str, Any], python: Path) -> list[str]:
    """Return the cells of `PEER_COLUMNS`, for the same episodes that scored the run."""
    if store.data_sha256 != reptile.Model.load(result["model"]).provenance.data_sha256:
        raise SystemExit(f"{store.path} differs from the data of {result['model']}.")
    schema = store.preprocessing.table
    [score] = result["held_out"]
    loader = reptile.EpisodeLoader.from_store(
        store, "test", shots=5, seed=0, episodes=score["episodes"]
    )
    episodes = list(loader)
    query_rows = np.full((len(episodes), loader.queries), -1)
    for padded_rows, episode in zip(query_rows, episodes, strict=True):
        padded_rows[: len(episode.query_rows)] = episode.query_rows
    np.savez(
        "episodes.npz",
        features=store.inputs,
        targets=store.targets * schema.target.scale,
        task_ids=np.arange(len(store.names)).repeat(np.diff(store.offsets)),
        train_rows=store.get_class_index("train").all_rows,
        support_rows=[episode.support_rows for episode in episodes],
        query_rows=query_rows,
        slope_column=[column.name for column in schema.features].index(TIME_COLUMN),
    )
    errors = run_peer(python, "mixed_model.py", "episodes.npz")
    return [f"{errors['intercept']:.3g}", f"{errors['slope']:.3g}"]


SECTIONS = {
    "sines": measure_sines,
    "parkinsons": measure_parkinsons,
    "offsets": measure_random_intercepts,
    "million": measure_large_build,
}


def main() -> None:
    """Run the selected sections, each of which prints a table."""
    parser = create_parser("benchmarks.tables", __doc__, SECTIONS)
    parser.add_argument("parkinsons", type=parse_path, help="Parkinson's telemonitoring, as TSV")
    parser.add_argument("--peer-python", type=parse_path, help="an interpreter with statsmodels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        os.environ["REPTILE_CACHE"] = temporary_directory
        for name in arguments.only:
            SECTIONS[name](arguments)


if __name__ == "__main__":
    main()
