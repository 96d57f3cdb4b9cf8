import pytest

from reptile import Classifier, UserError
from tests.inference.drawings import make_drawings
from tests.support.images import make_labeled_photo

PHOTOS = [make_labeled_photo(label, 0) for label in range(2)]


def test_select_model_rejects_photos_for_drawing_model():
    with pytest.raises(UserError, match="for drawings, but the examples are photographs"):
        Classifier("handwriting").fit(PHOTOS, [0, 1])


def test_select_model_rejects_drawings_for_photo_model(encoder):
    with pytest.raises(UserError, match="for photographs, but the examples are drawings"):
        Classifier("photographs").fit(*make_drawings(range(4), range(3)))


def test_select_model_accepts_mismatch_when_kind_is_set():
    classifier = Classifier("handwriting", kind="ink").fit(PHOTOS, [0, 1])
    assert classifier.predict(PHOTOS).tolist() == [0, 1]


def test_select_model_rejects_unknown_kind():
    with pytest.raises(UserError, match="kind must be 'ink' or 'photo'; got 'video'"):
        Classifier(kind="video").fit(PHOTOS, [0, 1])
