"""Reads the detections out of what any runner returned, and refuses what holds none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from polygraphy import util

Arrays = dict[str, np.ndarray]
REQUIRED = ("num_dets", "det_boxes", "det_scores", "det_classes")
#: They have a row for each detection.
ROWS = ("det_boxes", "det_scores", "det_classes", "det_indices", "det_extras")


def arrays_of(result: Mapping[str, Any]) -> Arrays:
    """Copies, which may be reordered."""
    arrays = {name: np.array(util.array.to_numpy(one)) for name, one in result.items()}
    if "num_dets" in arrays:
        arrays["num_dets"] = arrays["num_dets"].reshape(-1, 1)
    return arrays


def wrong_layout(outputs: Arrays) -> str | None:
    if absent := [name for name in REQUIRED if name not in outputs]:
        return f"it has no output {absent[0]}"
    boxes = outputs["det_boxes"]
    if boxes.ndim != 3 or boxes.shape[2] not in (4, 5):
        return f"det_boxes has shape {list(boxes.shape)}, not [batch, rows, 4 or 5]"
    for name in ("num_dets", *ROWS):
        due = (len(boxes), 1) if name == "num_dets" else boxes.shape[:2]
        rank = 3 if name in ("det_boxes", "det_extras") else 2
        if name in outputs and (outputs[name].shape[:2] != due or outputs[name].ndim != rank):
            return (
                f"{name} has shape {list(outputs[name].shape)}, and det_boxes {list(boxes.shape)}"
            )
    if any(outputs[name].dtype.kind not in "iu" for name in ("num_dets", "det_classes")):
        return "num_dets or det_classes does not hold integers"
    return None


def put_in_order(outputs: Arrays, image: int) -> bool:
    """Sorts one image's rows by score. Returns whether any of them was out of place."""
    count = max(int(outputs["num_dets"][image, 0]), 0)
    scores = outputs["det_scores"][image, :count].copy()
    order = np.argsort(-scores, kind="stable")
    for name in filter(outputs.__contains__, ROWS):
        outputs[name][image, : len(order)] = outputs[name][image, order]
    return not np.allclose(scores, scores[order], 0, 1e-6, equal_nan=True)
