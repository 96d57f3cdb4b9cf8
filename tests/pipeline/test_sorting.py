import signal
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.sorting import REJECTED_DIRECTORY, PredictionSorter
from reptile import UserError
from reptile.data.parallel_reader import LazyInput
from reptile.inference.prediction import Prediction

SPECIAL_NAMES = ["..", ".", "../up", "/root", "a/b", "a_b", "A_B", "None of these", "x" * 300, ""]


def make_prediction(label, *, match=True):
    return Prediction(label, 1.0, match, [])


def read_copies(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.glob("*/[!.]*")}


@given(st.lists(st.text() | st.sampled_from(SPECIAL_NAMES), min_size=1, max_size=6, unique=True))
@example(SPECIAL_NAMES)
def test_sorter_gives_each_class_own_directory_inside_output(tmp_path_factory, labels):
    root = tmp_path_factory.mktemp("sorted")
    sorter = PredictionSorter(root / "output", labels)
    for index, label in enumerate(labels):
        sorter.copy_query(LazyInput("query.png", bytes([index])), make_prediction(label))
    assert [path.name for path in root.iterdir()] == ["output"]
    directory_names = {path.parent.name.casefold() for path in root.glob("output/*/query.png")}
    assert len(directory_names - {REJECTED_DIRECTORY}) == len(labels)


@pytest.mark.parametrize("run_count", [1, 2])
def test_sorter_copies_each_query_once_when_names_collide(tmp_path, run_count):
    for _ in range(run_count):
        sorter = PredictionSorter(tmp_path, ["a"])
        sorter.copy_query(LazyInput("q.png", b"1"), make_prediction("a"))
        sorter.copy_query(LazyInput("q.png", b"2"), make_prediction("a"))
        sorter.copy_query(LazyInput("q.png", b"3"), make_prediction("a", match=False))
    expected = {"a/q.png": b"1", "a/q (2).png": b"2", f"{REJECTED_DIRECTORY}/q.png": b"3"}
    assert read_copies(tmp_path) == expected


def test_sorter_rejects_class_directory_that_is_symlink(tmp_path):
    sorter = PredictionSorter(tmp_path / "output", ["a"])
    (tmp_path / "output" / "a").symlink_to(tmp_path)
    with pytest.raises(UserError, match="symbolic link"):
        sorter.copy_query(LazyInput("q.png", b"1"), make_prediction("a"))


# The kernel kills the process with SIGXFSZ after 1,000 bytes, so that no cleanup code runs.
COPY_UNTIL_KILLED = """
import resource, signal, sys
from pathlib import Path
from types import SimpleNamespace
from pipeline.sorting import PredictionSorter
from reptile.data.parallel_reader import LazyInput

sorter = PredictionSorter(Path(sys.argv[1]), ["a"])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
sorter.copy_query(LazyInput("q.png", bytes(5000)), SimpleNamespace(label="a", match=True))
"""


def test_sorter_leaves_no_truncated_image_when_killed(tmp_path):
    process = subprocess.run([sys.executable, "-c", COPY_UNTIL_KILLED, tmp_path])
    assert process.returncode == -signal.SIGXFSZ
    assert read_copies(tmp_path) == {}
    sorter = PredictionSorter(tmp_path, ["a"])
    sorter.copy_query(LazyInput("q.png", bytes(5000)), make_prediction("a"))
    assert read_copies(tmp_path) == {"a/q.png": bytes(5000)}
