import json

import pytest

import reptile
from tests.support.datasets import write_table
from tests.support.images import write_drawings

COLUMN_OPTIONS = ["--path-column=second", "--label-column=species", "--json"]
SPECIES = ["ant", "bee"]


@pytest.fixture(autouse=True)
def ambiguous_manifest(tmp_path):
    """Write labels.csv, in which two columns could be the paths and two the labels."""
    write_drawings(tmp_path / "images", character_count=2, drawing_count=4)
    paths = [f"images/class{label}/{index}.png" for label in range(2) for index in range(4)]
    columns = {
        "first": paths[::-1],
        "second": paths,
        "camera": ["left", "right"] * 4,
        "species": [name for name in SPECIES for _ in range(4)],
    }
    write_table(tmp_path / "labels.csv", columns)


@pytest.fixture
def invoke_with_columns(invoke_command):
    return lambda arguments: json.loads(invoke_command(*arguments.split(), *COLUMN_OPTIONS))


def test_predict_reads_selected_manifest_columns(invoke_with_columns):
    rows = invoke_with_columns("predict images/class0 --support=labels.csv --no-adapt")
    assert [row["label"] for row in rows] == ["ant"] * 4


def test_fit_reads_selected_manifest_columns(invoke_with_columns):
    assert list(invoke_with_columns("fit labels.csv -o c.h5 --no-adapt")["classes"]) == SPECIES


def test_check_reads_selected_manifest_columns(invoke_with_columns):
    assert invoke_with_columns("check labels.csv --no-adapt")["accuracy"] > 0.8


def test_build_reads_selected_manifest_columns(invoke_with_columns):
    invoke_with_columns("build labels.csv -o store.h5")
    assert sorted(reptile.Store.open("store.h5").names) == SPECIES


def test_evaluate_reads_selected_manifest_columns(invoke_with_columns):
    arguments = "evaluate handwriting labels.csv --ways=2 --queries=2 --episodes=10"
    assert invoke_with_columns(arguments)["accuracy"] > 0.8
