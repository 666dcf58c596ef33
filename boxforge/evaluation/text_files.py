"""Text as editors really save it, and where in it a fault lies."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from boxforge.errors import InputError
from boxforge.files.text_encoding import encoding_of

MEBIBYTE = 1 << 20


def read_text(path: Path, limit: int) -> str:
    """UTF-8, UTF-16 or UTF-32. A file over `limit` bytes is refused."""
    with _readable(path):
        if path.stat().st_size > limit:
            raise InputError(f"{path} is too large: the limit is {limit // MEBIBYTE} MiB")
        content = path.read_bytes()
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text: save it as UTF-8") from None


def read_start(path: Path) -> str:
    """Enough to tell the format by."""
    with _readable(path), path.open("rb") as file:
        content = file.read(1 << 16)
    return content.decode(encoding_of(content), "replace").lstrip()


def read_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    # Files that were joined keep a byte order mark in the middle.
    text = read_text(path, limit).replace("\ufeff", "")
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        if stripped := line.strip():
            yield number, stripped


@contextlib.contextmanager
def faults_in(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@contextlib.contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        if not path.is_file():
            raise InputError(f"cannot read {path}: it is not a file, or is a broken link")
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
