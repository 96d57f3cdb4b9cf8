"""Decoding of image files, PIL images and arrays to upright, opaque 8-bit images."""

import io
import os
import re
import struct
import threading
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from .bit_depth import WHITE_LEVELS, convert_array, infer_white_level, may_be_hot_pixels
from .color_profile import convert_to_srgb

ImageInput: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[Any]

WORKING_SIZE = 1024  # pixels; enough to locate and resolve a small drawing on a large page
# Unsupported formats are included, so that their files raise an error instead of being skipped.
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
    | {".pbm", ".pgm", ".ppm", ".heic", ".heif", ".jxl", ".jp2", ".svg"}
)

_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_COLOR_16_BIT_RAW_MODE = re.compile(r"\b[RGBA]+;16[BLN]")
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class _DecodingThresholds:
    max_14_bit_high_byte: int = 63
    min_fax_dpi_ratio: float = 1.5  # horizontal over vertical resolution
    max_fax_dpi_ratio: float = 2.5


@dataclass(frozen=True)
class _TransparencyThresholds:
    min_page_coverage: float = 0.75  # fraction of the visible bounding box that is opaque
    min_page_range: int = 64  # gray levels
    light_stroke_percentile: int = 5  # of the opaque pixels
    min_light_stroke_level: int = 191  # gray level


class _SharedWarningSuppressor:
    """Ignores warnings while any thread is inside the context.

    The filters are global, so separate `catch_warnings` contexts that overlap in time would
    restore each other's filters, and leave all warnings ignored.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._contexts = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._contexts.enter_context(warnings.catch_warnings(action="ignore"))
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._contexts.close()


_warning_suppressor = _SharedWarningSuppressor()
_DECODING = _DecodingThresholds()
_TRANSPARENCY = _TransparencyThresholds()


def decode_image(image_input: ImageInput, kind: str, min_size: int = WORKING_SIZE) -> Image.Image:
    """Decode an image, apply its EXIF orientation and remove its transparency.

    Args:
        image_input: A path, the bytes of a file, a binary file object, a PIL image, or an array of
            shape (height, width) or (height, width, 1, 3 or 4 channels).
        kind: "ink" or "photo". A photo is converted to sRGB. Only a drawing's contrast matters,
            so its ICC profile is ignored and its values may have any range.
        min_size: A JPEG is decoded at the smallest scale that keeps this many pixels on each side.

    Returns:
        An image in mode L or RGB.

    Raises:
        ValueError: If the input is not a valid image. The message is a clause that gives the
            reason, to which the caller adds the input's name.
    """
    stretch_range = kind == "ink"
    try:
        image = _load_image(image_input, min_size, stretch_range=stretch_range)
        icc_profile = image.info.get("icc_profile") if kind == "photo" else None
        profile_mode = _get_profile_mode(image)
        if image.mode.startswith(("I", "F")):
            image = convert_array(np.asarray(image), stretch_range=stretch_range)
        if image.has_transparency_data:
            image = _remove_transparency(image.convert("RGBA"))
        mode = "L" if image.mode in ("1", "L") else "RGB"
        if icc_profile and isinstance(icc_profile, bytes):
            image = convert_to_srgb(image.convert(profile_mode), icc_profile)
        return image.convert(mode)
    except UnidentifiedImageError:
        formats = ", ".join((*_PILLOW_FORMATS, "HEIC"))
        raise ValueError(f"the file is corrupt, or its format is not one of {formats}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(str(error).split(",")[0]) from None
    except (OSError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error) as error:
        reason = getattr(error, "strerror", None) or f"the file is corrupt ({error})"
        raise ValueError(reason) from error


def read_file_object(file: IO[bytes]) -> bytes:
    """Read a binary file object; from its start if it is seekable, as Pillow does.

    Args:
        file: The file. It is left open.

    Returns:
        Its content.

    Raises:
        ValueError: If it is closed, unreadable or in text mode.
    """
    if isinstance(file, io.BytesIO):
        return file.getvalue()  # leaves the position unchanged, so threads may share it
    if isinstance(file, io.TextIOBase):
        raise ValueError(f"{type(file).__name__} is a text file object, not a binary one")
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        return file.read()
    except OSError as error:
        raise ValueError(f"the {type(file).__name__} is not readable ({error})") from error


def _load_image(image_input: ImageInput, min_size: int, *, stretch_range: bool) -> Image.Image:
    if isinstance(image_input, str | os.PathLike):
        image_input = Path(image_input).read_bytes()
    elif hasattr(image_input, "read"):
        image_input = read_file_object(cast("IO[bytes]", image_input))
    if isinstance(image_input, bytes | bytearray):
        image_input = _decode_file(bytes(image_input), min_size)
    if not isinstance(image_input, Image.Image):
        pixels = np.asarray(image_input)
        if pixels.ndim == 0:
            raise ValueError(
                f"its type is {type(image_input).__name__}, not a path, bytes, binary file "
                "object, PIL image or array"
            )
        return convert_array(pixels, stretch_range=stretch_range)
    is_loaded = not getattr(image_input, "tile", None)
    if not is_loaded and not getattr(image_input, "fp", None):
        raise ValueError("the PIL image's file was closed before its pixels were loaded")
    return _apply_orientation(image_input)


def _get_profile_mode(image: Image.Image) -> str:
    """Return the 8-bit opaque mode whose values the image's ICC profile describes."""
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if Image.getmodebase(image.mode) == "L" else "RGB"


def _decode_file(content: bytes, min_size: int) -> Image.Image:
    formats: tuple[str, ...] = _PILLOW_FORMATS
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS:
        _register_heif_decoder()
        formats = (*formats, "HEIF")
    # Pillow warns of malformed metadata, and at half of its pixel limit, which cameras exceed.
    with _warning_suppressor:
        # Decoding skips PNG's checksums, and would not detect a flipped bit.
        Image.open(io.BytesIO(content), formats=formats).verify()
        image = Image.open(io.BytesIO(content), formats=formats)
        image.draft(None, (min_size, min_size))
        is_16_bit_color = any(_COLOR_16_BIT_RAW_MODE.search(str(tile.args)) for tile in image.tile)
        image.load()
        if is_16_bit_color:
            _rescale_16_bit_color(image, content, formats)
    is_bilevel_tiff = image.format == "TIFF" and image.mode == "1"
    return _correct_fax_aspect_ratio(image) if is_bilevel_tiff else image


def _register_heif_decoder() -> None:
    # Its wheels are GPL-licensed, so an export or a redistributed environment may omit it.
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise ValueError("HEIC files require a decoder (pip install pillow-heif)") from None
    register_heif_opener()


def _rescale_16_bit_color(image: Image.Image, content: bytes, formats: tuple[str, ...]) -> None:
    """Rescale `image` in place if its samples use at most 14 of their 16 bits.

    Pillow keeps only the high byte of each sample, which is nearly black for such a file.
    """
    high_bytes = np.asarray(image)
    red, green, blue = np.moveaxis(high_bytes[..., :3] > _DECODING.max_14_bit_high_byte, 2, 0)
    if not may_be_hot_pixels(red | green | blue):
        return
    samples = 256 * high_bytes.astype(np.uint16) + _decode_low_bytes(content, formats)
    if infer_white_level(samples[..., :3]) == WHITE_LEVELS[-1]:
        return
    image.paste(convert_array(samples[..., :3], stretch_range=False))
    if image.mode == "RGBA":  # alpha may use more bits than the colors
        image.putalpha(convert_array(samples[..., 3], stretch_range=False))


def _decode_low_bytes(content: bytes, formats: tuple[str, ...]) -> NDArray[np.uint8]:
    """Decode the low bytes of 16-bit color, by declaring the opposite byte order to Pillow."""
    image = Image.open(io.BytesIO(content), formats=formats)
    image.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in image.tile]
    return np.asarray(image)


def _swap_byte_order(decoder_arguments: Any) -> Any:
    """Swap the byte order of a raw mode, such as "RGB;16B", or of a tuple that starts with one."""
    if isinstance(decoder_arguments, tuple):
        return (_swap_byte_order(decoder_arguments[0]), *decoder_arguments[1:])
    return decoder_arguments[:-1] + ("L" if decoder_arguments.endswith("B") else "B")


def _correct_fax_aspect_ratio(image: Image.Image) -> Image.Image:
    """Resample a fax whose vertical resolution is half of its horizontal one."""
    x_dpi, y_dpi = image.info.get("dpi", (1, 1))
    if not _DECODING.min_fax_dpi_ratio * y_dpi < x_dpi < _DECODING.max_fax_dpi_ratio * y_dpi:
        return image
    return image.resize((image.width, round(image.height * float(x_dpi / y_dpi))))


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Read only the orientation: `ImageOps.exif_transpose` fails on any malformed tag."""
    image.load()  # applies a TIFF's orientation
    try:
        with _warning_suppressor:
            orientation = image.getexif().get(_EXIF_ORIENTATION_TAG, 1)
            transpose = _TRANSPOSES_BY_ORIENTATION.get(orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):  # the pixels are still valid
        return image
    return image if transpose is None else image.transpose(transpose)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on a background against which its content is visible."""
    alpha_channel = image.getchannel("A")
    box = alpha_channel.getbbox()
    if box is None or alpha_channel.getextrema()[0] == 255:
        return image
    alpha = np.asarray(alpha_channel.crop(box))
    opaque_levels = np.asarray(image.crop(box).convert("L"))[alpha > alpha.max() // 2]
    is_filled = opaque_levels.size > _TRANSPARENCY.min_page_coverage * alpha.size
    if is_filled and np.ptp(opaque_levels) > _TRANSPARENCY.min_page_range:
        background_level = int(np.median(opaque_levels))  # a page with strokes on it is extended
    else:
        stroke_level = np.percentile(opaque_levels, _TRANSPARENCY.light_stroke_percentile)
        background_level = 0 if stroke_level > _TRANSPARENCY.min_light_stroke_level else 255
    return Image.alpha_composite(Image.new("RGBA", image.size, (background_level,) * 3), image)
