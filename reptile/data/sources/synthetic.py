"""Synthetic datasets, which need no download.

Scribbles are invented characters. An alphabet is a set of strokes, a character joins some of
them, and a drawing is a perturbed copy of a character, so characters of one alphabet look alike.
Sines are the regression tasks of the MAML and Reptile papers.
"""

from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.base import Example, Source
from reptile.system.arrays import Float64Array
from reptile.system.rng import RandomStream, create_rng

if TYPE_CHECKING:
    from reptile.data.tabular.frame import ColumnTable

SCRIBBLES_NAME = "scribbles (synthetic)"
SINES_NAME = "sines (synthetic)"
SINE_COLUMNS = {"task": "wave", "target": "y"}

_SEED = 0
_ALPHABET_SPLITS = ("train",) * 28 + ("validation",) * 4 + ("test",) * 8
_CHARACTERS_PER_ALPHABET = 24
_DRAWINGS_PER_CHARACTER = 20
_STROKES_PER_ALPHABET = 8
_CANVAS_SIZE = 64
_WAVE_COUNT = 5000
_POINTS_PER_WAVE = 40

_CURVE_POSITIONS = np.linspace(0, 1, 12)[:, None]
_BEZIER_BASIS = (  # the cubic Bernstein polynomials, shape (points, 4)
    np.array([1, 3, 3, 1])
    * _CURVE_POSITIONS ** np.arange(4)
    * (1 - _CURVE_POSITIONS) ** np.arange(4)[::-1]
)


def load_scribbles() -> Source:
    """List the scribbles dataset. Each image is drawn when it is read."""
    examples = []
    for alphabet, split in enumerate(_ALPHABET_SPLITS):
        group = f"alphabet{alphabet + 1:02}"
        for character in range(_CHARACTERS_PER_ALPHABET):
            label = f"{group}/character{character + 1:02}"
            for drawing in range(_DRAWINGS_PER_CHARACTER):
                draw = partial(draw_scribble, alphabet, character, drawing)
                lazy_input = LazyInput(f"scribbles/{label}/{drawing + 1}", draw)
                examples.append(Example(lazy_input, label, group, split))
    return Source(SCRIBBLES_NAME, examples, is_synthetic=True)


def draw_scribble(alphabet: int, character: int, drawing: int) -> Image.Image:
    """Draw one example, as a deterministic function of three non-negative indices.

    Args:
        alphabet: The index of the alphabet.
        character: The index of the character in the alphabet.
        drawing: The index of the drawing of the character.

    Returns:
        A 64×64 grayscale image, black on white.
    """
    rng = create_rng(_SEED, RandomStream.SCRIBBLES, alphabet, character, drawing)
    strokes = _make_character_strokes(alphabet, character)
    strokes = strokes + rng.normal(0, 0.06, strokes.shape)  # jitter of each control point
    strokes += rng.normal(0, 0.05, (len(strokes), 1, 2))  # translation of each stroke
    linear_transform = np.eye(2) + rng.normal(0, 0.15, (2, 2))
    points = _BEZIER_BASIS @ strokes @ linear_transform  # shape (strokes, points, 2)
    minimum = points.min((0, 1))
    maximum = points.max((0, 1))
    center = (minimum + maximum) / 2
    points = _CANVAS_SIZE * (0.5 + 0.8 * (points - center) / (maximum - minimum).max())

    image = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE), 255)
    canvas = ImageDraw.Draw(image)
    stroke_width = int(rng.integers(2, 5))
    for stroke in points:
        canvas.line(stroke.ravel().tolist(), fill=0, width=stroke_width)
    return image


def make_sine_table() -> ColumnTable:
    """Sample sine waves of random amplitude and phase, as the columns `wave`, `x` and `y`."""
    from reptile.data.tabular.frame import ColumnTable  # image sources do not need its imports

    rng = create_rng(_SEED, RandomStream.SINES)
    amplitudes = rng.uniform(0.1, 5, (_WAVE_COUNT, 1))
    phases = rng.uniform(0, np.pi, (_WAVE_COUNT, 1))
    x = rng.uniform(-5, 5, (_WAVE_COUNT, _POINTS_PER_WAVE))
    y = amplitudes * np.sin(x + phases)
    wave_ids = np.arange(_WAVE_COUNT).repeat(_POINTS_PER_WAVE)
    columns = {"wave": wave_ids, "x": x.ravel(), "y": y.ravel()}
    return ColumnTable(SINES_NAME, columns, np.arange(x.size) + 1)


@lru_cache(maxsize=1)
def _make_character_strokes(alphabet: int, character: int) -> Float64Array:
    """Return the control points of cubic Bézier curves, shape (strokes, 4, 2)."""
    alphabet_rng = create_rng(_SEED, RandomStream.SCRIBBLES, alphabet)
    templates = alphabet_rng.uniform(-0.6, 0.6, (_STROKES_PER_ALPHABET, 4, 2))
    rng = create_rng(_SEED, RandomStream.SCRIBBLES, alphabet, character)
    stroke_count = rng.integers(3, 6)
    strokes: list[Float64Array] = []
    for template in templates[rng.choice(_STROKES_PER_ALPHABET, stroke_count, replace=False)]:
        # Each stroke starts on an earlier one, so that the character is connected.
        start = rng.choice(_BEZIER_BASIS @ strokes[rng.integers(len(strokes))]) if strokes else 0
        strokes.append(start + (template - template[0]) * rng.uniform(0.7, 1.2))
    return np.array(strokes)
