"""The contract of `Preprocessor`, for each kind that needs no download."""

import pickle

import numpy as np
import pytest

from reptile import UserError
from reptile.config import Recipe
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors import SerializedExample, create_preprocessor
from reptile.data.sources.synthetic import draw_scribble
from tests.support.images import make_photo

DRAWING_SPEC = InputSpec(kind="ink", shape=(28, 28, 1), crop=True)
PHOTO_SPEC = InputSpec(kind="photo", shape=(16, 16, 3))
FEATURE_SPEC = InputSpec(kind="features", shape=(3,))

for_each_kind = pytest.mark.parametrize(
    ("input_spec", "raw"),
    [
        (DRAWING_SPEC, draw_scribble(0, 0, 0)),
        (PHOTO_SPEC, make_photo(0)),
        (FEATURE_SPEC, [1, 2, 3]),
    ],
    ids=["drawing", "photo", "features"],
)


@for_each_kind
def test_preprocessor_gives_same_input_for_store_support_and_query(input_spec, raw):
    preprocessor = create_preprocessor(input_spec)
    stored_input = preprocessor.load_for_store(raw).stored_input
    query_input, is_valid = preprocessor.load_query(raw, validate=True, reject_photos=False)
    assert stored_input.shape == input_spec.shape
    assert np.array_equal(preprocessor.load_example(raw).network_input, stored_input)
    assert np.array_equal(query_input, stored_input)
    assert is_valid


@for_each_kind
def test_load_example_restores_serialized_example(input_spec, raw):
    preprocessor = create_preprocessor(input_spec)
    example = preprocessor.load_example(raw)
    restored = preprocessor.load_example(SerializedExample(example.serialized))
    assert np.array_equal(restored.network_input, example.network_input)


@pytest.mark.parametrize("input_spec", [DRAWING_SPEC, PHOTO_SPEC, FEATURE_SPEC, TOKEN_SPEC])
def test_preprocessor_survives_pickling(input_spec):
    preprocessor = create_preprocessor(input_spec)
    assert pickle.loads(pickle.dumps(preprocessor)) == preprocessor


@pytest.mark.parametrize(
    ("input_spec", "expected"),
    [
        (DRAWING_SPEC, {}),
        (PHOTO_SPEC, {"augment.rotated_classes": False, "network.stem": "strided"}),
        (FEATURE_SPEC, {"augment.rotated_classes": False, "network.backbone": "mlp"}),
        (TOKEN_SPEC, {"augment.rotated_classes": False}),
    ],
)
def test_get_unsupported_settings_returns_replacement_values(input_spec, expected):
    recipe = Recipe().with_overrides({"augment.rotated_classes": True, "network.stem": "fixed"})
    assert create_preprocessor(input_spec).get_unsupported_settings(recipe) == expected


def test_get_unsupported_settings_rejects_token_drop_for_pixels():
    recipe = Recipe().with_overrides({"augment.token_drop": 0.5})
    with pytest.raises(UserError, match="token_drop"):
        create_preprocessor(PHOTO_SPEC).get_unsupported_settings(recipe)
