"""Preprocessing of one image with the default settings."""

from reptile.data.imaging.decoding import decode_image
from reptile.data.imaging.transforms import convert_to_pixels
from reptile.data.parallel_reader import LazyInput


def preprocess_drawing(image_input):
    return _preprocess_image(image_input, "ink", (28, 28, 1))


def preprocess_photo(image_input):
    return _preprocess_image(image_input, "photo", (32, 32, 3))


def measure_photo_error(image_input, original):
    return abs(preprocess_photo(image_input) - preprocess_photo(original))


def _preprocess_image(image_input, kind, shape):
    image = LazyInput("the-file", image_input).load(lambda content: decode_image(content, kind))
    return convert_to_pixels(image, kind, shape, crop=kind == "ink").astype(float)
