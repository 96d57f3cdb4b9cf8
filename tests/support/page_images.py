"""Synthetic photos of drawings: on many kinds of paper, in many pens, and at an angle."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from tests.support.images import encode_image

PAPER_COLORS = [(250, 248, 240), (228, 224, 212), (245, 238, 190), (205, 208, 214), (255, 255, 255)]
LINE_COLORS = [(160, 185, 215), (130, 165, 215), (180, 180, 185), (150, 200, 170), (190, 170, 215)]
PENS = [(25, 25, 35), (30, 50, 160), (190, 30, 40), (20, 120, 60)]
PENCILS = [(115, 115, 122), (140, 140, 145), (95, 92, 90)]
HIGHLIGHTERS = [(225, 205, 50), (245, 225, 70), (250, 160, 60), (120, 210, 235), (250, 140, 190)]
PHOTO_SIZES = [(1000, 750), (750, 1000), (640, 480), (1400, 1050)]
# Keyword arguments of photograph_drawing.
PAGE_STYLES = {
    "plain": {},
    "ruled, pencil": {"pattern": "ruled", "pens": PENCILS},
    "squared, pencil": {"pattern": "squared", "pens": PENCILS},
    "dotted, pencil": {"pattern": "dotted", "pens": PENCILS},
    "ruled in black": {"pattern": "ruled", "line_colors": [(40, 40, 40)], "pens": PENS + PENCILS},
    "squared, bright pen": {"pattern": "squared", "pens": HIGHLIGHTERS},
    "red margin": {"pattern": "ruled", "has_margin": True, "pens": PENS + PENCILS},
    "bent page": {"pattern": "ruled", "curvature": 12},
    "bright pen": {"pens": HIGHLIGHTERS},
    "distant spots": {"spot_count": 2, "scale_range": (0.12, 0.3)},
    "hard shadow, pencil": {"has_shadow": True, "pens": PENCILS},
    "squared, in shadow": {"pattern": "squared", "has_shadow": True, "pens": PENS + PENCILS},
    "ruled, on a desk": {"pattern": "ruled", "desk_texture": 0.08, "scale_range": (0.25, 0.4)},
    "on grainy wood": {"desk_texture": 0.3, "scale_range": (0.25, 0.4)},
}


def draw_symbol(seed, stroke_width=14):
    """Return a 400 × 400 drawing of four random curves, black on white."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (400, 400), 255)
    t = np.linspace(0, 1, 40)[:, None]
    start = rng.uniform(30, 370, 2)
    for _ in range(4):
        control, end = rng.uniform(30, 370, (2, 2))
        curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        ImageDraw.Draw(image).line(curve.ravel().tolist(), 0, stroke_width, joint="curve")
        start = curve[rng.integers(len(curve))]
    return image


def draw_cropped_characters(extra_width):
    """Return letters, digits, punctuation and 回, white on black and without margins."""
    font = ImageFont.load_default(200)
    images = []
    for character in string.ascii_letters + string.digits + "#%&@=!?":
        image = Image.new("L", (400, 400))
        ImageDraw.Draw(image).text((50, 50), character, 255, font, stroke_width=extra_width)
        images.append(image)
    nested_squares = Image.new("L", (400, 400))
    for box in ((50, 50, 350, 350), (140, 140, 260, 260)):
        ImageDraw.Draw(nested_squares).rectangle(box, outline=255, width=4 + extra_width)
    return [image.crop(image.getbbox()) for image in [*images, nested_squares]]


def photograph_drawing(
    drawing,
    seed,
    *,
    pens=PENS,
    scale_range=(0.25, 0.65),
    has_shadow=False,
    desk_texture=0,
    **paper_options,
):
    """Return a JPEG file of a black-on-white drawing on paper.

    `scale_range` is the drawing's size as a fraction of the photo's shorter side. If
    `desk_texture` is not 0, a desk with wood grain of that amplitude surrounds the paper.
    """
    rng = np.random.default_rng(seed)
    size = PHOTO_SIZES[rng.integers(len(PHOTO_SIZES))]
    width, height = size
    reflectance = np.asarray(_draw_paper(size, rng, **paper_options), np.float32)

    strokes = ImageOps.invert(drawing.convert("L"))
    side = int(min(size) * rng.uniform(*scale_range))
    strokes = ImageOps.contain(strokes.crop(strokes.getbbox()), (side, side))
    stroke_mask = Image.new("L", size)
    center = np.array(size) * rng.uniform(0.44, 0.56, 2)
    stroke_mask.paste(strokes, tuple((center - np.array(strokes.size) / 2).astype(int)))
    opacity = np.asarray(stroke_mask)[..., None] / np.float32(255)
    reflectance += opacity * (rng.choice(pens) - reflectance)

    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].astype(np.float32)
    if desk_texture:
        tilt = rng.uniform(-0.08, 0.08)
        is_desk = np.maximum(abs(x + tilt * y), abs(y - tilt * x)) > rng.uniform(0.7, 0.85)
        wood = 1 + desk_texture * np.sin(90 * y + 5 * np.sin(4 * x))
        reflectance[is_desk] = wood[is_desk, None] * (120, 85, 55)
    lighting = 0.88 + rng.uniform(-0.08, 0.08) * x + rng.uniform(-0.04, 0.04) * y
    if has_shadow:
        angle = rng.uniform(0, 2 * np.pi)
        is_shadow = np.cos(angle) * x + np.sin(angle) * y > rng.uniform(-0.2, 0.3)
        lighting[is_shadow] *= rng.uniform(0.45, 0.7)
    photo = Image.fromarray((reflectance * lighting[..., None]).astype(np.uint8))
    blurred = np.asarray(photo.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1))))
    noise = rng.uniform(1, 4) * rng.standard_normal((height, width, 1), np.float32)
    return encode_image(Image.fromarray((blurred + noise).clip(0, 255).astype(np.uint8)), "JPEG")


def _draw_paper(
    size,
    rng,
    *,
    pattern="plain",
    line_colors=LINE_COLORS,
    has_margin=False,
    spot_count=0,
    curvature=0,
):
    paper = Image.new("RGB", size, tuple(rng.choice(PAPER_COLORS)))
    draw = ImageDraw.Draw(paper)
    line_color = tuple(rng.choice(line_colors))
    angle = rng.normal(0, 0.12)
    perspective = rng.uniform(-1e-4, 1e-4, 2)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])

    def project_points(x, y):
        points = np.stack(np.broadcast_arrays(x, y + curvature * (x / 500) ** 2), 1) @ rotation
        return points / (1 + points @ perspective)[:, None] + np.array(size) / 2

    vertices = np.linspace(-1100, 1100, 23)
    line_width = int(rng.integers(1, 4))
    offsets = np.arange(-1100, 1100, rng.uniform(0.04, 0.13) * min(size))
    for offset in offsets:
        if pattern in ("ruled", "squared"):
            draw.line(project_points(vertices, offset).ravel().tolist(), line_color, line_width)
        if pattern == "squared":
            draw.line(project_points(offset, vertices).ravel().tolist(), line_color, line_width)
        if pattern == "dotted":
            for dot in project_points(offsets, offset):
                draw.circle(dot.tolist(), 1 + line_width / 2, line_color)
    if has_margin:
        margin = project_points(-rng.uniform(0.1, 0.4) * size[0], vertices)
        draw.line(margin.ravel().tolist(), (215, 70, 80), line_width + 1)
    for _ in range(spot_count):
        position = 0.5 + rng.choice([-1, 1], 2) * rng.uniform(0.36, 0.47, 2)
        draw.circle((position * size).tolist(), rng.uniform(1.5, 6), (25, 25, 25))
    return paper
