"""Pairs of boxes that between them reach every case of an overlap."""

from __future__ import annotations

import numpy as np

from boxforge.boxes import corners, rotation

#: The range of a box's longer side.
PIXELS, NORMALISED = (4.0, 4000.0), (0.004, 4.0)
#: Thinner boxes leave a float32 ProbIoU with too few digits to prove anything.
MAX_ASPECT = 100.0

Pair = tuple[np.ndarray, np.ndarray]


def varied(rng: np.random.Generator, count: int, sides: tuple[float, float] = PIXELS) -> Pair:
    """Crossing, disjoint, contained, nearly equal, concentric, parallel and grazing pairs."""
    length = _spread(rng, *sides, count)
    a, b = _boxes(rng, length), _boxes(rng, length * _spread(rng, 0.5, 2, count))
    a[:, :2] = rng.normal(size=(count, 2)) * (length * _spread(rng, 0.1, 30, count))[:, None]
    offset = rng.normal(size=(count, 2)) * length[:, None] * 0.25
    kind = rng.integers(10, size=count)[:, None]

    offset = np.where(kind == 0, offset * _spread(rng, 2, 60, count)[:, None], offset)
    inner = a[:, 2:4].min(axis=1, keepdims=True) * _spread(rng, 0.02, 0.6, count)[:, None]
    b[:, 2:4] = np.where(kind == 1, inner * rng.uniform(0.5, 1, (count, 2)), b[:, 2:4])
    offset = np.where(kind == 1, inner * 0.1, np.where(kind == 2, 0, offset))
    b[:, 4:] = np.where(kind == 3, a[:, 4:], b[:, 4:])
    b[:, :2] = a[:, :2] + offset

    # Corner into corner, as far apart as two boxes can overlap: a gate on distance shows here.
    facing = b.copy()
    facing[:, 4] = a[:, 4] + np.arctan2(a[:, 3], a[:, 2]) - np.arctan2(b[:, 3], b[:, 2])
    reach = sum(corners(boxes)[:, 2] - boxes[:, :2] for boxes in (a, facing))
    facing[:, :2] = a[:, :2] + reach * (1 - _spread(rng, 0.005, 0.5, count))[:, None]
    b = np.where(kind == 4, facing, b)
    b = np.where((kind == 5) | (kind == 6), nudged(rng, a, _spread(rng, 1e-3, 0.2, count)), b)
    swapped = rng.random((count, 1)) < 0.5
    return np.where(swapped, b, a), np.where(swapped, a, b)


def crowd(rng: np.random.Generator, count: int) -> Pair:
    """Every box overlaps every other, so that no place in the result is zero by chance."""
    a, b = rng.uniform([-8, -8, 30, 30, -4], [8, 8, 70, 70, 4], (2, count, 5))
    return a, b


def degenerate(rng: np.random.Generator, count: int) -> Pair:
    """Equal boxes, and boxes whose edges are parallel or on one line."""
    a = rng.uniform([0, 0, 20, 20, -4], [200, 200, 90, 90, 4], (count, 5))
    a[1::3, 4] = 0
    b = a.copy()
    b[:, :2] += rotation(a[:, 4])[:, :, 0] * a[:, 2:3] * rng.choice([0, 0.5, 1], (count, 1))
    b[2::4, :4] += rng.uniform(-9, 9, b[2::4, :4].shape)
    return a, b


def without_area(rng: np.random.Generator, count: int) -> Pair:
    """PairAxes of zeros, as padding leaves them, and negative widths."""
    boxes = np.stack(crowd(rng, count))
    boxes[..., 2] *= -1
    boxes[:, rng.random(count) < 0.5] = 0
    return boxes[0], boxes[1]


def extreme(rng: np.random.Generator, count: int) -> Pair:
    """Far beyond the proof: needles, level so that they lose no digits, and many turns."""
    boxes = np.stack(crowd(rng, count))
    kind = rng.integers(3, size=(2, count))
    boxes[..., 2] *= np.where(kind == 0, 1e6, 1)
    boxes[..., 3] *= np.where(kind == 1, 1e6, 1)
    boxes[..., 4] *= np.where(kind == 2, 1e4, 0)
    return boxes[0], boxes[1]


def nudged(rng: np.random.Generator, boxes: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    """Moves each box's outline by about this share of its shorter side."""
    short, long = boxes[..., 2:4].min(axis=-1), boxes[..., 2:4].max(axis=-1)
    steps = np.stack([short, short, short, short, short / long], axis=-1)
    return boxes + rng.uniform(-1, 1, boxes.shape) * steps * np.asarray(share)[..., None]


def _spread(rng: np.random.Generator, low: float, high: float, count: int) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def _boxes(rng: np.random.Generator, length: np.ndarray) -> np.ndarray:
    count = len(length)
    aspect = np.where(rng.random(count) < 0.25, MAX_ASPECT, 3) ** rng.random(count)
    sizes = rng.permuted(np.stack([length, length / aspect], axis=1), axis=1)
    return np.column_stack([np.zeros((count, 2)), sizes, rng.uniform(-7, 7, count)])
