import pytest
from PIL import Image

from reptile import UserError
from reptile.reporting.inspection import describe_file, write_contact_sheet
from tests.support.commands import run_reptile_json
from tests.support.datasets import make_feature_dataset


def test_inspect_command_writes_stored_pixels_to_contact_sheet(store, tmp_path):
    summary = run_reptile_json("inspect", store.path, "--sheet", tmp_path / "sheet.png")
    assert (summary["classes"], summary["examples"]) == (40, 480)
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.crop((0, 0, 56, 56)).reduce(2).tobytes() == store.inputs[0].tobytes()


def test_write_contact_sheet_rejects_feature_store(build_store, tmp_path):
    store = build_store(make_feature_dataset())
    with pytest.raises(UserError, match="feature rows, not images"):
        write_contact_sheet(store.path, tmp_path / "sheet.png", force=False)
    assert not (tmp_path / "sheet.png").exists()


def test_describe_file_resolves_builtin_model_name():
    summary = describe_file("handwriting")
    assert summary["kind"] == "model"
    assert summary["path"].endswith("handwriting.h5")
