"""Times the decode + NMS op's ONNX function in onnxruntime, from sparse heads to full ones."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.timing import cpu_milliseconds
from boxforge.ops import DECODE_NMS, nodes

_UPRIGHT = {"box_kind": "upright", "strides": [8.0]}
_ROTATED = {"box_kind": "rotated", "strides": [8.0], "angle_scale": np.pi}
_FAST = _ROTATED | {"overlap": "probiou", "suppression": "fast"}
#: Cells along a side, classes, candidates and `max_det`.
_HEADS = (92, 80, 50, 300), (92, 80, 3000, 300), (184, 1, 30_000, 30_000)


def milliseconds(values: dict[str, Any], side: int, classes: int, candidates: int) -> float:
    rng = np.random.default_rng(0)
    logits = np.full((classes, side * side), -8.0)
    anchors = rng.permutation(side * side)[:candidates]
    logits[rng.integers(classes, size=candidates), anchors] = rng.uniform(0, 3, candidates)
    maps = [rng.normal(0, 1, (1, 64, side, side)), logits.reshape(1, classes, side, side)]
    if values["box_kind"] == "rotated":
        maps.append(rng.normal(0, 1, (1, 1, side, side)))
    shapes, dtypes = [tensor.shape for tensor in maps], [np.float32] * len(maps)
    model = nodes.single_op_model(DECODE_NMS, values, shapes, dtypes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = (tensor.name for tensor in model.graph.input)
    feeds = {name: np.float32(tensor) for name, tensor in zip(names, maps, strict=True)}
    return cpu_milliseconds(partial(session.run, None, feeds))


def main() -> None:
    print("| Anchors, classes | Candidates | `max_det` | Upright | Rotated | ProbIoU, `fast` |")
    print("|---|---|---|---|---|---|")
    for side, classes, candidates, max_det in _HEADS:
        rules = {"max_det": max_det, "iou_threshold": 0.3}
        times = " | ".join(
            f"{milliseconds(kind | rules, side, classes, candidates):,.0f}"
            for kind in (_UPRIGHT, _ROTATED, _FAST)
        )
        print(f"| {side * side:,}, {classes} | {candidates:,} | {max_det:,} | {times} |")


if __name__ == "__main__":
    main()
