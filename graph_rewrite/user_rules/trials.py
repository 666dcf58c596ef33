"""The shapes and values on which a replacement is tried."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from boxforge.ops.schema import Shape

#: One shape for each input.
Shapes = tuple[tuple[int, ...], ...]

_SCALES = 1e-4, 1e-2, 10.0, 1e3, 1e6
_SPREADS = 2, 8, 32, 128, 1 << 15
_AROUND = np.array([1, 1, 1 - 1e-6, 1 + 1e-6, 0.999, 1.001, 0.9, 1.1, 0.5, 2])
_MOST_LANDMARKS, _CHEAP = 16, 4096
#: In values. A usual tile has 1024.
_SEVERAL_TILES = 5000


def other_sizes(declared: Sequence[Shape], real: Shapes) -> Iterator[Shapes]:
    """Dynamic sizes that must be equal may have different names, or equal sizes by chance."""
    for sizes, by_name in itertools.product([(3, 5, 7, 2), (8, 4, 12), (1,)], (True, False)):
        yield _resized(declared, real, sizes, by_name)


def several_tiles(declared: Sequence[Shape], real: Shapes) -> Iterator[Shapes]:
    """With large, odd dynamic sizes, and then ever smaller ones, for an op that limits them."""
    dynamic = [[dim for dim in dims if not isinstance(dim, int)] for dims in declared]
    if not (axes := max(map(len, dynamic), default=0)):
        return
    pairs = zip(declared, dynamic, strict=True)
    fixed = max(math.prod(n for n in dims if isinstance(n, int)) for dims, own in pairs if own)
    # Where the names differ, an output may have them all.
    named = max(axes, len({dim for dims in dynamic for dim in dims}))
    sides = [math.ceil((_SEVERAL_TILES / max(1, fixed)) ** (1 / n)) for n in (named, axes)]
    for halvings in range(max(sides).bit_length()):
        for side, by_name in zip(sides, (True, False), strict=True):
            odd = max(3, side >> halvings | 1)
            yield _resized(declared, real, (odd, odd + 2), by_name)


def _resized(
    declared: Sequence[Shape], real: Shapes, sizes: Sequence[int], by_name: bool
) -> Shapes:
    fresh, chosen = itertools.cycle(sizes), dict[object, int]()
    shapes = []
    for dims, shape in zip(declared, real, strict=True):
        keys = [(by_name and dim) or size for dim, size in zip(dims, shape, strict=True)]
        shapes.append(
            tuple(
                dim if isinstance(dim, int) else chosen.setdefault(key, next(fresh))
                for dim, key in zip(dims, keys, strict=True)
            )
        )
    return tuple(shapes)


def smaller(shapes: Shapes) -> Iterator[Shapes]:
    """With the last axes cut down, then the first: constants fix those that they broadcast to."""
    if max(map(math.prod, shapes), default=0) > _CHEAP:
        for axes in (slice(None), slice(2, None), slice(None, -1)):
            cut = {size for shape in shapes for size in shape[axes] if size > 8}
            yield tuple(tuple(8 if size in cut else size for size in shape) for shape in shapes)


def landmarks(constants: Sequence[np.ndarray]) -> list[float]:
    """Where a bound may start to act: at a constant, or at one that another has scaled or moved."""
    ends = [float(f(array)) for array in constants if array.size for f in (np.min, np.max)]
    own = [end for end in dict.fromkeys(ends) if 0 < abs(end) < 1e37]
    derived = [n for a, b in itertools.permutations(own[:4], 2) for n in (a / b, a * b, a - b)]
    # Exactly there, the rounding of the earlier nodes would decide.
    derived = [1.003 * mark for mark in derived]
    return [mark for mark in dict.fromkeys(own + derived) if abs(mark) < 1e37][:_MOST_LANDMARKS]


def usual(shape: Sequence[int], dtype: str, rng: np.random.Generator) -> np.ndarray:
    if np.dtype(dtype).kind == "f":
        return np.asarray(3 * rng.standard_normal(shape, np.float32), dtype)
    return np.asarray(rng.integers(-128, 128, shape), dtype)


def varied(
    shape: Sequence[int], dtype: str, marks: Sequence[float], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, bool]]:
    """As many for any input, with whether each was placed on purpose.

    Each has one magnitude, since the tolerance is a share of the largest value.
    """
    is_float = np.dtype(dtype).kind == "f"
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)

    def clipped(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(values, float(limits.min), float(limits.max)), dtype)

    for scale, spread in zip(_SCALES, _SPREADS, strict=True):
        noise = rng.standard_normal(shape)
        yield clipped(noise * (scale if is_float else spread)), False
        yield clipped(np.abs(noise) * (scale if is_float else spread)), False
    yield clipped(rng.choice([0.0, -0.0, 0.0, 1.0, -1.0], shape)), True
    for mark in marks:
        for signed in (mark, -mark):
            if is_float:
                yield clipped(signed * rng.choice(_AROUND, shape)), True
            else:
                yield clipped(signed + rng.integers(-3, 4, shape)), True
