import io
import struct
import zlib
from itertools import product

import numpy as np
import pytest
import tifffile
from PIL import Image

from reptile.data.imaging.decoding import decode_image
from tests.data.imaging.pixels import measure_photo_error
from tests.support.images import encode_image, make_photo

PHOTO = make_photo(0)
GRAY_PHOTO = PHOTO.convert("L")


def scale_to_bits(image, bit_count):
    return np.asarray(image, np.uint16) << (bit_count - 8)


def encode_gray_png(samples):
    return encode_image(Image.fromarray(samples))


def encode_48_bit_png(samples):
    """Pillow cannot write this format."""

    def pack_chunk(chunk_type, body):
        checksum = zlib.crc32(chunk_type + body)
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", samples.shape[1], len(samples), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(pack_chunk(*chunk) for chunk in chunks)


def encode_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


@pytest.mark.parametrize("white_level", [1, 255])
def test_decode_image_clips_float_overshoot(white_level):
    samples = np.asarray(PHOTO) / 255
    samples[0, :2, 0] = [1.01, -0.01]
    assert measure_photo_error(white_level * samples, PHOTO).mean() < 1


def test_decode_image_scales_16_bit_gray_exactly():
    content = encode_gray_png(np.asarray(GRAY_PHOTO, np.uint16) * 257)
    assert measure_photo_error(content, GRAY_PHOTO).max() == 0


@pytest.mark.parametrize("bit_count", [10, 12, 14])
def test_decode_image_infers_bit_depth_of_gray_file(bit_count):
    content = encode_gray_png(scale_to_bits(GRAY_PHOTO, bit_count))
    assert measure_photo_error(content, GRAY_PHOTO).max() <= 2


@pytest.mark.parametrize("bit_count", [10, 12, 14, 16])
def test_decode_image_infers_bit_depth_of_color_file(bit_count):
    samples = scale_to_bits(PHOTO, bit_count)
    files = [encode_48_bit_png(samples)]
    for byte_order, compression in product("<>", (None, "zlib")):
        files.append(encode_tiff(samples, byteorder=byte_order, compression=compression))
    for opacity in (2**bit_count - 1, 2**16 - 1):
        rgba = np.dstack([samples, np.full(samples.shape[:2], opacity, np.uint16)])
        files.append(encode_tiff(rgba, photometric="rgb", extrasamples=["unassalpha"]))
    for content in files:
        assert measure_photo_error(content, PHOTO).max() <= 2


@pytest.mark.parametrize("bit_count", [10, 12, 14])
@pytest.mark.parametrize(
    ("kind", "image", "encode_samples"),
    [
        pytest.param("photo", GRAY_PHOTO, encode_gray_png, id="gray png"),
        pytest.param("photo", PHOTO, encode_48_bit_png, id="color png"),
        pytest.param("photo", PHOTO, encode_tiff, id="color tiff"),
        pytest.param("photo", PHOTO, np.float32, id="float array"),
        pytest.param("ink", GRAY_PHOTO, encode_gray_png, id="drawing"),
    ],
)
def test_decode_image_ignores_hot_pixels(kind, image, encode_samples, bit_count):
    samples = scale_to_bits(image, bit_count)
    expected = np.array(decode_image(encode_samples(samples), kind))
    hot_pixels = ([3, 20], [5, 30])
    samples[hot_pixels] = 65535
    expected[hot_pixels] = 255
    np.testing.assert_array_equal(decode_image(encode_samples(samples), kind), expected)


@pytest.mark.parametrize(
    "highlight",
    [pytest.param([5000, 20000, 65535], id="gradual"), pytest.param([65535] * 9, id="wide")],
)
def test_decode_image_keeps_highlight_of_dark_16_bit_photo(highlight):
    samples = scale_to_bits(GRAY_PHOTO, 12)
    samples[0, : len(highlight)] = highlight
    np.testing.assert_allclose(decode_image(samples, "photo"), samples / 257, atol=0.51)
