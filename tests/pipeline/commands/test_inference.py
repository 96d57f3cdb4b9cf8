import json

import pytest

from reptile import Classifier, Model, UserError
from tests.support.commands import run_reptile
from tests.support.images import write_drawings


@pytest.fixture
def example_directories(tmp_path):
    """Write `first` with three classes, and `more` with a fourth."""
    write_drawings(tmp_path / "first", drawing_count=1)
    (tmp_path / "more").mkdir()
    (tmp_path / "first" / "class3").rename(tmp_path / "more" / "class3")


@pytest.mark.usefixtures("example_directories")
def test_fit_add_to_extends_classifier_in_place(invoke_command):
    invoke_command("fit", "first", "-o", "c.h5")
    invoke_command("fit", "more", "-o", "c.h5", "--add-to=c.h5", "--force")
    assert len(json.loads(invoke_command("inspect", "c.h5", "--json"))["classes"]) == 4
    [row] = json.loads(invoke_command("predict", "more", "--classifier=c.h5", "--json"))
    assert (row["label"], row["match"]) == ("class3", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict q.png", "exactly one of --support"),
        ("predict q.png --support=s --classifier=c.h5", "exactly one of --support"),
        ("predict q.png --support=s --json --csv", "mutually exclusive"),
        ("predict q.png --classifier=c.h5 --no-adapt", "--no-adapt cannot be used"),
        ("predict q.png --classifier=c.h5 --label-column=a", "--label-column cannot be used"),
        ("predict q.csv --support=s.csv", "Regression requires"),
        ("predict q.csv --model=run --top=2", "--top cannot be used"),
        ("export -o x.keras --classifier=c.h5 --kind=ink", "--kind cannot be used"),
        ("fit s -o d.h5 --add-to=c.h5 --model=handwriting", "--model cannot be used"),
    ],
)
def test_commands_reject_conflicting_flags(invoke_command, arguments, message):
    with pytest.raises(UserError, match=message):
        invoke_command(*arguments.split())


def test_predict_rejects_model_passed_as_classifier(invoke_command, tmp_path):
    Model.load().save(tmp_path / "model.h5")
    with pytest.raises(UserError, match="is a model, not a classifier"):
        invoke_command("predict", "q.png", "--classifier=model.h5")


@pytest.mark.usefixtures("example_directories")
@pytest.mark.parametrize("options", [[], ["--force"], ["--add-to=c.h5", "--force"]])
def test_fit_rejects_concurrent_fit_to_same_output(invoke_command, monkeypatch, options):
    if options:
        invoke_command("fit", "first", "-o", "c.h5", "--no-adapt")
    original_fit_folder = Classifier.fit_folder
    rejected_processes = []

    def fit_during_second_command(classifier, *arguments, **keywords):
        second_command = ["fit", "first", "-o", "c.h5", *options]
        rejected_processes.append(run_reptile(*second_command, expected_status=2))
        return original_fit_folder(classifier, *arguments, **keywords)

    monkeypatch.setattr(Classifier, "fit_folder", fit_during_second_command)
    invoke_command("fit", "first", "-o", "c.h5", "--no-adapt", *options)
    [process] = rejected_processes
    assert "Another process is writing c.h5" in process.stderr
    assert len(Classifier.load("c.h5").classes_) == 3
