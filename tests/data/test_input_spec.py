import json

import pytest

from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.input_spec import ColumnSpec, InputSpec, TableSchema

SCHEMA = TableSchema(
    task="site",
    target=ColumnSpec(name="score", mean=2, scale=3),
    order="day",
    features=(
        ColumnSpec(name="day", kind="date", has_missing_values=True),
        ColumnSpec(name="ward", kind="text", categories=("north", "south")),
    ),
)


@pytest.mark.parametrize(
    "input_spec",
    [
        InputSpec(kind="ink", shape=(28, 28, 1), crop=True),
        TOKEN_SPEC,
        InputSpec(kind="features", shape=(4,), table=SCHEMA),
    ],
)
def test_from_dict_restores_json_of_to_dict(input_spec):
    assert InputSpec.from_dict(json.loads(json.dumps(input_spec.to_dict()))) == input_spec


def test_from_dict_accepts_null_fields_of_saved_models():
    saved = {"kind": "photo", "shape": [8, 8, 3], "crop": False, "encoder": None, "table": None}
    assert InputSpec.from_dict(saved) == InputSpec(kind="photo", shape=(8, 8, 3))
