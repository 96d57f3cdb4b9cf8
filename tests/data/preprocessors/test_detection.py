import numpy as np
import pytest

from reptile import UserError
from reptile.config import DataConfig
from reptile.data.preprocessors.detection import infer_input_spec, inspect_images
from reptile.data.sources.arrays import to_lazy_inputs
from reptile.data.sources.synthetic import draw_scribble
from tests.support.images import make_photo


def infer_description(images, **settings):
    return str(infer_input_spec(to_lazy_inputs(images), DataConfig(**settings)))


def test_infer_input_spec_keeps_color_of_photos():
    assert infer_description([make_photo(seed) for seed in range(12)]) == "32×32×3 photo"


def test_infer_input_spec_keeps_grayscale_photos_grayscale():
    photos = [make_photo(seed).convert("L") for seed in range(12)]
    assert infer_description(photos, size=20) == "20×20×1 photo"


def test_infer_input_spec_detects_drawings():
    assert infer_description([draw_scribble(0, index, 0) for index in range(4)]) == "28×28×1 ink"


def test_infer_input_spec_rejects_color_for_drawings():
    with pytest.raises(UserError, match="--color"):
        infer_description([make_photo(0)], kind="ink", color=True)


def test_inspect_images_rejects_feature_vectors():
    with pytest.raises(UserError, match="row of features"):
        inspect_images(to_lazy_inputs(np.zeros((3, 5))))
