"""Copies of the images with their detections drawn on."""

from __future__ import annotations

import colorsys
import contextlib
import functools
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from boxforge import images
from boxforge.detecting.results import ImageDetections

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
Colour = tuple[int, int, int]

_LONGEST_NAME = 32
_QUALITY = 92
_GOLDEN_RATIO = 0.618034
#: Pillow's coordinates are C integers.
_FARTHEST = 1e6


def drawn_names(names: Sequence[str]) -> list[str]:
    """Each keeps its name and format, but for a format that we might not be able to write."""
    return [n if Path(n).suffix.lower() in images.SUFFIXES else f"{n}.png" for n in names]


def save_drawn(found: ImageDetections, class_names: Sequence[str], path: Path) -> None:
    is_lossy = path.suffix.lower() in (".jpg", ".jpeg", ".webp")
    draw(found, class_names).save(path, None, **({"quality": _QUALITY} if is_lossy else {}))


def draw(found: ImageDetections, class_names: Sequence[str]) -> Image.Image:
    """The image as it is displayed, in RGB, with each box, its class and its score."""
    with images._opened(found.path) as opened:
        image = images._eight_bit(ImageOps.exif_transpose(opened) or opened).convert("RGB")
    image.info.clear()  # The tags describe the stored pixels, not these.
    pen, side = ImageDraw.Draw(image), sum(image.size) / 2
    thickness, text_size = max(round(side / 320), 1), max(round(side / 50), 10)
    polygons = found.polygons.clip(-_FARTHEST, _FARTHEST)
    # The best comes last, on top, and no outline crosses a caption.
    rows = list(zip(polygons, found.classes.tolist(), found.scores.tolist(), strict=True))[::-1]
    for polygon, label, _ in rows:
        # A box's numbers count from a pixel's corner, and Pillow's from its centre.
        points = (polygon - 0.5).round()
        if not found.rotated:
            points = points.clip(0, np.subtract(image.size, 1))
        outline = [(x, y) for x, y in points[[0, 1, 2, 3, 0, 1]].tolist()]
        pen.line(outline, _colour(label), thickness, joint="curve")
    for polygon, label, score in rows:
        name, font = _legible(class_names[label], label, text_size)
        x, y = min(polygon.tolist(), key=lambda corner: corner[::-1])
        _caption(pen, image.size, (x, y), f"{name} {score:.2f}", font, _colour(label))
    return image


def _caption(
    pen: ImageDraw.ImageDraw,
    size: tuple[int, int],
    corner: tuple[float, float],
    text: str,
    font: Font,
    colour: Colour,
) -> None:
    """Above the box's top corner, and inside the image."""
    left, top, right, bottom = pen.textbbox((0, 0), text, font)
    width, height = right - left + 3, bottom - top + 3
    x = max(min(round(corner[0]), size[0] - width), 0)
    y = max(min(round(corner[1]), size[1]) - height, 0)
    pen.rectangle((x, y, x + width - 1, y + height - 1), colour)
    is_light = np.dot(colour, (0.299, 0.587, 0.114)) > 140
    pen.text((x + 2 - left, y + 2 - top), text, "black" if is_light else "white", font)


def _colour(label: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.85, 255)
    return round(red), round(green), round(blue)


@functools.lru_cache(maxsize=1024)
def _legible(name: str, label: int, size: int) -> tuple[str, Font]:
    """The name with a font that has its letters, or else the class's number."""
    name = "".join(c for c in " ".join(name.split()) if c.isprintable())
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."
    if name and name.isascii():
        return name, ImageFont.load_default(size)
    for index, file in _fonts_with(name) if name else ():
        with contextlib.suppress(OSError, ImportError):  # Fonts of pictures have fixed sizes.
            return name, ImageFont.truetype(file, size, index)
    return f"class {label}", ImageFont.load_default(size)


@functools.cache
def _fonts_with(text: str) -> list[tuple[int, str]]:
    """The system's fonts that cover the text and a score, the plainest first."""
    letters = " ".join(f"{ord(c):x}" for c in sorted({*text, *"0123456789."}))
    command = ["fc-list", "--format", "%{index} %{file}\n", f":charset={letters}"]
    try:
        listed = subprocess.run(command, capture_output=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    lines = (line.partition(" ") for line in listed.decode(errors="replace").splitlines())
    fonts = [(int(index), file) for index, _, file in lines if index.isdecimal()]
    return sorted(
        fonts, key=lambda one: ("sans" not in one[1].lower(), len(Path(one[1]).name), one)
    )
