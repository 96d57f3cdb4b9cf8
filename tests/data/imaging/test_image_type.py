import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from tests.support.page_images import PAGE_STYLES, draw_symbol, photograph_drawing
from tests.support.shared_data import SHARED_DATA, requires_shared_data

LABELS = np.arange(12) // 2


def make_steel_photo(seed):
    """Return a gray close-up of brushed metal with two scratches."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(128, rng.uniform(10, 25), (200, 200)).astype(np.uint8)
    image = Image.fromarray(noise).filter(ImageFilter.GaussianBlur((0.6, 2)))
    for x in rng.uniform(20, 180, 2):
        level = int(128 + rng.choice([-1, 1]) * rng.uniform(25, 70))
        ImageDraw.Draw(image).line((x, 30, x + rng.normal(0, 8), 170), level, 4)
    return image


def test_classifier_accepts_whiteboard_with_glare(symbol_classifier):
    y, x = np.mgrid[:600, :800]
    whiteboard = 190 + 50 * np.exp(-((x - 660) ** 2 + (y - 110) ** 2) / 3200)
    whiteboard[100:500, 100:500] *= np.asarray(draw_symbol(3)) / 255
    [prediction] = symbol_classifier.judge([whiteboard.astype(np.uint8)])
    assert (prediction.label, prediction.match) == (3, True)


@pytest.mark.slow
def test_build_detects_gray_textures_as_photos(build_store):
    photos = [make_steel_photo(seed) for seed in range(len(LABELS))]
    assert build_store((photos, LABELS), size=28).preprocessing.kind == "photo"


@pytest.mark.slow
def test_build_detects_photographed_drawings_as_ink(build_store):
    styles = list(PAGE_STYLES.values())[: len(LABELS)]
    pages = [
        photograph_drawing(draw_symbol(seed), seed, **style) for seed, style in enumerate(styles)
    ]
    assert build_store((pages, LABELS)).preprocessing.kind == "ink"


@requires_shared_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_kind", "class_count"),
    [("grocery", "photo", 81), ("signs", "photo", 43), ("maths", "ink", 18)],
)
def test_build_detects_kind_of_published_dataset(build_store, name, expected_kind, class_count):
    store = build_store(SHARED_DATA / f"{name}.zip", size=28)
    assert (store.preprocessing.kind, len(store.names)) == (expected_kind, class_count)
