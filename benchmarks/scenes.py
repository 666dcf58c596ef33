"""Boxes to time: the public scenes where they are at hand, and otherwise seeded ones like them."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from boxforge.oracle.boxes import corners, rotation
from boxforge.oracle.decode import Logits, sigmoid
from boxforge.rules import HeadCoding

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


def head_maps(coding: HeadCoding, classes: int, objects: int, seed: int) -> list[np.ndarray]:
    """FP16 maps of one 640 px image, in which 3 x 3 cells of a level see each object."""
    rng = np.random.default_rng(seed)
    grids = tuple((640 // int(stride),) * 2 for stride in coding.strides)
    starts = np.cumsum([0] + [height * width for height, width in grids])
    sides = rng.normal(0, 1, (starts[-1], 4, coding.bins))
    logits, turns = rng.normal(-8, 1, (starts[-1], classes)), rng.normal(0, 1, starts[-1])
    steps = np.indices((3, 3)).reshape(2, -1).T - 1
    for level in rng.integers(len(grids), size=objects):
        width = grids[level][1]
        anchors = starts[level] + (rng.integers(1, width - 1, 2) + steps) @ [1, width]
        turns[anchors] = turn = rng.normal(size=())
        local = steps @ rotation(sigmoid(turn) * coding.angle_scale + coding.angle_offset)
        distances = np.tile(rng.uniform(2, 7, 2), 2) + np.hstack([local, -local])
        distances += rng.normal(0, 0.2, distances.shape)
        sides[anchors] = -np.square(np.arange(coding.bins) - distances[..., None])
        logits[anchors, rng.integers(classes)] = rng.uniform(-1, 4, len(anchors))
    maps = Logits(sides, logits, turns, grids).to_maps(coding.rotated)
    return [one.astype(np.float16) for one in maps]


def _objects(
    rng: np.random.Generator, count: int, centres: tuple[int, int], heights: tuple[int, int]
) -> np.ndarray:
    height = rng.uniform(*heights, count)
    columns = [*rng.uniform(*centres, (2, count)), height * rng.uniform(1, 4, count), height]
    return np.stack([*columns, rng.uniform(-np.pi / 2, np.pi / 2, count)], 1).astype(np.float32)
