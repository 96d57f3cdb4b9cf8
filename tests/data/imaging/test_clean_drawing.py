import pytest
from PIL import Image, ImageDraw, ImageOps

from reptile.data.imaging import segmentation
from reptile.data.imaging.image_type import ANALYSIS_SIZE, is_blank_image, is_invalid_query
from tests.data.imaging.pixels import preprocess_drawing
from tests.support.page_images import draw_symbol

SYMBOL = draw_symbol(0)
LINE_COLOR = (130, 165, 215)


def make_page(clutter=None, stroke_color="black", background_color="white"):
    page = Image.new("RGB", (1200, 900), background_color)
    draw = ImageDraw.Draw(page)
    if clutter == "ruled lines":
        for y in range(60, 860, 45):
            draw.line((50, y, 1150, y), LINE_COLOR, 2)
    if clutter == "baseline":
        draw.line((0, 600, 1200, 600), LINE_COLOR, 2)
    if clutter == "spot":
        draw.circle((80, 80), 8, "black")
    if stroke_color:
        page.paste(stroke_color, (600, 400), ImageOps.invert(SYMBOL))
    return page


def measure_symbol_error(page):
    return abs(preprocess_drawing(page) - preprocess_drawing(SYMBOL)).mean()


def test_clean_drawing_is_never_segmented_at_full_size(monkeypatch):
    segmented_lengths = []
    separate_background = segmentation.separate_background

    def record_length(image):
        segmented_lengths.append(max(image.size))
        return separate_background(image)

    monkeypatch.setattr(segmentation, "separate_background", record_length)
    page = make_page()
    preprocess_drawing(page)
    assert not is_invalid_query(page, "ink", reject_photos=True)
    assert max(segmented_lengths) <= ANALYSIS_SIZE


@pytest.mark.parametrize(
    ("stroke_color", "background_color"),
    [("black", "white"), ("yellow", "white"), ("white", "navy"), ("red", "gray")],
)
def test_clean_drawing_matches_original_in_any_color(stroke_color, background_color):
    assert measure_symbol_error(make_page(None, stroke_color, background_color)) < 3


@pytest.mark.parametrize("clutter", ["ruled lines", "baseline", "spot"])
def test_clutter_is_removed_from_clean_page(clutter):
    assert measure_symbol_error(make_page(clutter)) < 5


@pytest.mark.parametrize("clutter", [None, "ruled lines"])
def test_is_blank_image_detects_empty_clean_page(clutter):
    assert is_blank_image(make_page(clutter, stroke_color=None), "ink")
