import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from reptile import Store, UserError
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.preprocessors import images

# These sources use no random numbers, so that their hashes are the same everywhere.
LABELS = np.arange(24) // 3
PHOTOS = (np.arange(24 * 16 * 16 * 3).reshape(24, 16, 16, 3) ** 2 % 251).astype(np.uint8)


def draw_cross(index):
    pixels = np.full((40, 40), 255, np.uint8)
    pixels[5 + index : 8 + index, 4:36] = 0
    pixels[4:36, 30 - index : 33 - index] = 0
    return pixels


def make_table():
    rows = np.arange(64)
    return {
        "task": rows // 8,
        "day": rows % 8,
        "dose": np.where(rows % 16 == 3, np.nan, rows % 5 / 4),
        "ward": np.where(rows % 3, "north", "süd"),
        "score": rows * 7 % 13,
    }


@pytest.fixture
def build_token_store(build_store, monkeypatch):
    """Build with an encoder that outputs a constant, to imitate different processors."""

    def build(photos, token_value, **options):
        tokens = np.full(TOKEN_SPEC.shape, token_value, np.float16)
        monkeypatch.setattr(images, "prepare_frozen_blocks", lambda: None)
        monkeypatch.setattr(images, "encode_photo", lambda pixels: tokens)
        store = build_store((photos[:6], LABELS[:6]), kind="photo", encoder=True, **options)
        return store.with_token_inputs()

    return build


def test_store_maps_inputs_without_loading_them(store):
    assert store.inputs.shape == (480, 28, 28, 1)
    assert not store.inputs.flags.owndata


def test_describe_counts_classes_by_split(store):
    assert store.describe()["splits"] == {"train": 26, "validation": 6, "test": 8}


def test_store_holds_group_and_paths_of_each_class(store):
    for index, name in enumerate(store.names):
        paths = store.paths[store.offsets[index] : store.offsets[index + 1]]
        assert name.startswith(f"{store.groups[index]}/")
        assert set(paths) == {f"{name}/{drawing}.png" for drawing in range(12)}


def test_store_encodes_names_as_utf8_under_ascii_locale(tmp_path):
    script = (
        f"import sys, numpy, reptile;reptile.build((numpy.eye(2), {['é', '猫']!a}), sys.argv[1])"
    )
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "out.h5"], env=environment, check=True)
    assert Store.open(tmp_path / "out.h5").names.tolist() == ["é", "猫"]


def test_get_class_index_rejects_unknown_split(store):
    with pytest.raises(UserError, match="Unknown split 'dev'"):
        store.get_class_index("dev")


def test_with_token_inputs_raises_without_tokens(store):
    with pytest.raises(UserError, match="--encoder"):
        store.with_token_inputs()


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        pytest.param(
            ([draw_cross(index) for index in range(24)], LABELS),
            {"kind": "ink"},
            "6e11b572505bd8b98eb3e6a82e4e064b6f272ab76d5558c16b8e2ba5660bbf9c",
            id="drawings",
        ),
        pytest.param(
            (PHOTOS, LABELS),
            {"kind": "photo", "size": 16},
            "f72f021976035dea882324fe2a674ea63a5c2f0390feaa8fc37ed1cd143b6962",
            id="photos",
        ),
        pytest.param(
            (np.arange(96).reshape(24, 4) / 8, LABELS),
            {},
            "c8f062361b3f459cb54fe3add67a8f5ffda34822652bce4ef6db3307040dfbc6",
            id="features",
        ),
        pytest.param(
            make_table(),
            {"task": "task", "target": "score", "order": "day"},
            "78322fefe4c2d3dfef03b3f63442ab3d21bcb7413f1efaf3f997cabe96c4ca87",
            id="table",
        ),
    ],
)
def test_data_sha256_matches_released_value(build_store, source, options, expected):
    store = build_store(source, **options)
    assert store.data_sha256 == expected
    assert store.legacy_data_sha256 == expected


def test_data_sha256_ignores_encoder_output(build_token_store):
    expected = build_token_store(PHOTOS, 1).data_sha256
    assert build_token_store(PHOTOS, 2).data_sha256 == expected


def test_data_sha256_of_tokens_ignores_stored_pixel_size(build_token_store):
    expected = build_token_store(PHOTOS, 1).data_sha256
    assert build_token_store(PHOTOS, 1, size=16).data_sha256 == expected


def test_data_sha256_of_tokens_depends_on_pixels(build_token_store):
    original = build_token_store(PHOTOS, 1).data_sha256
    assert build_token_store(255 - PHOTOS, 1).data_sha256 != original


def test_legacy_data_sha256_matches_released_hash_of_tokens(build_token_store):
    store = build_token_store(PHOTOS, 1)
    expected = "695b5f8699248b402a0d358dabf200946be97f1ddc867409d1c5ebc907ec0f26"
    assert store.legacy_data_sha256 == expected
    assert replace(store, inputs=store.inputs + 1).legacy_data_sha256 != store.legacy_data_sha256
