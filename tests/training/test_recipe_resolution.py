import numpy as np
import pytest

from reptile import UserError, build
from reptile.config import load_recipe, parse_assignment
from reptile.training.adjustments import Adjustment, OnConflict, apply_adjustments
from reptile.training.plan import make_plan
from tests.support.datasets import VISIT_COLUMNS, make_feature_dataset, make_visit_table
from tests.support.images import make_photo, write_drawings

MISSING_SOURCE = "no-such-directory"


def resolve_recipe(data, recipe=None, overrides=None):
    return make_plan(data, recipe, overrides).recipe


@pytest.fixture(scope="module")
def small_drawing_directory(tmp_path_factory):
    """Has 10 training classes of 6 examples."""
    return write_drawings(tmp_path_factory.mktemp("small"), character_count=15, drawing_count=6)


@pytest.fixture(scope="module")
def photo_store(tmp_path_factory):
    data = [make_photo(seed) for seed in range(60)], np.arange(60) % 10
    return build(data, tmp_path_factory.mktemp("photos") / "store.h5", encoder=False)


@pytest.fixture(scope="module")
def feature_store(tmp_path_factory):
    return build(make_feature_dataset(40), tmp_path_factory.mktemp("features") / "store.h5")


@pytest.fixture(scope="module")
def table_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "store.h5"
    return build(make_visit_table(), path, **VISIT_COLUMNS)


@pytest.mark.parametrize(
    ("user_keys", "on_conflict", "expected_ways"),
    [
        ([], OnConflict.RAISE, 7),
        (["task.ways"], OnConflict.SKIP, 64),
        (["task.ways"], OnConflict.OVERRIDE, 7),
    ],
)
def test_apply_adjustments_follows_conflict_policy(user_keys, on_conflict, expected_ways):
    adjustment = Adjustment("task.ways", 7, "of a test", on_conflict)
    recipe = apply_adjustments(load_recipe("quick"), [adjustment], user_keys)
    assert recipe.task.ways == expected_ways


@pytest.mark.parametrize("recipe", [None, "quick"])
@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("inner.rat=1", "Did you mean inner.rate"),
        ("ways=3", "Did you mean task.ways"),
        ("inner.rate=-1", "inner.rate = -1"),
        ("inner.rate=nan", "finite"),
        ("inner.optimizer=lion", "'adam' or 'sgd'"),
        ("network.stem=wide", "network.stem = 'wide'"),
        ("data.size=2", "data.size = 2"),
        ("task.shots=1", "prototype head needs task.shots of at least 2; got 1"),
        ("network.backbone=paper", "linear"),
        ("network.head=linear", "linear head needs evaluation.inner_steps above 0"),
    ],
)
def test_resolution_rejects_invalid_setting_before_reading_data(recipe, assignment, message):
    with pytest.raises(UserError, match=message):
        resolve_recipe(MISSING_SOURCE, recipe, dict([parse_assignment(assignment)]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inner.rat": 1}, "Did you mean inner.rate"),
        ({"evaluation.inner_steps": 3}, "process head needs evaluation.inner_steps = 0"),
        ({"network.head": "value"}, "value head needs evaluation.inner_steps above 0"),
        ({"network.backbone": "resnet"}, 'process head needs network.backbone = "gated"'),
    ],
)
def test_resolution_rejects_invalid_table_setting_before_reading_data(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_recipe("no-such-table.csv", None, {"data.target": "y", **overrides})


def test_resolution_rejects_unknown_key_before_opening_store():
    with pytest.raises(UserError, match=r"Did you mean inner\.rate"):
        resolve_recipe("no-such-store.h5", None, {"inner.rat": 1})


def test_resolution_checks_sines_against_table_recipe():
    recipe = resolve_recipe("sines", None, {"task.shots": 1})
    assert (recipe.network.head, recipe.task.shots) == ("process", 1)


@pytest.mark.parametrize(
    "overrides", [{"task.shots": 1}, {"network.head": "value", "evaluation.inner_steps": 4}]
)
def test_resolution_checks_table_store_against_table_recipe(table_store, overrides):
    settings = resolve_recipe(table_store.path, None, overrides).flatten()
    assert overrides.items() <= settings.items()


def test_resolution_validates_flip_after_disabling_mirrored_classes(photo_store):
    augmentation = resolve_recipe(photo_store, "quick", {"augment.flip": True}).augment
    assert (augmentation.flip, augmentation.mirrored_classes) == (True, False)


def test_resolution_validates_widths_after_replacing_stem(photo_store):
    assert resolve_recipe(photo_store, "quick", {"network.widths": [8]}).network.widths == (8,)


def test_resolution_validates_head_after_disabling_views(feature_store):
    overrides = {"network.head": "linear", "evaluation.inner_steps": 5, "task.ways": 5}
    assert resolve_recipe(feature_store, "quick", overrides).evaluation.views == 1


def test_resolution_rejects_conflict_that_no_adjustment_removes(store):
    with pytest.raises(UserError, match=r"augment\.flip contradicts augment\.mirrored_classes"):
        resolve_recipe(store, "quick", {"augment.flip": True})


def test_resolution_rejects_encoder_with_recipe_from_scratch():
    with pytest.raises(UserError, match="train from scratch"):
        resolve_recipe(MISSING_SOURCE, "photos", {"data.encoder": True})


def test_resolution_rejects_classification_recipe_for_table(table_store):
    with pytest.raises(UserError, match="--recipe table"):
        resolve_recipe(table_store, "quick")


def test_resolution_rejects_regression_recipe_for_classes(store):
    with pytest.raises(UserError, match="predicts a number"):
        resolve_recipe(store, "table")


def test_resolution_reduces_ways_for_few_classes(small_drawing_directory, capsys):
    assert resolve_recipe(small_drawing_directory).task.ways == 10
    assert "task.ways = 10" in capsys.readouterr().err


def test_resolution_rejects_user_ways_for_few_classes(small_drawing_directory):
    with pytest.raises(UserError, match="needs 12 classes"):
        resolve_recipe(small_drawing_directory, None, {"task.ways": 12})


def test_resolution_rejects_linear_head_for_small_classes(small_drawing_directory):
    with pytest.raises(UserError, match="10 examples"):
        resolve_recipe(small_drawing_directory, "paper-5way")


def test_resolution_reduces_shots_for_small_classes():
    assert resolve_recipe(make_feature_dataset(example_count=3)).task.shots == 2


def test_resolution_shortens_run_for_small_dataset(store):
    example_count = store.get_class_index("train").sizes.sum()
    assert resolve_recipe(store).meta.steps == 4 * example_count // 16


@pytest.mark.parametrize("recipe", [None, "quick"])
def test_resolution_disables_class_orientations_for_photos(photo_store, recipe):
    augmentation = resolve_recipe(photo_store, recipe).augment
    assert not augmentation.rotated_classes
    assert not augmentation.mirrored_classes


def test_resolution_replaces_fixed_stem_for_photos(photo_store):
    assert resolve_recipe(photo_store, "quick").network.stem == "strided"


def test_resolution_keeps_user_stem_for_photos(photo_store):
    assert resolve_recipe(photo_store, "quick", {"network.stem": "fixed"}).network.stem == "fixed"


@pytest.mark.parametrize("recipe", [None, "quick"])
def test_resolution_selects_mlp_for_features(feature_store, recipe):
    assert resolve_recipe(feature_store, recipe).network.backbone == "mlp"


def test_resolution_rejects_user_augmentation_for_features(feature_store):
    with pytest.raises(UserError, match=r"augment\.shift = 0\.1 cannot be used"):
        resolve_recipe(feature_store, None, {"augment.shift": 0.1})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.size": 64}, r"fixes data\.size = 28"),
        ({"data.split": "30/0/10"}, r"fixes data\.split"),
    ],
)
def test_resolution_rejects_user_data_setting_that_store_contradicts(store, overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_recipe(store, None, overrides)


def test_resolution_corrects_builtin_data_setting_that_store_contradicts(store):
    assert resolve_recipe(store, "paper-5way").data.crop


def test_resolution_rejects_column_that_store_contradicts(table_store):
    with pytest.raises(UserError, match="another --target"):
        resolve_recipe(table_store, None, {"data.target": "dose"})


def test_resolution_records_column_in_store_spelling(table_store):
    assert resolve_recipe(table_store, None, {"data.target": "SCORE"}).data.target == "score"


@pytest.mark.parametrize(
    ("overrides", "expected_episodes", "expected_validations"),
    [
        ({}, 500, 20),
        ({"meta.steps": 100}, 21, 1),
        ({"meta.steps": 100, "evaluation": {"episodes": 300}}, 300, 1),
    ],
)
def test_resolution_limits_evaluation_of_short_run_unless_set(
    feature_store, overrides, expected_episodes, expected_validations
):
    evaluation = resolve_recipe(feature_store, "paper-20way", overrides).evaluation
    assert evaluation.episodes == expected_episodes
    assert evaluation.validations == expected_validations
