"""The attributes, inputs, outputs and oracle that the two NMS ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from boxforge.detections import Decoded
from boxforge.ops.schema import Attribute, ByChoice, Multiple, Op, Symbol, Tensor, Values
from boxforge.oracle.nms import candidates, nms
from boxforge.rules import NmsRules

BATCH, CLASSES = Symbol("B"), Symbol("C")
BOX_COLUMNS = ByChoice("box_kind", (4, 5))
_ROWS = BATCH, Multiple("max_det")
_AT_RUN_TIME = "thresholds", "inputs"

# fmt: off
BOX_KIND = Attribute("box_kind", "choice", "Corner boxes, or centre, size and angle.",
                     choices=("upright", "rotated"))
OVERLAP = Attribute("overlap", "choice", "Exact IoU, or the Gaussian measure ProbIoU.",
                    NmsRules.overlap, choices=("iou", "probiou"))


def rule_attributes(lowest_score: float, highest_score: float) -> tuple[Attribute, ...]:
    return (
        Attribute("score_threshold", "float", "A candidate's score must exceed this.",
                  NmsRules.score_threshold, low=lowest_score, high=highest_score),
        Attribute("iou_threshold", "float", "An overlap above this suppresses.",
                  NmsRules.iou_threshold, low=0, high=1),
        Attribute("thresholds", "choice", "With `inputs`, tensors replace the two above.",
                  "attributes", choices=("attributes", "inputs")),
        Attribute("max_det", "int", "Rows in the outputs.",
                  NmsRules.max_det, low=1, high=1 << 20),
        Attribute("max_candidates", "int", "Only this many of the best candidates enter NMS.",
                  NmsRules.max_candidates, low=1, high=1 << 24),
        Attribute("max_per_class", "int", "The most detections of one class; 0 is no limit.",
                  NmsRules.max_per_class, low=0, high=1 << 20),
        OVERLAP,
        Attribute("suppression", "choice", "Under `fast`, a suppressed box still suppresses.",
                  NmsRules.suppression, choices=("greedy", "fast", "none")),
        Attribute("class_agnostic", "int", "1 lets boxes of different classes suppress each other.",
                  0, low=0, high=1),
        Attribute("multi_label", "int", "1 makes every class a candidate, not only the best.",
                  0, low=0, high=1),
    )


THRESHOLD_INPUTS = (
    Tensor("score_threshold", "float32", (1,), "NaN passes nothing.", when=_AT_RUN_TIME),
    Tensor("iou_threshold", "float32", (1,), "Clamped to [0, 1]; NaN is 1.", when=_AT_RUN_TIME),
)

DETECTIONS = (
    Tensor("num_dets", "int32", (BATCH, 1), "Rows in use; the rest are zero."),
    Tensor("det_boxes", "float32", (*_ROWS, BOX_COLUMNS), "The boxes."),
    Tensor("det_scores", "float32", _ROWS, "Best first."),
    Tensor("det_classes", "int32", _ROWS, "The classes."),
    Tensor("det_indices", "int32", _ROWS, "The source box; in maps, by level, slot, row, column."),
    Tensor("num_overflow", "int32", (BATCH, 1), "Candidates that the cap left out."),
)
# fmt: on


def rules_of(values: Values) -> NmsRules:
    rules = {field.name: values[field.name] for field in fields(NmsRules)}
    rules.update((name, bool(rules[name])) for name in ("class_agnostic", "multi_label"))
    return NmsRules(**rules)


def reference_detections(
    op: Op,
    values: Values,
    inputs: Sequence[np.ndarray],
    read_image: Callable[[int], tuple[Decoded, np.ndarray | None]],
) -> list[np.ndarray]:
    """`read_image` gives an image's boxes and scores, and what orders the scores, if not they."""
    rules = rules_of(values)
    if values["thresholds"] == "inputs":
        score, overlap = inputs[-2].item(), inputs[-1].item()
        rules = replace(rules, score_threshold=score, iou_threshold=np.maximum(overlap, 0))
    shapes: list[Any] = op.output_shapes(values, [array.shape for array in inputs])
    outputs = [
        np.zeros(shape, np.int32 if tensor.dtype == "int32" else np.float64)
        for shape, tensor in zip(shapes, DETECTIONS, strict=True)
    ]
    counts, boxes, scores, classes, indices, overflow = outputs
    for image in range(len(counts)):
        decoded, logits = read_image(image)
        ordered = candidates(decoded, rules, logits)
        kept = nms(ordered, rules)
        rows = image, slice(0, len(kept))
        counts[image], overflow[image] = len(kept), max(len(ordered) - rules.max_candidates, 0)
        boxes[rows], scores[rows] = kept.boxes, kept.scores
        classes[rows], indices[rows] = kept.classes, kept.anchors
    return outputs
