"""Rendering PNG images and self-contained HTML pages, which run no script."""

import base64
import io
import math
from typing import Any

from PIL import Image

from reptile.errors import escape_control_characters
from reptile.evaluation.score import format_estimate, format_number
from reptile.system.arrays import AnyArray

_MAX_THUMBNAIL_SIZE = 112  # pixels


def encode_png(pixels: AnyArray, zoom: int = 1) -> bytes:
    """Encode an image as a PNG file.

    Args:
        pixels: uint8, shape (height, width, 1 or 3).
        zoom: Integer magnification, by pixel repetition.

    Returns:
        The file's bytes.
    """
    enlarged = pixels.repeat(zoom, 0).repeat(zoom, 1)
    is_grayscale = pixels.shape[2] == 1
    buffer = io.BytesIO()
    Image.fromarray(enlarged[..., 0] if is_grayscale else enlarged).save(buffer, "PNG")
    return buffer.getvalue()


def encode_data_uri(media_type: str, content: bytes) -> str:
    """Return a base64 `data:` URI for `content`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_template(template_name: str, **context: Any) -> bytes:
    """Render a page, with HTML escaping.

    Args:
        template_name: A file in `templates/`.
        **context: The template's variables. Using an undefined one raises an error.

    Returns:
        The page in UTF-8.
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["format_estimate"] = format_estimate
    environment.filters |= {
        "format_integer": "{:,.0f}".format,
        "format_number": format_number,
        "format_percent": _format_percent,
        "format_name": _format_name,
        "encode_thumbnail": _encode_thumbnail,
    }
    page = environment.get_template(template_name).render(context)
    return page.encode(errors="backslashreplace")


def _format_percent(fraction: float, decimals: int = 1) -> str:
    return f"{fraction:.{decimals}%}"


def _format_name(name: object) -> str:
    return escape_control_characters(str(name))


def _encode_thumbnail(pixels: AnyArray) -> str:
    stride = math.ceil(len(pixels) / _MAX_THUMBNAIL_SIZE)
    return encode_data_uri("image/png", encode_png(pixels[::stride, ::stride]))
