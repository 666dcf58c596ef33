"""Any kind of opened image as upright 8-bit grey or RGB. docs/preprocessing.md has the rules."""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image

_Tag, _Turn = ExifTags.Base, Image.Transpose
_TURNS = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}
_WHITE_IS_ZERO = 0


def as_displayed(opened: Image.Image) -> Image.Image:
    opened.load()  # This turns a TIFF, and drops its tag.
    turn = _TURNS.get(orientation(opened.getexif))
    image = eight_bit(opened)
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def orientation(read_tags: Callable[[], Image.Exif]) -> int:
    """Viewers show an image with damaged tags as it is stored."""
    try:
        value = read_tags().get(_Tag.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return value if isinstance(value, int) else 1


def is_deep(opened: Image.Image) -> bool:
    """Whether its file has over 8 bits a channel. Only an image not yet loaded tells."""
    layouts = (str(tile[3]) for tile in getattr(opened, "tile", ()))
    is_deep_colour = opened.format in ("PNG", "TIFF") and any(";16" in one for one in layouts)
    return is_deep_colour or opened.mode.startswith(("I", "F"))


def eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper images instead of scaling them.

    The scale never depends on the pixels, or the dark frames of a video would be brightened.
    """
    if not image.mode.startswith(("I", "F")):
        return image.convert("RGBA") if image.mode == "P" else image
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F":
        white, levels = 1, np.rint(values.clip(-1, 2) * 255)
    else:  # The top bits, as Pillow and OpenCV take of deep colours.
        bits = _bits(image)
        white, levels = 2**bits - 1, values >> (bits - 8)
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise ValueError(
            f"its pixels run from {values.min():g} to {values.max():g}, outside 0 to {white}, so "
            "white is unknown: scale it to 8 bits as for training"
        )
    if tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels
    return Image.fromarray(levels.astype(np.uint8))


def _bits(image: Image.Image) -> int:
    """A TIFF can say that it uses fewer than 16."""
    tags = getattr(image, "tag_v2", {})
    for bits in range(8, 16):
        if tags.get(_Tag.BitsPerSample) == (bits,):
            return bits
        if tags.get(_Tag.MaxSampleValue) in (2**bits - 1, (2**bits - 1,)):
            return bits
    return 16
