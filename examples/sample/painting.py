"""Paints the ground and the top-down objects that the scenes are made of."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Colour = tuple[int, ...]
Points = Sequence[tuple[float, float]]

# Pillow draws without anti-aliasing, so scenes are painted large and scaled down.
SUPERSAMPLING = 3

GROUNDS = [(92, 96, 102), (96, 128, 84), (186, 168, 130), (70, 116, 138), (146, 146, 140)]
PAINTS = [
    (214, 62, 54),
    (238, 150, 44),
    (242, 208, 72),
    (60, 178, 122),
    (62, 126, 220),
    (156, 104, 204),
    (234, 234, 230),
]
GLASS = (28, 40, 56)
WHITE = (244, 244, 240)
DECK = (176, 130, 84)


@dataclass(frozen=True)
class Brush:
    """Draws in an object's own frame, where its box spans -1 to 1 on both axes."""

    draw: ImageDraw.ImageDraw
    box: NDArray[np.float64]

    def polygon(self, points: Points, colour: Colour) -> None:
        cx, cy, width, height, angle = self.box
        cos, sin = math.cos(angle), math.sin(angle)
        offsets = np.asarray(points) * (width / 2, height / 2) @ [[cos, sin], [-sin, cos]]
        self.draw.polygon(((offsets + np.array([cx, cy])) * SUPERSAMPLING).ravel().tolist(), colour)

    def mirrored(self, half_outline: Points, colour: Colour) -> None:
        self.polygon([*half_outline, *((x, -y) for x, y in reversed(half_outline))], colour)

    def band(self, start: float, end: float, half_width: float, colour: Colour) -> None:
        self.mirrored([(start, half_width), (end, half_width)], colour)


Painter = Callable[[Brush, Colour], None]


def shade(colour: Colour, factor: float) -> Colour:
    return tuple(min(255, round(channel * factor)) for channel in colour)


def paint_car(brush: Brush, paint: Colour) -> None:
    brush.mirrored([(-1, 0.65), (-0.85, 1), (0.75, 1), (0.93, 0.8), (1, 0.45)], paint)
    brush.mirrored([(-0.75, 0.6), (-0.55, 0.78), (0.38, 0.8), (0.5, 0.5)], GLASS)
    brush.band(-0.48, 0.15, 0.66, shade(paint, 1.1))


def paint_truck(brush: Brush, paint: Colour) -> None:
    brush.band(0.3, 0.6, 0.5, GLASS)
    brush.mirrored([(0.55, 0.95), (0.93, 0.95), (1, 0.65)], paint)
    brush.band(0.77, 0.89, 0.75, GLASS)
    brush.band(-1, 0.47, 1, shade(WHITE, 0.78))
    brush.band(-0.96, 0.43, 0.8, WHITE)


def paint_boat(brush: Brush, paint: Colour) -> None:
    hull = [(-1.0, 0.75), (-0.5, 1.0), (0.1, 1.0), (0.6, 0.65), (1.0, 0.0)]
    brush.mirrored(hull, paint)
    brush.mirrored([(x * 0.88, y * 0.7) for x, y in hull], DECK)
    brush.band(-0.45, 0.12, 0.48, WHITE)
    brush.band(0.08, 0.2, 0.42, GLASS)


def paint_container(brush: Brush, paint: Colour) -> None:
    brush.band(-1, 1, 1, paint)
    for rib in np.linspace(-0.82, 0.82, 8):
        brush.band(rib - 0.045, rib + 0.045, 0.8, shade(paint, 0.62))


def paint_ground(rng: np.random.Generator, size: int) -> Image.Image:
    """Return a supersampled canvas of mottled ground with lines and shrubs as distractors."""
    side = size * SUPERSAMPLING
    colours = GROUNDS[rng.integers(len(GROUNDS))] + rng.normal(0, 5, (48, 48, 1))
    for channel_noise in (rng.normal(0, 10, (4, 4, 1)), rng.normal(0, 3, (6, 6, 3))):
        layers = np.moveaxis(channel_noise.astype(np.float32), -1, 0)
        smooth = [
            Image.fromarray(layer).resize((48, 48), Image.Resampling.BICUBIC) for layer in layers
        ]
        colours += np.stack([np.asarray(layer) for layer in smooth], axis=-1)
    canvas = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
    canvas = canvas.resize((side, side), Image.Resampling.BILINEAR)

    draw = ImageDraw.Draw(canvas, "RGBA")
    for _ in range(rng.integers(0, 4)):
        start, end = rng.uniform(0, side, 2)
        line = (start, 0, end, side) if rng.random() < 0.5 else (0, start, side, end)
        draw.line(line, (255, 255, 255, 50), int(rng.integers(1, 4)) * SUPERSAMPLING)
    for _ in range(rng.integers(0, 7)):
        x, y = rng.uniform(0, side, 2)
        radius = rng.uniform(2, 8) * SUPERSAMPLING
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), (44, 84, 52, 150))
    return canvas


def paint_object(
    canvas: Image.Image, box: NDArray[np.float64], painter: Painter, rng: np.random.Generator
) -> None:
    """Paint one object that fills `box`, facing either way, in a random colour."""
    paint = shade(PAINTS[rng.integers(len(PAINTS))], rng.uniform(0.85, 1.05))
    facing = box + np.array([0, 0, 0, 0, math.pi * rng.integers(2)])
    painter(Brush(ImageDraw.Draw(canvas), facing), paint)
