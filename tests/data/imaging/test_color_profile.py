import struct
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageCms

from reptile.data.imaging.decoding import decode_image
from tests.support.images import encode_image, make_photo

PHOTO = make_photo(0)
D50_WHITE = (0.9642, 1.0, 0.8249)
# Each row is the XYZ of a primary, adapted to D50.
SRGB_PRIMARIES = np.array(
    [[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]]
)
PROPHOTO_PRIMARIES = np.array([[0.7977, 0.2880, 0], [0.1352, 0.7119, 0], [0.0313, 0.0001, 0.8249]])


def pack_fixed_point(values):
    return np.round(np.array(values) * 65536).astype(">i4").tobytes()


def pack_curve(linear_values):
    table = np.round(65535 * linear_values).astype(">u2").tobytes()
    return b"curv" + bytes(4) + struct.pack(">I", len(linear_values)) + table


def pack_profile(device_class, color_space, connection_space, tags):
    """Return an ICC version 2 profile."""
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + pack_fixed_point(D50_WHITE)}
    data_offset = 132 + 12 * len(tags)
    tag_table = struct.pack(">I", len(tags))
    data = b""
    for signature, body in tags.items():
        tag_table += signature + struct.pack(">II", data_offset + len(data), len(body))
        data += body + bytes(-len(body) % 4)
    header = struct.pack(">I4xI", data_offset + len(data), 0x02100000)
    header += device_class + color_space + connection_space + bytes(12) + b"acsp"
    header = header.ljust(68, b"\0") + pack_fixed_point(D50_WHITE)
    return header.ljust(128, b"\0") + tag_table + data


def make_rgb_profile(primaries, linear_values):
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = b"XYZ " + bytes(4) + pack_fixed_point(primary)
        tags[channel + b"TRC"] = pack_curve(linear_values)
    return pack_profile(b"mntr", b"RGB ", b"XYZ ", tags)


def make_neutral_cmyk_profile():
    """Return a profile in which only the black ink absorbs light."""
    corners = [(255 * (1 - black), 128, 128) for *_, black in product((0, 1), repeat=4)]
    identity_curve = bytes(range(256))
    lookup_table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + pack_fixed_point(np.eye(3))
    lookup_table += 4 * identity_curve + np.uint8(corners).tobytes() + 3 * identity_curve
    return pack_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": lookup_table})


def linearize_srgb(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


CURVE_INPUTS = np.linspace(0, 1, 1024)
PROPHOTO_PROFILE = make_rgb_profile(PROPHOTO_PRIMARIES, CURVE_INPUTS**1.8)
LINEAR_GRAY_PROFILE = pack_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": pack_curve(CURVE_INPUTS)})


@pytest.mark.parametrize(
    ("image_format", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("TIFF", "RGB"), ("JPEG", "RGB")]
)
def test_decode_image_converts_prophoto_to_srgb(image_format, mode):
    expected = np.full((16, 16, 3), (230, 120, 40))
    xyz = linearize_srgb(expected / 255) @ SRGB_PRIMARIES
    prophoto = (xyz @ np.linalg.inv(PROPHOTO_PRIMARIES)) ** (1 / 1.8)
    image = Image.fromarray(np.uint8(np.round(255 * prophoto))).convert(mode)
    content = encode_image(image, image_format, icc_profile=PROPHOTO_PROFILE)
    np.testing.assert_allclose(decode_image(content, "photo"), expected, atol=4)


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_decode_image_applies_cmyk_profile(image_format):
    image = Image.new("CMYK", (16, 16), (255, 0, 0, 128))
    content = encode_image(image, image_format, icc_profile=make_neutral_cmyk_profile())
    np.testing.assert_allclose(decode_image(content, "photo"), 119, atol=3)  # L* = 50


@pytest.mark.parametrize("level", [np.uint8(128), np.uint16(128 * 257)], ids=["8-bit", "16-bit"])
def test_decode_image_applies_gray_profile(level):
    image = Image.fromarray(np.full((8, 8), level))
    content = encode_image(image, icc_profile=LINEAR_GRAY_PROFILE)
    np.testing.assert_allclose(decode_image(content, "photo"), np.full((8, 8), 188), atol=1)


@pytest.mark.parametrize(
    "icc_profile",
    [
        pytest.param(None, id="absent"),
        pytest.param(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), id="sRGB"),
        pytest.param(
            make_rgb_profile(SRGB_PRIMARIES, linearize_srgb(CURVE_INPUTS)), id="tabulated sRGB"
        ),
        pytest.param(PROPHOTO_PROFILE[:100], id="corrupt"),
        pytest.param(make_neutral_cmyk_profile(), id="other mode"),
    ],
)
def test_decode_image_keeps_pixels_without_applicable_profile(icc_profile):
    content = encode_image(PHOTO, icc_profile=icc_profile)
    assert decode_image(content, "photo").tobytes() == PHOTO.tobytes()


def test_decode_image_does_not_convert_its_own_result_again():
    image = decode_image(encode_image(PHOTO, icc_profile=PROPHOTO_PROFILE), "photo")
    assert decode_image(image, "photo").tobytes() == image.tobytes()


def test_decode_image_ignores_profile_of_drawing():
    content = encode_image(PHOTO, icc_profile=PROPHOTO_PROFILE)
    assert decode_image(content, "ink").tobytes() == PHOTO.tobytes()
