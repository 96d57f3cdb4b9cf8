import json
from dataclasses import replace
from unittest.mock import MagicMock

import pytest

import reptile

TRAIN_ARGUMENTS = [
    *("data", "--recipe=quick", "--out=run", "--init=handwriting", "--set=meta.steps=9"),
    *("--set=task.ways=3", "--steps=7", "--seed=0", "--workers=2", "--size=20", "--grey"),
    *("--kind=ink", "--split=8/1/1", "--classes=shared", "--path-column=p", "--label-column=l"),
    *("--task=a", "--target=b", "--order=c", "--ignore=d", "--ignore=e"),
]
EXPECTED_OVERRIDES = {
    "meta.steps": 7,
    "task.ways": 3,
    "seed": 0,
    "cluster.workers": 2,
    "data.size": 20,
    "data.color": False,
    "data.kind": "ink",
    "data.split": "8/1/1",
    "data.classes": "shared",
    "data.path_column": "p",
    "data.label_column": "l",
    "data.task": "a",
    "data.target": "b",
    "data.order": "c",
    "data.ignore": ["d", "e"],
}
SUBMIT_ARGUMENTS = ["submit", "--address=http://127.0.0.1:8265", "--detach", "--"]


@pytest.fixture
def submit_mock(monkeypatch):
    mock = MagicMock(return_value={"job": "job-1", "run": "run"})
    monkeypatch.setattr("pipeline.submit.submit_training_job", mock)
    return mock


def test_train_converts_flags_to_recipe_overrides(invoke_command, monkeypatch):
    train_mock = MagicMock()
    monkeypatch.setattr("reptile.training.trainer.train", train_mock)
    invoke_command("train", *TRAIN_ARGUMENTS, "--no-summary")
    train_mock.assert_called_once_with(
        "data", "quick", out="run", settings=EXPECTED_OVERRIDES, address=None, init="handwriting"
    )


def test_submit_forwards_train_arguments(invoke_command, submit_mock):
    output = invoke_command(*SUBMIT_ARGUMENTS, "train", *TRAIN_ARGUMENTS, "--json")
    assert json.loads(output) == {"job": "job-1", "run": "run"}
    expected = ("http://127.0.0.1:8265", "data", "quick", EXPECTED_OVERRIDES, "handwriting", "run")
    submit_mock.assert_called_once_with(*expected, detach=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("fit data", "Only train"), ("train data --address=auto", "Remove train's --address")],
)
def test_submit_rejects_unsupported_command(invoke_command, submit_mock, arguments, message):
    with pytest.raises(reptile.UserError, match=message):
        invoke_command(*SUBMIT_ARGUMENTS, *arguments.split())
    submit_mock.assert_not_called()


def test_evaluate_accepts_ranges_and_prints_each_episode(invoke_command, drawing_directory):
    options = ["--ways=3-9", "--shots=1-4", "--episodes=40", "--per-episode"]
    score = json.loads(invoke_command("evaluate", "handwriting", drawing_directory, *options))
    assert (score["ways"], score["shots"], len(score["per_episode"])) == ([3, 9], [1, 4], 40)
    assert score["accuracy"] > 0.7


def test_evaluate_rejects_malformed_range(invoke_command):
    with pytest.raises(reptile.UserError, match=r"--ways must be .* '5\.\.9'"):
        invoke_command("evaluate", "handwriting", "data", "--ways=5..9")


def test_evaluate_against_scores_baseline_on_same_episodes(
    invoke_command, drawing_directory, tmp_path
):
    model = reptile.Model.load()
    for name, episode_count, query_count in (("first.h5", 12, 5), ("second.h5", 30, 2)):
        overrides = {"evaluation.episodes": episode_count, "evaluation.queries": query_count}
        replace(model, recipe=model.recipe.with_overrides(overrides)).save(tmp_path / name)
    arguments = ["first.h5", drawing_directory, "--against=second.h5", "--json"]
    score = json.loads(invoke_command("evaluate", *arguments))
    # The weights are equal, so the difference is zero only if the episodes are too.
    assert (score["episodes"], score["difference"]) == (12, {"mean": 0, "ci95": 0})
