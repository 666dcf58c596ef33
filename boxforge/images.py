"""Finding images and turning them into a model's input."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from boxforge.errors import InputError, first_line
from boxforge.preprocessing import Placement, Preprocessing

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_USUAL = Preprocessing()


def find_images(place: Path) -> list[Path]:
    """The images in and below a folder, or the one image named. Each must open."""
    if not place.exists():
        raise InputError(f"the image folder {place} does not exist")
    paths = [place]
    if place.is_dir():
        paths = sorted(
            path
            for path in place.rglob("*")
            if path.suffix.lower() in SUFFIXES
            and not path.is_dir()
            and not any(part.startswith(".") for part in path.relative_to(place).parts)
        )
    if not paths:
        raise InputError(f"{place} holds no images ({', '.join(SUFFIXES)})")
    for path in paths:
        with _opened(path):
            pass
    return paths


def describe_preprocessing(channels: int, height: int, width: int) -> str:
    return _USUAL.describe(channels, height, width)


def preprocess(
    path: Path, channels: int, height: int, width: int, spec: Preprocessing = _USUAL
) -> np.ndarray:
    """One image as float32 [channels, height, width]."""
    return preprocess_and_place(path, channels, height, width, spec)[0]


def preprocess_and_place(
    path: Path, channels: int, height: int, width: int, spec: Preprocessing = _USUAL
) -> tuple[np.ndarray, Placement]:
    """The same, with what maps boxes back to the image as it is displayed."""
    with _opened(path) as opened:
        image = _eight_bit(ImageOps.exif_transpose(opened) or opened)
        image = image.convert("RGB" if channels == 3 else "L")
    placement = spec.place(image.size, height, width)
    canvas = Image.new(image.mode, (width, height), (spec.padding,) * channels)
    canvas.paste(image.resize(placement.resized, Image.Resampling.BILINEAR), placement.corner)
    pixels = np.asarray(canvas).reshape(height, width, channels).transpose(2, 0, 1)
    return spec.normalise(pixels), placement


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper images instead of scaling them."""
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if not image.mode.startswith("I"):
        return image.convert("RGBA") if image.mode == "P" else image
    return Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
