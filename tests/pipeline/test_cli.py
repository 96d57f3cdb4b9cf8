import os
import subprocess
import sys

import pytest
import typer.main

import reptile
from pipeline.cli import app
from reptile.config import list_builtin_recipes
from tests.support.commands import run_reptile
from tests.support.images import write_drawings

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_example(invoke_command, name):
    assert f"Example: reptile {name}" in invoke_command(name, "--help")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_every_parameter(name):
    visible_parameters = [parameter for parameter in COMMANDS[name].params if not parameter.hidden]
    descriptions = {parameter.name: parameter.help or "" for parameter in visible_parameters}
    assert [key for key, text in descriptions.items() if not text.partition("Default")[0]] == []


def test_help_shows_complete_summary_of_every_command(invoke_command):
    help_text = "".join(invoke_command("--help").split())
    summaries = ["".join(command.help.split()) for command in COMMANDS.values()]
    assert [summary for summary in summaries if summary not in help_text] == []


def test_help_lists_recipe_choices(invoke_command):
    assert ",".join(list_builtin_recipes()) in "".join(invoke_command("train", "--help").split())


def test_help_lists_kind_choices(invoke_command):
    assert "--kind [ink|photo]" in invoke_command("predict", "--help")


def test_version_prints_package_version(invoke_command):
    assert invoke_command("--version") == f"reptile {reptile.__version__}\n"


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in modules
    assert modules.isdisjoint({"numpy", "ray", "tensorflow"})


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_main_escapes_characters_that_stdout_cannot_encode(tmp_path, encoding):
    write_drawings(tmp_path, character_count=2, drawing_count=1)
    class_directory = (tmp_path / "class0").rename(tmp_path / "\N{GREEK SMALL LETTER ALPHA}")
    arguments = [class_directory, "--support", tmp_path, "--no-adapt"]
    process = run_reptile("predict", *arguments, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert process.stdout.splitlines()[1].startswith("\\u03b1 ")
