"""Images in the forms in which people save them, each compared with its clean original."""

import io
import struct
import sys
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageOps

from reptile import Classifier, UserError
from reptile.data.imaging.decoding import decode_image
from reptile.data.sources.synthetic import draw_scribble
from tests.data.imaging.pixels import measure_photo_error, preprocess_drawing, preprocess_photo
from tests.support.images import encode_image, make_photo
from tests.support.shared_data import SHARED_CASES, requires_shared_data

PHOTO = make_photo(0)
HEIC_FILE = Path(__file__).parents[1] / "turned.heic"  # PHOTO, stored rotated


def encode_with_exif_rotation(image, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(image.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif)


def convert_to_16_bits(image, scale=257):
    return Image.fromarray(np.asarray(image).astype(np.uint16) * scale)


def make_background_transparent(image, stroke_color):
    strokes = Image.new("RGBA", image.size, stroke_color)
    strokes.putalpha(ImageOps.invert(image))
    return strokes


def paste_on_page(image, size, position, mode="L", color=255):
    page = Image.new(mode, size, color)
    page.paste(image, position)
    return page


def make_page(image):
    return paste_on_page(image.resize((320, 320)), (900, 700), (400, 90))


def make_page_with_shape(image, shape_name, *arguments, **options):
    page = make_page(image)
    getattr(ImageDraw.Draw(page), shape_name)(*arguments, **options)
    return page


def make_page_with_title_bar(image):
    return make_page_with_shape(image, "rectangle", (0, 0, 900, 45), 40)


def make_page_on_desk(image):
    page = paste_on_page(image.resize((320, 320)), (560, 500), (120, 90))
    return paste_on_page(page, (900, 700), (150, 90), color=40)


def make_page_in_shadow(image):
    lighting = Image.new("L", (900, 700), 255)
    ImageDraw.Draw(lighting).rectangle((560, 250, 900, 700), 170)
    return ImageChops.multiply(make_page(image), lighting)


def add_white_eraser_mark(image):
    strokes = make_background_transparent(image.resize((320, 320)), "black")
    eraser_mark = Image.new("RGBA", strokes.size)
    ImageDraw.Draw(eraser_mark).ellipse((0, 0, 200, 200), "white")
    return Image.alpha_composite(eraser_mark, strokes)


def photograph_page(page):
    reflectance = 0.3 + 0.7 * np.asarray(page) / 255
    noise = np.random.default_rng(0).normal(0, 4, reflectance.shape)
    lighting = np.linspace(120, 220, 900) + noise
    return encode_image(Image.fromarray((lighting * reflectance).astype(np.uint8)), "JPEG")


def encode_fax(image):
    return encode_image(image.resize((420, 210)).convert("1", dither=0), "TIFF", dpi=(200, 100))


def enlarge_image(image, factor):
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)


IMAGE_FORMS = {
    "jpeg": lambda image: encode_image(image, "JPEG", quality=90),
    "webp": lambda image: encode_image(image, "WEBP", quality=95),
    "bmp": lambda image: encode_image(image, "BMP"),
    "tiff": lambda image: encode_image(image, "TIFF", compression="tiff_lzw"),
    "gif": lambda image: encode_image(image, "GIF"),
    "palette": lambda image: encode_image(image.convert("RGB").quantize()),
    "rgb": lambda image: encode_image(image.convert("RGB")),
    "opaque alpha": lambda image: encode_image(image.convert("RGBA")),
    "cmyk jpeg": lambda image: encode_image(image.convert("CMYK"), "JPEG", quality=95),
    "cmyk tiff": lambda image: encode_image(image.convert("CMYK"), "TIFF"),
    "exif jpeg": lambda image: encode_with_exif_rotation(image, "JPEG"),
    "exif png": lambda image: encode_with_exif_rotation(image, "PNG"),
    "exif tiff": lambda image: encode_with_exif_rotation(image, "TIFF"),
    "exif pil": lambda image: Image.open(io.BytesIO(encode_with_exif_rotation(image, "JPEG"))),
    "large": lambda image: encode_image(enlarge_image(image, 40), "JPEG"),
    "array": np.asarray,
    "float array": lambda image: np.asarray(image) / 255,
    "int64 array": lambda image: np.asarray(image).astype(np.int64),
    "16-bit array": lambda image: np.asarray(image).astype(np.uint16) * 257,
    "BytesIO": lambda image: io.BytesIO(encode_image(image)),
    "bytearray": lambda image: bytearray(encode_image(image)),
}
DRAWING_FORMS = IMAGE_FORMS | {
    "1-bit": lambda image: encode_image(image.convert("1")),
    "16-bit png": lambda image: encode_image(convert_to_16_bits(image)),
    "12 of 16 bits": lambda image: encode_image(convert_to_16_bits(image, 16), "TIFF"),
    "light on dark": lambda image: encode_image(ImageOps.invert(image)),
    "gray paper": lambda image: encode_image(image.point(lambda level: 50 + level // 4)),
    "blue on yellow": lambda image: encode_image(ImageOps.colorize(image, "blue", "lightyellow")),
    "black on transparent": lambda image: encode_image(make_background_transparent(image, "black")),
    "white on transparent": lambda image: encode_image(make_background_transparent(image, "white")),
    "gray with alpha": lambda image: encode_image(
        make_background_transparent(image, "black").convert("LA")
    ),
    "transparent gif": lambda image: encode_image(image, "GIF", transparency=255),
    "page on transparent": lambda image: encode_image(
        paste_on_page(image, (200, 150), (9, 9), "RGBA", (0, 0, 0, 0))
    ),
    "wide margins": lambda image: encode_image(paste_on_page(image, (900, 900), (420, 420))),
    "off center": lambda image: encode_image(paste_on_page(image, (500, 90), (430, 3))),
    "no margins": lambda image: encode_image(image.crop(ImageOps.invert(image).getbbox())),
    "photographed": lambda image: photograph_page(make_page(image)),
    "on a desk": lambda image: photograph_page(make_page_on_desk(image)),
    "corner of a desk": lambda image: photograph_page(
        make_page_with_shape(image, "polygon", [0, 0, 130, 0, 0, 60], 0)
    ),
    "hard shadow": lambda image: photograph_page(make_page_in_shadow(image)),
    "title bar": make_page_with_title_bar,
    "dark window": lambda image: ImageOps.invert(make_page_with_title_bar(image)),
    "framed": lambda image: make_page_with_shape(image, "rectangle", (0, 0, 899, 699), outline=0),
    "scanner edge": lambda image: make_page_with_shape(image, "rectangle", (0, 0, 12, 700), 0),
    "fax": encode_fax,
    "white eraser mark": add_white_eraser_mark,
}


@pytest.fixture(scope="module")
def drawings():
    return [draw_scribble(alphabet, 0, 0) for alphabet in range(8)]


@pytest.fixture(scope="module")
def classifier(drawings):
    return Classifier().fit(drawings, range(len(drawings)))


@pytest.fixture(scope="module", params=DRAWING_FORMS)
def saved_drawings(request, drawings):
    return [DRAWING_FORMS[request.param](drawing) for drawing in drawings]


def test_drawing_pixels_match_original_in_any_form(drawings, saved_drawings):
    for original, saved in zip(drawings, saved_drawings, strict=True):
        assert abs(preprocess_drawing(saved) - preprocess_drawing(original)).mean() < 10


def test_drawing_keeps_label_in_any_form(classifier, saved_drawings):
    assert classifier.predict(saved_drawings).tolist() == list(range(len(saved_drawings)))


@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_photo_pixels_match_original_in_any_form(form):
    assert measure_photo_error(IMAGE_FORMS[form](PHOTO), PHOTO).mean() < 8


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF"])
@pytest.mark.parametrize("retained_fraction", [0, 0.1, 0.7])
def test_decode_image_rejects_truncated_file(image_format, retained_fraction):
    content = encode_image(PHOTO, image_format)
    with pytest.raises(UserError, match="the-file"):
        preprocess_photo(content[: int(retained_fraction * len(content))])


def test_decode_image_rejects_unloaded_image_of_closed_file(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    with Image.open(tmp_path / "photo.png") as image:
        pass
    with pytest.raises(UserError, match="was closed"):
        preprocess_photo(image)


def test_decode_image_rejects_png_with_flipped_bit():
    content = bytearray(encode_image(PHOTO, compress_level=0))
    content[len(content) // 2] ^= 1
    with pytest.raises(UserError, match="corrupt"):
        preprocess_photo(bytes(content))


def test_decode_image_rejects_excessive_size_in_header():
    content = bytearray(encode_image(PHOTO))
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UserError, match="400000000 pixels"):
        preprocess_photo(bytes(content))


@pytest.mark.parametrize(
    "array", [np.zeros((3, 9, 9)), np.full((9, 9), np.nan), np.full((9, 9), -1.0)]
)
def test_decode_image_rejects_invalid_array(array):
    with pytest.raises(UserError, match="the-file"):
        preprocess_photo(array)


@pytest.mark.parametrize("value", [None, 3, {"path": "a.png"}, io.StringIO("text")])
def test_decode_image_names_unsupported_type(value):
    with pytest.raises(ValueError, match=type(value).__name__):
        decode_image(value, "photo")


def test_decode_image_reads_open_file_repeatedly(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    with (tmp_path / "photo.png").open("rb") as file:
        images = [decode_image(file, "photo") for _ in range(2)]
    assert [image.tobytes() for image in images] == [PHOTO.tobytes()] * 2


def test_decode_image_rejects_closed_file_object():
    file = io.BytesIO(encode_image(PHOTO))
    file.close()
    with pytest.raises(ValueError, match="closed file"):
        decode_image(file, "photo")


@pytest.mark.parametrize(
    "exif_entry",
    [
        pytest.param(struct.pack("<HHI4s", 0x011A, 2, 3, b"72\0\0"), id="resolution as text"),
        pytest.param(struct.pack("<HHIf", 0x0131, 11, 1, 1.5), id="software as number"),
        pytest.param(struct.pack("<HHI4s", 0x0128, 2, 3, b"in\0\0"), id="unit as text"),
    ],
)
def test_decode_image_applies_orientation_despite_malformed_exif(exif_entry):
    orientation_entry = struct.pack("<HHII", 0x0112, 3, 1, 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + exif_entry + bytes(4)
    content = encode_image(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    assert measure_photo_error(content, PHOTO).mean() < 8


def test_decode_image_applies_heic_orientation():
    assert measure_photo_error(HEIC_FILE, PHOTO).mean() < 8


def test_decode_image_names_missing_heic_decoder(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        decode_image(HEIC_FILE, "photo")


def test_decode_image_restores_warning_filters_after_overlapping_calls():
    def start_blocked_decoding(executor):
        has_entered = threading.Event()
        may_continue = threading.Event()

        def wait_for_exif():
            has_entered.set()
            may_continue.wait(30)
            return {}

        image = PHOTO.copy()
        image.getexif = wait_for_exif
        future = executor.submit(decode_image, image, "photo")
        assert has_entered.wait(30)
        return may_continue, future

    expected_filters = list(warnings.filters)
    with ThreadPoolExecutor(2) as executor:
        for may_continue, future in [start_blocked_decoding(executor) for _ in range(2)]:
            may_continue.set()
            future.result()
    assert warnings.filters == expected_filters


@requires_shared_data
def test_classifier_labels_shared_notebook_and_exif_cases():
    classifier = Classifier().fit_folder(SHARED_CASES / "notebook" / "examples")
    pages = sorted(SHARED_CASES.glob("notebook/queries/*"))
    exif_files = sorted(SHARED_CASES.glob("exif-*"))
    expected = [page.name.split("-")[0] for page in pages] + ["character03"] * len(exif_files)
    assert classifier.predict(pages + exif_files).tolist() == expected
