"""Reads .npy and .npz files an entry at a time, so that a stack's length costs no memory."""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from boxforge.errors import MALFORMED, InputError, reason_of

SUFFIXES = (".npy", ".npz")
_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_CHUNK_BYTES = 1 << 20
#: What a damaged array or archive raises. NumPy reads a header as a Python literal.
DAMAGE = (
    *MALFORMED, OSError, EOFError, RuntimeError, MemoryError, SyntaxError, tokenize.TokenError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass(frozen=True)
class StoredArray:
    path: Path
    #: Its file within a .npz.
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool
    offset: int

    @property
    def name(self) -> str:
        return (self.member or "").removesuffix(".npy")

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.member else str(self.path)


def stored_arrays(path: Path) -> list[StoredArray]:
    """Reads only the headers."""
    with _blaming(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return [_described(file, path, None, path.stat().st_size)]
        arrays = []
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if info.filename.endswith(".npy"):
                    with archive.open(info) as member:
                        arrays.append(_described(member, path, info.filename, info.file_size))
        return arrays


def _described(file: IO[bytes], path: Path, member: str | None, length: int) -> StoredArray:
    start = file.read(8)
    if len(start) < 8 or not start.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it is not in NumPy's format")
    if start[6] not in _HEADERS:
        raise ValueError(f"it has version {start[6]} of NumPy's format, which is not for numbers")
    shape, is_fortran, dtype = _HEADERS[start[6]](file)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {list(shape)}")
    if not dtype.hasobject and not 0 <= math.prod(shape) * dtype.itemsize <= length - file.tell():
        raise ValueError("it is truncated")
    return StoredArray(path, member, shape, dtype, is_fortran, file.tell())


class TensorReader:
    """Keeps its place in the last .npz, since a zip member can only be read forwards."""

    def __init__(self) -> None:
        self._members: dict[StoredArray, IO[bytes]] = {}

    def read(self, array: StoredArray, index: int, count: int) -> np.ndarray:
        """Entry `index` of the `count` along the array's first axis. With 1, that is all of it."""
        shape = array.shape[1:] if count > 1 else array.shape
        size = math.prod(shape) * array.dtype.itemsize
        with _blaming(array.path), self._opened(array) as file:
            if array.is_fortran:
                file.seek(array.offset)
                content = _interleaved(file, array.dtype.itemsize, size, index, count)
            else:
                file.seek(array.offset + index * size)
                content = file.read(size)
            if len(content) != size:
                raise ValueError("it is truncated")
        values = np.frombuffer(content, array.dtype)
        values = values.reshape(shape, order="F" if array.is_fortran else "C")
        return values.astype(array.dtype.newbyteorder("="), order="C")

    def _opened(self, array: StoredArray) -> contextlib.AbstractContextManager[IO[bytes]]:
        if array.member is None:
            return array.path.open("rb")
        if any(member.path != array.path for member in self._members):
            self.close()
        if array not in self._members:
            with zipfile.ZipFile(array.path) as archive:  # An open member keeps the file open.
                self._members[array] = member = archive.open(array.member)
            member.MAX_SEEK_READ = _CHUNK_BYTES  # type: ignore[attr-defined]
        return contextlib.nullcontext(self._members[array])

    def close(self) -> None:
        while self._members:
            self._members.popitem()[1].close()

    __del__ = close


def _interleaved(file: IO[bytes], itemsize: int, size: int, index: int, count: int) -> bytes:
    """In Fortran order, an entry is every `count`th value."""
    step = max(_CHUNK_BYTES // (count * itemsize), 1) * itemsize
    chunks = (file.read(min(step, size - done) * count) for done in range(0, size, step))
    return b"".join(
        np.frombuffer(chunk, f"u{itemsize}")[index::count].tobytes() for chunk in chunks
    )


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise InputError(f"cannot read the tensors in {path}: {reason_of(error)}") from None
