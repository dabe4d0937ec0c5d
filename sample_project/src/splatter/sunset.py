"""Draws the picture that is fitted when none is given."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

WIDTH, HEIGHT, SHORE = 1200, 800, 540
SKY = {0.0: (28, 24, 84), 0.35: (118, 54, 134), 0.62: (238, 98, 110), 0.85: (255, 184, 96)}  # by height
RIDGES = [(250, (150, 66, 128)), (165, (96, 46, 112)), (80, (52, 32, 86))]  # height and colour, the farthest first
SILHOUETTE = (16, 14, 40)


def sunset() -> Image.Image:
    """Mountains and a balloon, over a lake."""
    view = _sky()
    draw = ImageDraw.Draw(view)
    for index, (height, colour) in enumerate(RIDGES):
        draw.polygon(_ridge(height, random.Random(index + 3)), fill=colour)
    _balloon(draw, x=900, y=150, radius=78)

    picture = Image.new("RGB", (WIDTH, HEIGHT))
    picture.paste(view)
    picture.paste(_reflection(view), (0, SHORE))
    draw = ImageDraw.Draw(picture)
    draw.ellipse((-350, 720, 430, 950), fill=SILHOUETTE)
    for x, height in ((55, 470), (165, 340), (265, 220)):
        _pine(draw, x, 760, height)
    return picture


def _sky() -> Image.Image:
    y, x = np.mgrid[:SHORE, :WIDTH]
    channels = [np.interp(y / SHORE, list(SKY), channel) for channel in zip(*SKY.values(), strict=True)]
    from_sun = np.hypot(x - 600, y - 370)[..., None]
    glow = np.where(from_sun < 95, 1, 0.65 * np.exp((95 - from_sun) / 90))
    return Image.fromarray(((1 - glow) * np.dstack(channels) + glow * (255, 238, 180)).astype(np.uint8))


def _ridge(height: int, chance: random.Random) -> list[tuple[float, float]]:
    """Jagged, with a valley for the sun."""
    outline = []
    for x in range(0, WIDTH + 1, 75):
        valley = 1 - 0.6 * math.exp(-(((x - 600) / 230) ** 2))
        outline.append((x, SHORE - height * valley * chance.uniform(0.6, 1.1)))
    return [(0, SHORE), *outline, (WIDTH, SHORE)]


def _balloon(draw: ImageDraw.ImageDraw, x: int, y: int, radius: int) -> None:
    red, cream = (226, 52, 72), (255, 226, 170)
    draw.polygon(
        [(x - 0.8 * radius, y + 0.6 * radius), (x + 0.8 * radius, y + 0.6 * radius), (x, y + 1.4 * radius)], red
    )
    for width, colour in ((1.0, red), (0.68, cream), (0.26, (24, 150, 164))):
        draw.ellipse((x - width * radius, y - radius, x + width * radius, y + radius), fill=colour)
    draw.rectangle((x - 14, y + 1.45 * radius, x + 14, y + 1.75 * radius), fill=SILHOUETTE)


def _reflection(view: Image.Image) -> Image.Image:
    mirrored = np.asarray(ImageOps.flip(view).resize((WIDTH, HEIGHT - SHORE)))
    rippled = np.stack([np.roll(row, int(0.15 * y * math.sin(y / 5)), axis=0) for y, row in enumerate(mirrored)])
    water = Image.blend(Image.fromarray(rippled), Image.new("RGB", (WIDTH, HEIGHT - SHORE), (30, 50, 120)), 0.22)
    return water.filter(ImageFilter.GaussianBlur(2))


def _pine(draw: ImageDraw.ImageDraw, x: int, ground: int, height: int) -> None:
    for tier in range(5):
        top, half_width = ground - height * (1 - 0.17 * tier), height * (0.08 + 0.03 * tier)
        draw.polygon([(x, top), (x - half_width, top + 0.3 * height), (x + half_width, top + 0.3 * height)], SILHOUETTE)
