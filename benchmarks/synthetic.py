"""Synthetic inputs for benchmarks."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from reptile.data.sources.synthetic import draw_scribble

CHARACTERS_PER_ALPHABET = 24
EXAMPLES_PER_CLASS = 20


def write_drawings(
    root: Path, class_count: int, drawing_indices: range, size: int | None = None
) -> Path:
    """Write a directory of scribbles for each class.

    Args:
        root: The parent of the class directories.
        class_count: Number of classes.
        drawing_indices: Which drawings of each class to write.
        size: If given, the width and height in pixels to resize them to.

    Returns:
        `root`.
    """
    for label in range(class_count):
        class_directory = root / str(label)
        class_directory.mkdir(parents=True)
        alphabet, character = divmod(label, CHARACTERS_PER_ALPHABET)
        for index in drawing_indices:
            image = draw_scribble(alphabet, character, index)
            if size:
                image = image.resize((size, size))
            image.save(class_directory / f"{index}.png")
    return root


def write_noise_images(path: Path, image_count: int, size: int, channel_count: int = 3) -> Path:
    """Write an .npz file of labeled random images, `size` pixels square, and return `path`."""
    shape = (image_count, size, size, channel_count)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    np.savez(path, images=pixels, labels=np.arange(image_count) // EXAMPLES_PER_CLASS)
    return path


def make_noise_features(row_count: int, feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random features, shape (row_count, feature_count), and their labels."""
    features = np.random.default_rng(0).normal(size=(row_count, feature_count))
    return features, np.arange(row_count) // EXAMPLES_PER_CLASS


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    """Write `header` and `rows` as a CSV file, and return `path`."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)
    return path
