"""An image file as a small JPEG, to embed in the page."""

from __future__ import annotations

import base64
import io
from pathlib import Path

from PIL import Image

from boxforge.image_io.opening import opened_image
from boxforge.image_io.pixels import as_displayed

_LONGEST_SIDE, _MOST_BYTES = 640, 40_000
#: A JPEG quality and a divisor of the size, tried in turn until the picture is small enough.
_ATTEMPTS = ((75, 1), (50, 1), (30, 1), (40, 2))


def thumbnail(path: Path, size: tuple[int, int]) -> str:
    """A data URL, of the shape that the image has in the input. None of its metadata is kept."""
    zoom = min(_LONGEST_SIDE / max(size), 1)
    image = _resized(path, max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1))
    image.info.clear()
    for quality, divisor in _ATTEMPTS:
        encoded = io.BytesIO()
        image.reduce(divisor).save(encoded, "JPEG", quality=quality)
        if encoded.tell() <= _MOST_BYTES:
            break
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def _resized(path: Path, width: int, height: int) -> Image.Image:
    with opened_image(path) as opened:
        opened.draft(None, (max(width, height),) * 2)  # A large JPEG is decoded small.
        upright = as_displayed(opened).convert("RGB")
    return upright.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
