import hashlib

import numpy as np
import pytest
from PIL import Image

from reptile.data.imaging.ink import extract_foreground, isolate_drawing, normalize_drawing
from reptile.data.imaging.transforms import reduce_to_working_size
from reptile.data.sources.synthetic import draw_scribble
from tests.data.imaging.pixels import preprocess_drawing
from tests.support.page_images import draw_cropped_characters


def make_page(form):
    """Use only integer arithmetic, so that the page is the same on every platform."""
    y, x = np.mgrid[:1100, :2100] if form == "large" else np.mgrid[:300, :400]
    is_ring = abs((x - 210) ** 2 + (y - 140) ** 2 - 60**2) < 500
    is_bar = (abs(x - y - 50) < 4) & (abs(y - 150) < 90)
    page = np.where(is_ring | is_bar, 30, 220)
    if form == "framed":
        page[:20] = 40
    if form == "shaded":
        page[:, :3] = 30
        page[148:152] = 30
        page = page * (800 - x) // 800
    return Image.fromarray(page.astype(np.uint8))


@pytest.mark.parametrize(
    ("form", "expected_digest"),
    [
        ("plain", "9aa428cd2e1acc98"),
        ("framed", "9aa428cd2e1acc98"),
        ("shaded", "e4d120c415bc3f41"),
        ("large", "416b4403084fd039"),
    ],
)
def test_fingerprint_preprocessing_is_frozen(form, expected_digest):
    foreground = extract_foreground(reduce_to_working_size(make_page(form), 1))
    pixels = [normalize_drawing(foreground, 28, crop=crop) for crop in (True, False)]
    assert hashlib.sha256(np.array(pixels).tobytes()).hexdigest()[:16] == expected_digest


@pytest.mark.parametrize("extra_width", [0, 3, 8])
def test_isolate_drawing_removes_nothing_from_tightly_cropped_character(extra_width):
    assert not any(map(isolate_drawing, draw_cropped_characters(extra_width)))


@pytest.mark.slow
def test_normalize_drawing_handles_very_long_strip():
    assert preprocess_drawing(draw_scribble(0, 0, 0).resize((16_000, 600))).max() == 255
