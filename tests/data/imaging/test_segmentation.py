from statistics import fmean

import pytest
from PIL import Image, ImageDraw

from reptile import Classifier
from reptile.data.imaging.ink import extract_foreground, normalize_drawing
from reptile.data.imaging.segmentation import segment_page
from reptile.data.imaging.transforms import convert_to_pixels
from tests.support.page_images import (
    PAGE_STYLES,
    draw_cropped_characters,
    draw_symbol,
    photograph_drawing,
)


@pytest.mark.slow
def test_segmentation_keeps_label_of_photographed_drawing(symbol_classifier):
    accuracies = {}
    for style_index, (style, options) in enumerate(PAGE_STYLES.items()):
        labels = [(style_index + offset) % 20 for offset in range(0, 20, 3)]
        pages = []
        for label in labels:
            drawing = draw_symbol(label, stroke_width=6 if label % 2 else 14)
            pages.append(photograph_drawing(drawing, [style_index, label], **options))
        accuracies[style] = symbol_classifier.score(pages, labels)
    assert fmean(accuracies.values()) >= 0.95, accuracies
    assert min(accuracies.values()) > 0.85, accuracies  # at most one of a style's 7 pages is wrong


@pytest.mark.slow
@pytest.mark.parametrize("style", ["distant spots", "squared, pencil", "red margin"])
def test_segmentation_keeps_dot_of_letter_i(style):
    letter_l = Image.new("L", (300, 300), 255)
    ImageDraw.Draw(letter_l).line([(140, 120), (150, 130), (146, 260), (165, 270)], 0, 12)
    letter_i = letter_l.copy()
    ImageDraw.Draw(letter_i).circle((148, 55), 8, 0)
    pages = [
        photograph_drawing(letter, seed, **PAGE_STYLES[style])
        for seed, letter in enumerate([letter_l, letter_i] * 2)
    ]
    classifier = Classifier().fit([letter_l, letter_i], ["l", "i"])
    assert classifier.predict(pages).tolist() == ["l", "i", "l", "i"]


@pytest.mark.parametrize("stroke_width", [2, 4, 5, 6, 7, 10])
@pytest.mark.parametrize(
    "vertices", ["27 52 77 27", "22 72 77 27 22 25 75 55 52 57", "22 72 77 27 22 77 72 27"]
)
def test_segmentation_keeps_drawing_of_straight_lines(vertices, stroke_width):
    image = Image.new("L", (1024, 1024), 255)
    points = [(110 * int(x), 110 * int(y)) for x, y in vertices.split()]
    ImageDraw.Draw(image).line(points, 0, 4 * stroke_width, joint="curve")
    image = image.reduce(4)
    expected = normalize_drawing(extract_foreground(image), 48, crop=True).astype(int)
    assert abs(convert_to_pixels(image, "ink", (48, 48, 1), crop=True) - expected).mean() < 5


@pytest.mark.parametrize("extra_width", [0, 3, 8])
def test_segment_page_removes_nothing_from_tightly_cropped_character(extra_width):
    assert not any(map(segment_page, draw_cropped_characters(extra_width)))
