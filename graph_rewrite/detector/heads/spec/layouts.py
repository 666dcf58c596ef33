"""The ways in which an output can hold a grid of anchors, and which of them a shape allows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

#: Batch, anchor within a cell, value, row and column. Letters that share an axis are merged.
LAYOUTS = (
    "b,ak,h,w",
    "b,h,w,ak",
    "b,a,h,w,k",
    "b,h,w,a,k",
    "b,a,k,h,w",
    "b,ahw,k",
    "b,hwa,k",
    "b,hw,ak",
    "b,k,ahw",
    "b,k,hwa",
    "b,ak,hw",
)
_USUAL_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_USUAL_PYRAMIDS = [_USUAL_STRIDES[first:end] for first in (2, 3, 4) for end in range(first + 2, 9)]

Size = tuple[int, int]


@dataclass(frozen=True)
class GridLevel:
    stride: int
    grid: Size


@dataclass(frozen=True)
class Placed:
    """An output seen as `width` values for each anchor of its levels."""

    name: str
    levels: tuple[GridLevel, ...]
    width: int


@dataclass(frozen=True)
class GridLayout:
    name: str
    slots: int

    @classmethod
    def distinct(cls, slots: int) -> list[GridLayout]:
        """With one anchor a cell, several names mean the same."""
        by_meaning: dict[str, GridLayout] = {}
        for name in LAYOUTS:
            by_meaning.setdefault(name if slots > 1 else name.replace("a", ""), cls(name, slots))
        return list(by_meaning.values())

    @property
    def axes(self) -> list[str]:
        return self.name.split(",")

    @property
    def is_flat(self) -> bool:
        return "h" not in self.axes

    @property
    def slot_first(self) -> bool:
        """Whether a level's anchors are taken as slot, row, column, or as row, column, slot."""
        return not self.is_flat or "ahw" in self.axes

    def regrouping(self, width: int) -> tuple[list[int], list[int]]:
        """A shape and then a permutation that put the anchors in order and the values last."""
        letters = self.name.replace("ahw", "p") if self.is_flat else self.name
        letters = letters.replace(",", "").replace("hw", "p")
        sizes = {"b": 0, "a": self.slots, "p": -1, "k": width}
        order = "bapk" if self.slot_first else "bpak"
        permutation = [letters.index(letter) for letter in order if letter in letters]
        return [sizes[letter] for letter in letters], permutation

    def place(
        self, name: str, shape: Sequence[int], image: Size, strides: Sequence[int]
    ) -> Placed | None:
        """How an output of this shape lies on the image, trying the given strides first."""
        if len(shape) != len(self.axes):
            return None
        sizes = {}
        for axis, size in zip(self.axes, shape, strict=True):
            sizes[axis.replace("a", "")], rest = divmod(size, self.slots if "a" in axis else 1)
            if rest or not size or (axis == "a" and size != self.slots):
                return None
        for levels in _pyramids(image, strides):
            if self.is_flat:
                fits = sum(math.prod(level.grid) for level in levels) == sizes["hw"]
            else:
                fits = [level.grid for level in levels] == [(sizes["h"], sizes["w"])]
            if fits:
                return Placed(name, levels, sizes["k"])
        return None


def _pyramids(image: Size, strides: Sequence[int]) -> Iterator[tuple[GridLevel, ...]]:
    given = [tuple(strides), *((stride,) for stride in strides)]
    usual = [*((stride,) for stride in _USUAL_STRIDES), *_USUAL_PYRAMIDS]
    for choices in (given, usual):
        for rounded in (math.ceil, math.floor):
            for choice in choices:
                yield tuple(
                    GridLevel(stride, (rounded(image[0] / stride), rounded(image[1] / stride)))
                    for stride in choice
                )
