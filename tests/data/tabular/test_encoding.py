from reptile.data.input_spec import ColumnSpec
from reptile.data.tabular.encoding import describe_unusable_cells, encode_features
from reptile.data.tabular.frame import ColumnTable

COLUMNS = [
    ColumnSpec(name="smoker", kind="text", categories=("false", "true")),
    ColumnSpec(name="sex", kind="text", categories=("f", "m")),
]
TABLE = ColumnTable.from_source({"smoker": [1, 0], "sex": ["0", "male"]})


def test_encode_features_accepts_other_spellings_only_for_booleans():
    assert encode_features(TABLE, COLUMNS).tolist() == [[0, 1, 0, 0], [1, 0, 0, 0]]


def test_describe_unusable_cells_names_column_without_known_value():
    [message] = describe_unusable_cells(TABLE, COLUMNS)
    assert "sex has no effect" in message
