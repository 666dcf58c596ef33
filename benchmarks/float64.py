"""Times `rotated_iou` and `nms` on one scene, as float32 and as several kinds of float64."""

from __future__ import annotations

from functools import partial

import numpy as np

import boxforge
from benchmarks.timing import cpu_milliseconds


def forms(count: int, side: float) -> dict[str, np.ndarray]:
    """About four boxes to an object."""
    rng = np.random.default_rng(0)
    objects = rng.uniform([0, 0, 6, 6, -2], [side, side, 30, 30, 2], (count // 4, 5))
    pixels = objects[rng.integers(len(objects), size=count)]
    pixels = pixels + rng.normal(0, [1.5, 1.5, 0.8, 0.8, 0.1], pixels.shape)
    town = pixels * [1e-6, 1e-6, 1e-6, 1e-6, 1] + [-122.3, 47.6, 0, 0, 0]
    towns = town + np.outer(np.arange(count) % 2, [200, 0, 0, 0, 0])
    return {
        "float32": pixels.astype(np.float32),
        "float64 pixels": pixels,
        "Longitudes, one town": town,
        "Two continents": towns,
    }


def main() -> None:
    boxforge.set_num_threads(1)
    print("| Work |", " | ".join(forms(4, 1)), "|\n|---|---|---|---|---|")
    for name, side in ("sparse", 1000), ("overlapping", 30):
        calls = (partial(boxforge.rotated_iou, boxes, boxes) for boxes in forms(500, side).values())
        times = " | ".join(f"{cpu_milliseconds(call):.3g}" for call in calls)
        print(f"| IoU, 500 x 500, {name} | {times} |")
    for count, side in (1000, 1000), (10_000, 1000), (100_000, 3200):
        scores = np.random.default_rng(1).random(count)
        calls = (
            partial(boxforge.nms, boxes, scores.astype(boxes.dtype), 0.5)
            for boxes in forms(count, side).values()
        )
        times = " | ".join(f"{cpu_milliseconds(call):.3g}" for call in calls)
        print(f"| NMS, {count:,} boxes | {times} |")


if __name__ == "__main__":
    main()
