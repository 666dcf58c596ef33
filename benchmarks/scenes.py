"""Boxes to time: the public scenes where they are at hand, and otherwise seeded ones like them."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from boxforge.boxes import corners

SIDE = 1024
_COPIES_PER_OBJECT = 10
#: Wider than any box, so that tiles do not touch.
_GAP = 160


def load_scenes(public_data: Path | None) -> dict[str, np.ndarray]:
    if public_data:
        return dict(np.load(public_data / "vectors/bench_scenes.npz"))
    rng, scenes = np.random.default_rng(0), {}
    for side in "ab":
        scenes[f"overlap_{side}"] = _objects(rng, 500, (480, 544), (40, 80))
        scenes[f"sparse_{side}"] = _objects(rng, 500, (0, SIDE), (8, 24))
    for count in (1000, 10_000):
        objects = _objects(rng, count // _COPIES_PER_OBJECT, (0, SIDE), (8, 24))
        boxes = rng.permutation(np.repeat(objects, _COPIES_PER_OBJECT, axis=0))
        boxes[:, :2] += rng.normal(0, 0.1, (count, 2)) * boxes[:, 3:4]
        boxes[:, 2:4] *= np.exp(rng.normal(0, 0.08, (count, 2)))
        boxes[:, 4] += rng.normal(0, 0.05, count)
        points = corners(boxes).astype(np.float32)
        scenes[f"nms{count}_boxes"] = boxes
        scenes[f"nms{count}_xyxy"] = np.concatenate([points.min(axis=1), points.max(axis=1)], 1)
        scenes[f"nms{count}_scores"] = ((rng.permutation(count) + 1) / (count + 1)).astype("f4")
    return scenes


def tiled(boxes: np.ndarray, scores: np.ndarray, tiles: int) -> tuple[np.ndarray, np.ndarray]:
    """Copies [tiles, N, ...] of a scene that lie side by side: more boxes at the same density."""
    rng, across = np.random.default_rng(1), math.ceil(math.sqrt(tiles))
    copies = np.tile(boxes, (tiles, 1, 1))
    for tile, copy in enumerate(copies):
        shift = np.array(divmod(tile, across), np.float32) * (SIDE + _GAP)
        copy += np.tile(shift, 2) if boxes.shape[1] == 4 else np.pad(shift, (0, 3))
    return copies, np.stack([rng.permutation(scores) + rng.uniform(0, 1e-4) for _ in copies])


def _objects(
    rng: np.random.Generator, count: int, centres: tuple[int, int], heights: tuple[int, int]
) -> np.ndarray:
    height = rng.uniform(*heights, count)
    columns = [*rng.uniform(*centres, (2, count)), height * rng.uniform(1, 4, count), height]
    return np.stack([*columns, rng.uniform(-np.pi / 2, np.pi / 2, count)], 1).astype(np.float32)
