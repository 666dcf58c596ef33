"""Finding images and turning them into a model's input."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from boxforge.errors import InputError
from boxforge.files.finding import files_below
from boxforge.image_io.checks import check_images, warn_of
from boxforge.image_io.opening import opened_image
from boxforge.image_io.pixels import as_displayed, orientation
from boxforge.image_io.pixels import eight_bit as eight_bit
from boxforge.preprocessing import Placement, Preprocessing

SUFFIXES = (".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_OTHER_FORMATS = (".avif", ".dng", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm")
_USUAL = Preprocessing()
_ROWS_IN_A_BAND = 16


def find_images(place: Path) -> list[Path]:
    """The images in and below a folder, or the one image named. Each must be readable."""
    check_images(paths := list_images(place))
    return paths


def list_images(place: Path) -> list[Path]:
    """The same, unopened."""
    if not place.exists():
        raise InputError(f"the image folder {place} does not exist")
    if not place.is_dir():
        return [place]
    found = files_below(place, SUFFIXES + _OTHER_FORMATS)
    others = [path for path in found if path.suffix.lower() in _OTHER_FORMATS]
    warn_of(others, f"left out, as only {', '.join(SUFFIXES)} are read from a folder")
    paths = [path for path in found if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise InputError(f"{place} holds no images ({', '.join(SUFFIXES)})")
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
    with opened_image(path) as opened:
        image = as_displayed(opened).convert("RGB" if channels == 3 else "L")
    placement = spec.place(image.size, height, width)
    pixels = np.atleast_3d(np.asarray(image))
    (left, top), (columns, rows) = placement.corner, placement.resized
    canvas = np.full((height, width, channels), spec.padding, np.uint8)
    canvas[top : top + rows, left : left + columns] = _resized(pixels, rows, columns)
    return spec.normalise(canvas.transpose(2, 0, 1)), placement


def displayed_size(path: Path) -> tuple[int, int]:
    """Width and height once EXIF has turned the image, from its headers."""
    with opened_image(path) as image:
        # Pillow decodes a whole PNG to see whether any tags follow its pixels.
        is_bare = image.format == "PNG" and not _has_tags_after_pixels(path)
        turn = orientation(lambda: Image.Image.getexif(image) if is_bare else image.getexif())
        size = image.size
        if image.format == "TIFF":  # Some versions of Pillow have already turned its size.
            tags = image.getexif()
            size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        return size[::-1] if turn in (5, 6, 7, 8) else size


def _has_tags_after_pixels(png: Path) -> bool:
    kinds = []
    with png.open("rb") as file:
        file.seek(8)
        while len(header := file.read(8)) == 8 and header[4:] != b"IEND":
            kinds.append(header[4:])
            file.seek(int.from_bytes(header[:4], "big") + 4, os.SEEK_CUR)
    return kinds[-1:] != [b"IDAT"]


def _resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear like OpenCV's INTER_LINEAR, which detectors are trained with.

    Pillow's filter also blurs as it shrinks, and that moves a small model's AP by up to 0.005.
    """
    if pixels.shape[:2] == (height, width):
        return pixels
    above, below, down = _neighbours(pixels.shape[0], height)
    left, right, across = _neighbours(pixels.shape[1], width)
    if pixels.shape[1] > 2 * width:  # The other columns have no say.
        pixels = pixels.take(np.concatenate([left, right]), axis=1)
        left, right = np.arange(2 * width).reshape(2, width)
    # With a row's channels in line, NumPy's inner loops are long.
    channels = pixels.shape[2]
    left, right = ((one[:, None] * channels + np.arange(channels)).ravel() for one in (left, right))
    rows, across = pixels.reshape(len(pixels), -1), across.repeat(channels)
    result = np.empty((height, width * channels), np.uint8)
    for top in range(0, height, _ROWS_IN_A_BAND):
        band = slice(top, top + _ROWS_IN_A_BAND)
        mixed = rows[above[band]] * (1 - down[band, None]) + rows[below[band]] * down[band, None]
        result[band] = mixed.take(left, 1) * (1 - across) + mixed.take(right, 1) * across + 0.5
    return result.reshape(height, width, channels)


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel along an axis: the old ones on either side, and the second's weight."""
    places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, old - 1), (places - before).astype(np.float32)
