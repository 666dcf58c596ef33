"""Reads every image through before the work starts, and names all that cannot be used."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from boxforge.errors import InputError
from boxforge.image_io.opening import UnreadableImageError, opened_image
from boxforge.image_io.pixels import as_displayed, is_deep

_log = logging.getLogger(__name__)
_MOST_THREADS, _MANY_IMAGES = 4, 1000
#: 14 bits of 16 stay below this, of 255.
_DIM = 64
_END_OF_JPEG = b"\xff\xd9"


class _Finding(NamedTuple):
    fault: str | None = None
    has_more_pages: bool = False
    #: Of 255, for an image of over 8 bits.
    brightest: int | None = None


def check_images(paths: Sequence[Path]) -> None:
    if len(paths) > _MANY_IMAGES:
        _log.info("Checking %d images", len(paths))
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        found = dict(zip(paths, pool.map(_examine, paths), strict=True))
    if faults := [f"{path}: {one.fault}" for path, one in found.items() if one.fault]:
        if len(paths) == 1:
            raise InputError(f"cannot read the image {faults[0]}")
        heading = f"cannot read {len(faults)} of the {len(paths)} images:"
        raise InputError("\n  ".join([heading, *faults]))
    warn_of([p for p in paths if found[p].has_more_pages], "only the first page or frame is read")
    deep = {path: one.brightest for path, one in found.items() if one.brightest is not None}
    if deep and max(deep.values()) < _DIM:
        warn_of(
            list(deep),
            "no pixel reaches a quarter of the file's range, as with 12 bits stored in 16, so the "
            "model sees almost black: scale to 8 bits as for training",
        )


def warn_of(paths: Sequence[Path], what: str) -> None:
    if paths:
        others = f" and {len(paths) - 1} more" * (len(paths) > 1)
        _log.warning("warning: %r%s: %s", str(paths[0]), others, what)


def _examine(path: Path) -> _Finding:
    try:
        with opened_image(path) as image:
            # A phone's second picture is a preview or a depth map.
            has_more = image.format != "MPO" and getattr(image, "is_animated", False)
            if is_deep(image):
                return _Finding(None, has_more, int(np.asarray(as_displayed(image)).max()))
            if image.format == "PNG":
                image.verify()  # Its checksums find more than decoding would, and sooner.
            else:
                if image.format in ("JPEG", "MPO"):
                    _check_is_finished(getattr(image, "fp", None))
                image.draft(None, (1, 1))  # A JPEG is still read to its end.
                image.load()
            return _Finding(None, has_more)
    except UnreadableImageError as error:
        return _Finding(error.reason)


def _check_is_finished(scans: IO[bytes] | None) -> None:
    """A download that stopped may leave zeros, which a JPEG decoder takes for pixels."""
    content = scans.read() if scans else b""
    if content.endswith(bytes(16)) and _END_OF_JPEG not in content:
        raise ValueError("it is truncated, and filled up with zeros")
