from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from reptile import Model, UserError, build
from reptile.algorithm.meta_optimizer import Parameters
from reptile.training.checkpoint import Checkpoint
from reptile.training.plan import make_plan
from reptile.training.run_directory import RunDirectory, find_run_directory
from tests.support.datasets import make_feature_dataset
from tests.support.images import write_drawings

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


def create_model(plan, *, step, **provenance_changes):
    model = plan.create_initial_model(Parameters(*np.zeros((3, 1), np.float32)))
    return replace(model, step=step, provenance=replace(model.provenance, **provenance_changes))


def test_default_run_name_ignores_stray_file(tmp_path):
    root = write_drawings(tmp_path / "set", character_count=8)
    expected_name = make_plan(build(root, tmp_path / "a.h5")).default_run_name
    (root / "notes.txt").touch()
    assert make_plan(build(root, tmp_path / "b.h5")).default_run_name == expected_name


@pytest.mark.parametrize(
    ("store_file", "expected_name"),
    [
        ("v1/store.h5", "drawings-quick-936ef5"),
        ("v2/store.h5", "drawings-quick-488829"),
        ("v2/table-store.h5", "the-table-8b920f"),
    ],
)
def test_default_run_name_matches_second_release(store_file, expected_name):
    assert make_plan(FORMATS_DIRECTORY / store_file).default_run_name == expected_name


def test_make_plan_starts_from_built_backbone_weights():
    import keras

    backbone = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)])
    backbone.set_weights([np.ones((16, 4)), np.arange(4)])
    plan = make_plan(make_feature_dataset(), backbone=backbone)
    model = plan.create_initial_model(Parameters(*np.zeros((3, 68), np.float32)))
    assert model.parameters.weights.tolist() == [1] * 64 + [0, 1, 2, 3]
    assert plan.provenance.initial_weights_sha256


def test_make_plan_allows_other_precision_with_init(drawing_directory):
    plan = make_plan(drawing_directory, None, {"network.precision": "float32"}, "handwriting")
    expected = Model.load().recipe.with_overrides({"network.precision": "float32"})
    assert plan.recipe.network == expected.network


def test_make_plan_rejects_other_network_with_init(drawing_directory):
    with pytest.raises(UserError, match="keeps the model's network"):
        make_plan(drawing_directory, None, {"network.depth": 3}, "handwriting")


def test_list_differences_ignores_cluster_settings(store):
    model = create_model(make_plan(store), step=1)
    assert make_plan(store, None, {"cluster.workers": 7}).list_differences(model) == []


def test_list_differences_accepts_other_hash_from_earlier_release(store):
    plan = make_plan(store)
    assert plan.list_differences(create_model(plan, step=1, data_sha256="0", release="0.2.0")) == []


def test_list_differences_reports_other_hash_from_same_release(store):
    plan = make_plan(store)
    [difference] = plan.list_differences(create_model(plan, step=1, data_sha256="0"))
    assert difference.startswith("the store was")


def test_list_differences_reports_other_examples_from_earlier_release(store):
    plan = make_plan(store)
    model = create_model(plan, step=1, data_sha256="0", release="0.2.0")
    [difference] = plan.list_differences(replace(model, fingerprints=model.fingerprints[1:]))
    assert difference.startswith("the store was")


def create_token_plan(store, token_value):
    """Return a plan on constant tokens, which stand in for one processor's encoder output."""
    tokens = np.full((len(store.inputs), 1, 1), token_value, np.float16)
    token_store = replace(store, tokens=tokens).with_token_inputs()
    vars(token_store)["fingerprints"] = store.fingerprints
    return replace(make_plan(store), store=token_store)


def test_default_run_name_ignores_encoder_output(store):
    assert (
        create_token_plan(store, 0).default_run_name == create_token_plan(store, 1).default_run_name
    )


@pytest.mark.parametrize("remaining_steps", [0, 5])
def test_photo_run_of_second_release_is_resumed(store, tmp_path, monkeypatch, remaining_steps):
    monkeypatch.chdir(tmp_path)
    plan = create_token_plan(store, 0)
    step = plan.recipe.meta.steps - remaining_steps
    model = create_model(
        plan, step=step, data_sha256=plan.store.legacy_data_sha256, release="0.2.0"
    )
    directory = Path("runs", f"{plan.source_slug}-pretrained-0a1b2c")
    with RunDirectory.open(directory, plan) as run:
        run.save_checkpoint(Checkpoint.from_initial_model(model))
        resumed_model = run.load_latest_checkpoint().model
    assert find_run_directory(plan, None) == directory
    assert resumed_model.step == step
    assert resumed_model.provenance == plan.provenance
