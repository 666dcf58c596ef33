"""Opens an image by its content, whatever its extension, and says why one cannot be read."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from boxforge.errors import LFS_POINTER, InputError, reason_of

#: Pillow's readers let all of these through on damaged files.
_DAMAGE = (
    OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, ArithmeticError,
    struct.error, Image.DecompressionBombError,
)  # fmt: skip


class UnreadableImageError(InputError):
    reason = ""


@contextlib.contextmanager
def opened_image(path: Path) -> Iterator[Image.Image]:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is a broken link" if path.is_symlink() else "it is not a file")
        # Given a path, Pillow maps a plain TIFF, and garbles one that is stored on its side.
        with path.open("rb") as file, Image.open(file) as image:
            if image.format == "EPS":
                raise ValueError("it is PostScript, which would have to be run")
            yield image
    except _DAMAGE as error:
        unreadable = UnreadableImageError(
            f"cannot read the image {path}: {(reason := _reason(path, error))}"
        )
        unreadable.reason = reason
        raise unreadable from None


def _reason(path: Path, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        most = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
        return f"it is over the limit of {most:,} pixels: cut it into tiles"
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or reason_of(error)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(LFS_POINTER):
        return "it is a Git LFS pointer: run `git lfs pull`"
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "it is a damaged TIFF, or has more bands than RGBA, or colours of over 16 bits"
    if start[4:8] == b"ftyp":
        return "it is HEIC or a video: save it as JPEG or PNG"
    return "it is damaged, or is no image" if start else "it is empty"
