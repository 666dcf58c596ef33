"""Reads text as editors really save it, and says where in it a fault lies."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import webencodings

from boxforge.errors import InputError

MEBIBYTE = 1 << 20


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte order mark."""
    try:
        text: str = webencodings.decode(content, "utf-8", errors)[0]
    except UnicodeDecodeError as error:
        raise _not_text(error.object.count(b"\n", 0, error.start) + 1) from None
    # UTF-32, and UTF-16 without its mark, come out with zeros between their letters.
    if (zero := text.rstrip("\0").find("\0")) >= 0:
        raise _not_text(text.count("\n", 0, zero) + 1)
    return text


def _not_text(line: int) -> InputError:
    return InputError(f"line {line}: this is not UTF-8 text: save it as UTF-8")


def read_text(path: Path, limit: int) -> str:
    """A file over `limit` bytes is refused."""
    with _readable(path):
        if path.stat().st_size > limit:
            raise InputError(f"{path} is too large: the limit is {limit // MEBIBYTE} MiB")
        content = path.read_bytes()
    with faults_in(path, ", "):
        return decode_text(content)


def read_start(path: Path) -> str:
    """Enough to tell the format by."""
    with _readable(path), path.open("rb") as file:
        content = file.read(1 << 16)
    with faults_in(path, ", "):
        return decode_text(content, "replace").lstrip()


def read_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    # Files that were joined keep a byte order mark in the middle.
    text = read_text(path, limit).replace("\ufeff", "")
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        if stripped := line.strip():
            yield number, stripped


@contextlib.contextmanager
def faults_in(place: object, separator: str = ": ") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}{separator}{error}") from None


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
