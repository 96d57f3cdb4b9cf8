from pathlib import Path

import pytest

from reptile import UserError
from reptile.config import (
    Recipe,
    collect_user_overrides,
    list_builtin_recipes,
    load_recipe,
    parse_assignment,
)


@pytest.fixture
def recipe_file(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "paper-20way"\n[inner]\nsteps = 3\nrate = 0.5')
    return path


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_builtin_recipe_takes_several_inner_steps(name):
    # With one inner step, Reptile reduces to joint training.
    assert load_recipe(name).inner.steps > 1


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_to_toml_round_trips_with_bom_and_crlf(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "copy.toml").write_text(recipe.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "copy.toml") == recipe


def test_load_recipe_inherits_from_extended_recipes(recipe_file):
    recipe = load_recipe(recipe_file)
    assert recipe.task.shots == 10  # from paper-5way
    assert recipe.task.ways == 20  # from paper-20way
    assert recipe.inner.steps == 3


def test_load_recipe_prefers_overrides_to_file(recipe_file):
    assert load_recipe(recipe_file, {"inner.rate": 0.25}).inner.rate == 0.25


def test_collect_user_overrides_omits_inherited_settings(recipe_file):
    expected = {"inner.steps": 3, "inner.rate": 0.5, "meta.steps": 9}
    assert collect_user_overrides(recipe_file, {"meta": {"steps": 9}}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("inner.rate=0.5", ("inner.rate", 0.5)),
        ("network.widths = [8, 16]", ("network.widths", [8, 16])),
        ("inner.optimizer=sgd", ("inner.optimizer", "sgd")),
    ],
)
def test_parse_assignment_reads_toml_value_or_bare_string(text, expected):
    assert parse_assignment(text) == expected


def test_parse_assignment_rejects_text_without_equals_sign():
    with pytest.raises(UserError, match="KEY=VALUE"):
        parse_assignment("seed")


def test_recipe_keys_are_all_documented():
    manual = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
    assert [key for key in Recipe().flatten() if f"`{key}`" not in manual] == []
