"""Synthetic drawings and photos."""

import io

import numpy as np
from PIL import Image


def write_drawings(root, alphabet_count=1, character_count=4, drawing_count=3, first_drawing=0):
    """Write class directories of scribbles, nested by alphabet if `alphabet_count` > 1."""
    from reptile.data.sources.synthetic import draw_scribble

    for alphabet in range(alphabet_count):
        parent = root / f"alphabet{alphabet}" if alphabet_count > 1 else root
        for character in range(character_count):
            directory = parent / f"class{character}"
            directory.mkdir(parents=True, exist_ok=True)
            for drawing in range(first_drawing, first_drawing + drawing_count):
                draw_scribble(alphabet, character, drawing).save(directory / f"{drawing}.png")
    return root


def make_photo(seed, size=(48, 40)):
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_labeled_photo(label, index, size=96):
    """Return a photo whose class is a small color patch on a random background."""
    image = make_photo(1000 + 50 * label + index, (size, size))
    rng = np.random.default_rng([label, index])
    patch_size = (size // 2, size // 2)
    coarse_patch = make_photo(label, patch_size).resize((5, 5))
    patch = coarse_patch.resize(patch_size, Image.Resampling.NEAREST)
    image.paste(patch, tuple(rng.integers(0, size // 2, 2).tolist()))
    return image


def write_labeled_photos(root, labels, indices):
    for label in labels:
        directory = root / f"class{label}"
        directory.mkdir(parents=True, exist_ok=True)
        for index in indices:
            make_labeled_photo(label, index).save(directory / f"{index}.png")
    return root
