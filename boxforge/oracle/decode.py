"""Decoding of raw head maps, for every anchor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxforge.detections import Decoded
from boxforge.oracle.boxes import rotation
from boxforge.rules import HeadCoding


@dataclass(frozen=True)
class Logits:
    """One image's head maps, an anchor a row: [A, 4, bins], [A, C] and [A]."""

    sides: np.ndarray
    classes: np.ndarray
    angles: np.ndarray
    grids: tuple[tuple[int, int], ...]

    @classmethod
    def from_maps(cls, maps: Sequence[np.ndarray], levels: int, image: int) -> Logits:
        """Reads maps in the op's order: box maps, class maps, then angle maps if there are any."""

        def rows(group: Sequence[np.ndarray]) -> np.ndarray:
            flat = [one[image].reshape(one.shape[1], -1) for one in group]
            return np.concatenate(flat, axis=1).T.astype(np.float64)

        sides, classes = rows(maps[:levels]), rows(maps[levels : 2 * levels])
        angles = rows(maps[2 * levels :])[:, 0] if maps[2 * levels :] else np.zeros(len(sides))
        grids = tuple((one.shape[2], one.shape[3]) for one in maps[:levels])
        return cls(sides.reshape(len(sides), 4, sides.shape[1] // 4), classes, angles, grids)

    def to_maps(self, rotated: bool) -> list[np.ndarray]:
        """The inverse of `from_maps`: float32 maps for a batch of one."""
        ends = np.cumsum([height * width for height, width in self.grids])
        groups = [self.sides, self.classes, *([self.angles] if rotated else [])]
        return [
            np.ascontiguousarray(part.reshape(len(part), -1).T, np.float32).reshape(1, -1, *grid)
            for group in groups
            for part, grid in zip(np.split(group, ends[:-1]), self.grids, strict=True)
        ]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-np.asarray(logits, np.float64)))


def expected_distances(side_logits: np.ndarray) -> np.ndarray:
    """The mean of the softmax over the last axis, in cells."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(side_logits - side_logits.max(axis=-1, keepdims=True))
        return weights @ np.arange(weights.shape[-1]) / weights.sum(axis=-1)


def anchor_points(
    grids: Sequence[tuple[int, int]], coding: HeadCoding
) -> tuple[np.ndarray, np.ndarray]:
    """Each anchor's position [A, 2] and stride [A], in pixels."""
    cells = [np.indices(grid).reshape(2, -1)[::-1].T for grid in grids]
    strides = np.repeat(np.array(coding.strides, np.float64), [len(level) for level in cells])
    return (np.concatenate(cells) + coding.cell_offset) * strides[:, None], strides


def boxes_around(
    points: np.ndarray, distances: np.ndarray, angles: np.ndarray | None
) -> np.ndarray:
    """Boxes from the pixel distances [N, 4] to their left, top, right and bottom sides."""
    before, after = distances[:, :2], distances[:, 2:]
    if angles is None:
        return np.concatenate([points - before, points + after], axis=1)
    centres = points + (rotation(angles) @ ((after - before) / 2)[..., None])[..., 0]
    return np.concatenate([centres, before + after, angles[:, None]], axis=1)


def decode_angles(angle_logits: np.ndarray, coding: HeadCoding) -> np.ndarray | None:
    if not coding.rotated:
        return None
    return sigmoid(angle_logits) * coding.angle_scale + coding.angle_offset


def decode(logits: Logits, coding: HeadCoding) -> Decoded:
    points, strides = anchor_points(logits.grids, coding)
    distances = expected_distances(logits.sides) * strides[:, None]
    boxes = boxes_around(points, distances, decode_angles(logits.angles, coding))
    return Decoded(boxes, sigmoid(logits.classes))
