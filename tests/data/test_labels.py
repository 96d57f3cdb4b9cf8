from enum import Enum

import numpy as np
import pytest
from numpy.dtypes import StringDType

from reptile import UserError
from reptile.data.labels import reject_continuous_labels, validate_label_types, validate_labels

Animal = Enum("Animal", {"CAT": "cat", "NAN": "nan"})


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "nan"],
        [["cat"], ["nan"]],
        [Animal.CAT, Animal.NAN],
        np.array([b"cat", b"nan"]),
        np.array(["cat", "nan"], object),
        np.array(["cat", "nan"], StringDType()),
    ],
    ids=["list", "column", "enum", "bytes", "object", "StringDType"],
)
def test_validate_labels_returns_unicode_array_for_text(labels):
    validated = validate_labels(labels, 2)
    assert validated.dtype.kind == "U"
    assert validated.tolist() == ["cat", "nan"]


@pytest.mark.parametrize(
    "labels",
    [
        ["a", None],
        [1, float("nan")],
        np.array([1, np.nan]),
        np.array(["a", None], StringDType(na_object=None)),
        np.array(["a", np.nan], StringDType(na_object=np.nan)),
    ],
)
def test_validate_labels_names_row_of_missing_label(labels):
    with pytest.raises(UserError, match="missing in rows 1"):
        validate_labels(labels, 2)


def test_validate_labels_rejects_wrong_count():
    with pytest.raises(UserError, match=r"3 examples but the labels have shape \(2,\)"):
        validate_labels([0, 1], 3)


def test_validate_labels_rejects_mixed_types():
    with pytest.raises(UserError, match="mix text and numbers"):
        validate_labels(["a", 1], 2)


def test_reject_continuous_labels_raises_for_decimal_commas():
    with pytest.raises(UserError, match=r"20 values from 0\.5 to 19\.5"):
        reject_continuous_labels([f"{index},5" for index in range(20)])


def test_validate_label_types_rejects_numbers_for_text_classes():
    with pytest.raises(UserError, match="like 'a', but these labels are like 1"):
        validate_label_types(np.array(["a"]), np.array([1]))
