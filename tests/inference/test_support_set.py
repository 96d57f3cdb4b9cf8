import pytest
from PIL import Image

from reptile import Classifier, UserError
from tests.inference.drawings import make_drawings
from tests.support.images import write_drawings


def test_fit_rejects_blank_example_by_name(tmp_path):
    Image.new("RGB", (300, 200), "white").save(write_drawings(tmp_path) / "class1" / "empty.jpg")
    with pytest.raises(UserError, match=r"blank: .*class1/empty\.jpg"):
        Classifier().fit_folder(tmp_path)


def test_fit_skips_image_with_conflicting_labels(capsys):
    images, labels = make_drawings(range(2), range(2))
    classifier = Classifier(adapt=False).fit([*images, images[0]], [*labels, 1])
    assert classifier.state.labels.tolist() == [0, 1, 1]
    assert "conflicting labels: example 0 = example 4" in capsys.readouterr().err


def test_fit_rejects_class_of_only_conflicting_images():
    images, labels = make_drawings(range(2), range(2))
    with pytest.raises(UserError, match="conflicting labels: example 0 = example 4"):
        Classifier(adapt=False).fit([*images, images[0]], [*labels, 2])
