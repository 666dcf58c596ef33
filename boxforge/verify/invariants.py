"""What a converted model's outputs promise, whatever the image."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

_ROWS = ("det_boxes", "det_scores", "det_classes")


def broken_invariant(
    outputs: Mapping[str, np.ndarray], image: int, box_columns: int | None = None
) -> str | None:
    """Boxes may be of either kind, unless `box_columns` says which."""
    if any(len(outputs[name]) <= image for name in ("num_dets", *_ROWS)):
        return f"the outputs have no row for image {image + 1} of the batch"
    count = int(outputs["num_dets"][image, 0])
    boxes, scores, classes = (outputs[name][image] for name in _ROWS)
    box_columns = box_columns or (5 if boxes.shape[-1] == 5 else 4)
    if boxes.shape != (len(scores), box_columns) or classes.shape != scores.shape:
        return f"det_boxes has shape {list(boxes.shape)}, not [{len(scores)}, {box_columns}]"
    if not 0 <= count <= len(scores):
        return f"num_dets is {count}, with {len(scores)} rows"
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        return "a box or score is not finite"
    if any(
        outputs[name][image, count:].any() for name in (*_ROWS, "det_extras") if name in outputs
    ):
        return "the padding is not zero"
    if (classes[:count] < 0).any():
        return "a class is negative"
    # A GPU's exponential may swap neighbouring floats.
    if (np.diff(scores[:count]) > 1e-6).any():
        return "the scores are not in descending order"
    return None
