import csv
import json

import numpy as np
import openpyxl
import pytest
from PIL import Image

import reptile
from pipeline.sorting import REJECTED_DIRECTORY
from reptile.data.sources.synthetic import draw_scribble
from tests.support.commands import run_reptile
from tests.support.datasets import VISIT_COLUMNS, make_visit_table, write_table
from tests.support.images import write_drawings

CLASS_NAMES = ["=1+1", "<i>猫", "b c", "[red]é"]


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    """Contains `support`, with 1 to 4 examples per class, and `queries`, with one per class."""
    root = tmp_path_factory.mktemp("predict")
    (root / "queries").mkdir()
    for index, name in enumerate(CLASS_NAMES):
        (root / "support" / name).mkdir(parents=True)
        for shot in range(index + 1):
            draw_scribble(index, 0, shot).save(root / "support" / name / f"{shot}.PNG")
        draw_scribble(index, 0, 0).save(root / "queries" / f"{index} é.jpg")
    (root / "support" / ".DS_Store").touch()
    return root


@pytest.fixture(scope="module")
def classifier_path(image_root):
    path = image_root / "classifier.h5"
    reptile.Classifier(adapt=False).fit_folder(image_root / "support").save(path)
    return path


@pytest.fixture
def predict(invoke_command, classifier_path):
    return lambda *arguments: invoke_command("predict", *arguments, "--classifier", classifier_path)


@pytest.fixture
def blank_image(tmp_path):
    Image.new("L", (50, 50)).save(tmp_path / "blank.png")
    return tmp_path / "blank.png"


def test_predict_prints_json_from_support_directory(invoke_command, image_root):
    arguments = [image_root / "queries", "--support", image_root / "support", "--no-adapt"]
    rows = json.loads(invoke_command("predict", *arguments, "--json"))
    assert [row["label"] for row in rows] == CLASS_NAMES
    assert all(list(row) == ["path", "label", "probability", "match"] for row in rows)
    assert all(0.25 < row["probability"] <= 1 and row["path"].endswith(" é.jpg") for row in rows)


def test_predict_prints_csv_with_quoted_formula(predict, image_root):
    rows = list(csv.DictReader(predict(image_root / "queries", "--csv").splitlines()))
    assert [row["label"] for row in rows] == ["'=1+1", *CLASS_NAMES[1:]]
    assert {row["match"] for row in rows} == {"true"}


def test_predict_prints_class_names_literally_as_text(predict, image_root):
    _, *lines = predict(image_root / "queries").splitlines()
    assert [line.partition("  ")[0] for line in lines] == CLASS_NAMES


def test_predict_top_adds_ranked_labels_to_json(predict, image_root):
    for row in json.loads(predict(image_root / "queries", "--top=2", "--json")):
        first, second = row["top"]
        assert first == {"label": row["label"], "probability": row["probability"]}
        assert second["probability"] < first["probability"]


def test_predict_top_limits_csv_columns_to_class_count(predict, image_root):
    header, *rows = csv.reader(predict(image_root / "queries", "--top=9", "--csv").splitlines())
    assert header[-2:] == ["label_4", "probability_4"]
    assert {len(row) for row in rows} == {len(header)}


def test_predict_marks_blank_query_as_rejected(predict, blank_image):
    assert "NONE OF THESE" in predict(blank_image)


def test_predict_sort_into_copies_queries_by_prediction(predict, image_root, blank_image, tmp_path):
    predict(image_root / "queries" / "2 é.jpg", blank_image, "--sort-into=sorted")
    copies = {(path.parent.name, path.name) for path in tmp_path.glob("sorted/*/*")}
    assert copies == {("b c", "2 é.jpg"), (REJECTED_DIRECTORY, "blank.png")}
    assert blank_image.exists()


@pytest.mark.parametrize("sort_directory", ["queries/sorted", "queries"])
def test_predict_sort_into_query_directory_is_idempotent(
    predict, image_root, tmp_path, sort_directory
):
    (image_root / "queries").copy(tmp_path / "queries")
    predict("queries", "--sort-into", sort_directory)
    files_after_first_run = set(tmp_path.rglob("*.jpg"))
    predict("queries", "--sort-into", sort_directory)
    assert set(tmp_path.rglob("*.jpg")) == files_after_first_run
    assert len(files_after_first_run) == 2 * len(CLASS_NAMES)


def test_predict_skips_sort_directory_inside_query_directory(predict, image_root, tmp_path):
    (image_root / "queries").copy(tmp_path / "queries")
    first_output = predict("queries", "--sort-into=queries/sorted")
    assert predict("queries", "--sort-into=queries/sorted") == first_output


def test_predict_rejects_sort_into_inside_support(invoke_command):
    with pytest.raises(reptile.UserError, match="is inside --support"):
        invoke_command("predict", "q.png", "--support=examples", "--sort-into=examples/sorted")


@pytest.mark.slow
def test_predict_names_unreadable_queries_and_classifies_others(classifier_path, tmp_path):
    queries = write_drawings(tmp_path, character_count=1, drawing_count=1) / "class0"
    for name in ("0 bad.png", "z bad.jpg"):
        (queries / name).write_bytes(b"")
    arguments = [queries, "missing.png", "--classifier", classifier_path, "--json"]
    process = run_reptile("predict", *arguments, expected_status=2)
    assert [row["label"] for row in json.loads(process.stdout)] == CLASS_NAMES[:1]
    assert all(name in process.stderr for name in ("0 bad.png", "z bad.jpg", "missing.png"))


@pytest.fixture
def query_table(tmp_path):
    """Write support.csv and query.csv, and return the query columns with their targets.

    Of three tasks, the one named =1+1 has no support rows.
    """
    task_column = VISIT_COLUMNS["task"]
    table = make_visit_table(3, seed=1, first_task=100)
    tasks = np.array([task.replace("site 102", "=1+1") for task in table[task_column]])
    table[task_column] = tasks
    support_rows = np.concatenate(
        [np.flatnonzero(tasks == task)[:6] for task in ("site 100", "site 101")]
    )
    query_rows = np.setdiff1d(np.arange(len(tasks)), support_rows)
    write_table(tmp_path / "support.csv", table, support_rows)
    query_columns = {name: table[name] for name in ("ward", "dose", task_column)}
    write_table(tmp_path / "query.csv", query_columns, query_rows)
    return {name: np.asarray(column)[query_rows] for name, column in table.items()}


@pytest.fixture
def predict_table(invoke_command, regression_run, query_table):
    def predict(*options, query="query.csv", support="support.csv"):
        model_options = ["--support", support, "--model", regression_run["run"]]
        return invoke_command("predict", query, *model_options, *options)

    return predict


def test_predict_table_uses_support_rows_of_each_task(predict_table, query_table):
    rows = json.loads(predict_table("--json"))
    assert list(rows[0]) == ["row", "task", "value", "low", "high", "known"]
    assert [row["row"] for row in rows] == list(range(1, len(query_table["score"]) + 1))
    errors = np.array([row["value"] for row in rows]) - query_table["score"]
    has_support = query_table[VISIT_COLUMNS["task"]] != "=1+1"
    assert np.mean(errors[has_support] ** 2) < 9


def test_predict_table_widens_intervals_for_task_without_support(predict_table, query_table):
    widths = np.array([row["high"] - row["low"] for row in json.loads(predict_table("--json"))])
    has_support = query_table[VISIT_COLUMNS["task"]] != "=1+1"
    assert widths[has_support].max() < widths[~has_support].min()


def test_predict_table_warns_about_task_without_support(regression_run, query_table, tmp_path):
    arguments = ["query.csv", "--support=support.csv", "--model", regression_run["run"]]
    process = run_reptile("predict", *arguments, cwd=tmp_path)
    assert "predicted from the prior: '=1+1'" in process.stderr
    assert len(process.stdout.splitlines()) == 1 + len(query_table["score"])


def test_predict_table_prints_csv_equal_to_json(predict_table):
    last_row = list(csv.DictReader(predict_table("--csv").splitlines()))[-1]
    assert last_row["task"] == "'=1+1"
    assert float(last_row["value"]) == json.loads(predict_table("--json"))[-1]["value"]


def test_predict_table_reads_xlsx_like_csv(predict_table, tmp_path):
    for name in ("query", "support"):
        workbook = openpyxl.Workbook()
        for row in csv.reader((tmp_path / f"{name}.csv").read_text().splitlines()):
            workbook.active.append([float(cell) if "." in cell else cell for cell in row])
        for row in workbook.active.iter_rows():
            for cell in row:
                if cell.data_type == "f":  # the task =1+1 is text, not a formula
                    cell.data_type = "s"
        workbook.save(tmp_path / f"{name}.xlsx")
    output = predict_table("--json", query="query.xlsx", support="support.xlsx")
    assert output == predict_table("--json")
