"""Buffers between guard bands, on the host or on a GPU."""

from __future__ import annotations

import ctypes
import mmap

import numpy as np

BAND = 1 << 16
#: Beyond the bands, so that a stray access on the host never lands in other data.
MARGIN = 1 << 26
#: As floats they are NaN, then positive, then negative. No two share a byte.
_POISONS = (0xFFC0, 0x4840, 0xC880)


def poison(kind: int, owner: int) -> int:
    """Each buffer has its own, or a copy from one guard band to another would not show."""
    return _POISONS[kind] + owner % 63


class HostRegion:
    """Host memory, which a kernel uses in place."""

    def __init__(self, size: int) -> None:
        whole = np.frombuffer(mmap.mmap(-1, size + 2 * MARGIN, mmap.MAP_PRIVATE), np.uint8)
        self.bytes = whole[MARGIN:-MARGIN]
        self.address = self.bytes.ctypes.data

    def fence(self, is_closed: bool) -> None:
        """Closed margins make a far access crash. Open ones let a known fault be examined."""
        access = 0 if is_closed else mmap.PROT_READ | mmap.PROT_WRITE
        first = self.bytes.ctypes.data
        for start in (first - MARGIN, first + self.bytes.size):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(MARGIN), access)

    def upload(self) -> None:
        pass

    def download(self) -> None:
        pass


class DeviceRegion(HostRegion):
    """GPU memory with a copy on the host. Each copy waits for the default stream's kernels."""

    def __init__(self, size: int) -> None:
        from polygraphy import cuda

        super().__init__(size)
        self._device = cuda.DeviceArray((size,), np.uint8)
        self.address = self._device.ptr

    def upload(self) -> None:
        self._device.copy_from(self.bytes)

    def download(self) -> None:
        self._device.copy_to(self.bytes)


class Memory:
    """Keeps its regions from run to run."""

    def __init__(self, kind: type[HostRegion] = HostRegion) -> None:
        self._kind, self._is_fenced = kind, True
        self._regions: dict[tuple[int, int], HostRegion] = {}

    def region(self, owner: int, size: int) -> HostRegion:
        capacity = 2 * BAND + max(BAND, 1 << size.bit_length())
        if (owner, capacity) not in self._regions:
            self._regions[owner, capacity] = self._kind(capacity)
            self._regions[owner, capacity].fence(self._is_fenced)
        return self._regions[owner, capacity]

    def open_margins(self) -> None:
        self._is_fenced = False
        for region in self._regions.values():
            region.fence(False)


class Guarded:
    """`size` bytes, and a band either side. Each of the three has a kind of poison."""

    def __init__(
        self, memory: Memory, owner: int, size: int, kinds: tuple[int, int, int], data: bytes = b""
    ) -> None:
        self.region, self.size = memory.region(owner, size), size
        self.address = self.region.address + BAND
        self._before, self._inside, self._after = (poison(kind, owner) for kind in kinds)
        words = self.region.bytes.view(np.uint16)
        words[: BAND // 2], words[BAND // 2 :] = self._before, self._after
        self.content = self.region.bytes[BAND : BAND + size]
        self.poisoned = np.full(size // 2 + 1, self._inside, np.uint16).view(np.uint8)[:size]
        self.content[:] = np.frombuffer(data, np.uint8) if data else self.poisoned
        self.region.upload()

    def poison_again(self) -> None:
        self.content[:] = self.poisoned
        self.region.upload()

    def written_before(self) -> int:
        """How many bytes before the start the farthest write lies, or 0."""
        changed = _changed(self.region.bytes[:BAND], self._before, 0)
        return BAND - int(changed[0]) if changed.size else 0

    def written_after(self) -> int:
        changed = _changed(self.region.bytes[BAND + self.size :], self._after, self.size % 2)
        return int(changed[-1]) + 1 if changed.size else 0


def _changed(band: np.ndarray, word: int, phase: int) -> np.ndarray:
    """The offsets of the bytes that are no longer poison. With a phase of 1 it starts mid-word."""
    if (band[phase:].view(np.uint16) == word).all() and not (phase and band[0] != word >> 8):
        return np.empty(0, np.intp)
    poisoned = np.full(band.size, word, np.uint16).view(np.uint8)
    return np.flatnonzero(band != poisoned[phase : phase + band.size])
