"""Conversion from an embedded ICC profile to sRGB."""

import io
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_SRGB_TOLERANCE = 2  # levels of 255; published sRGB profiles differ from each other by rounding
_PROBE_LEVELS = range(0, 256, 15)


def convert_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Convert an image from its color space to sRGB.

    Args:
        image: An image in mode L, RGB or CMYK.
        icc_profile: The profile that describes its values.

    Returns:
        An image in mode L if `image` is, and otherwise RGB. It is `image` itself if the profile
        is equivalent to sRGB, is corrupt, or is for another mode.
    """
    transform = _build_transform(icc_profile, image.mode)
    if transform is None:
        return image
    converted = transform.apply(image)
    converted.info.clear()  # an RGB profile would be invalid in mode L
    return converted.convert("L") if image.mode == "L" else converted


@lru_cache(maxsize=16)
def _build_transform(icc_profile: bytes, mode: str) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    srgb_profile = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), srgb_profile, mode, "RGB")
    except ImageCms.PyCMSError:  # the pixels are still usable, as they are in image viewers
        return None
    return None if mode != "CMYK" and _is_identity(transform, mode) else transform


def _is_identity(transform: "ImageCmsTransform", mode: str) -> bool:
    """Compare colors, because sRGB profiles have many names and encodings."""
    colors = np.array([list(product(_PROBE_LEVELS, repeat=3))], np.uint8)  # (1, colors, 3)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(abs(difference).max() <= _SRGB_TOLERANCE)
