"""The decode + NMS op: its declaration and its oracle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from boxforge.ops.decode_nms_body import decode_nms_body
from boxforge.ops.schema import Attribute, ByChoice, Multiple, Op, Symbol, Tensor, Values
from boxforge.ops.suppression_body import TOP_K_LIMIT
from boxforge.oracle.decode import Logits, decode
from boxforge.oracle.nms import candidates, nms
from boxforge.rules import HeadCoding, NmsRules


def to_attributes(coding: HeadCoding, rules: NmsRules) -> dict[str, Any]:
    return DECODE_NMS.check_attributes(asdict(coding) | asdict(rules))


def from_attributes(values: Values) -> tuple[HeadCoding, NmsRules]:
    coding = {field.name: values[field.name] for field in fields(HeadCoding)}
    rules = {field.name: values[field.name] for field in fields(NmsRules)}
    rules["class_agnostic"] = bool(rules["class_agnostic"])
    return HeadCoding(**coding), NmsRules(**rules)


def _reference(values: Values, maps: Sequence[np.ndarray]) -> list[np.ndarray]:
    coding, rules = from_attributes(values)
    shapes: list[Any] = DECODE_NMS.output_shapes(values, [one.shape for one in maps])
    outputs = [
        np.zeros(shape, np.int32 if tensor.dtype == "int32" else np.float64)
        for shape, tensor in zip(shapes, DECODE_NMS.outputs, strict=True)
    ]
    counts, boxes, scores, classes, indices, overflow = outputs
    for image in range(len(counts)):
        logits = Logits.from_maps(maps, len(coding.strides), image)
        ordered = candidates(decode(logits, coding), rules.score_threshold, logits.classes)
        kept = nms(ordered, rules)
        rows = image, slice(0, len(kept))
        counts[image], overflow[image] = len(kept), max(len(ordered) - rules.max_candidates, 0)
        boxes[rows], scores[rows] = kept.boxes, kept.scores
        classes[rows], indices[rows] = kept.classes, kept.anchors
    return outputs


_BATCH, _CLASSES = Symbol("B"), Symbol("C")
_GRID = Symbol("H", per_entry=True), Symbol("W", per_entry=True)
_ROWS = _BATCH, Multiple("max_det")

# fmt: off
DECODE_NMS = Op(
    name="BoxforgeDecodeNMS",
    version=1,
    doc="Turns the raw maps of an anchor-free DFL head into final detections.",
    attributes=(
        Attribute("box_kind", "choice", "Corner boxes, or centre, size and angle.",
                  choices=("upright", "rotated")),
        Attribute("strides", "floats", "Pixels per cell, one for each level.",
                  low=0.0625, high=4096, max_length=8),
        Attribute("bins", "int", "Length of each side's distance distribution.",
                  16, low=2, high=256),
        Attribute("cell_offset", "float", "Where the anchor lies within its cell.",
                  0.5, low=-1, high=1),
        Attribute("angle_scale", "float", "angle = sigmoid(logit) x angle_scale + angle_offset.",
                  0.0, low=-100, high=100),
        Attribute("angle_offset", "float", "In radians.", 0.0, low=-100, high=100),
        Attribute("score_threshold", "float", "A candidate's score must exceed this.",
                  NmsRules.score_threshold, low=0, high=1),
        Attribute("iou_threshold", "float", "An overlap above this suppresses.",
                  NmsRules.iou_threshold, low=0, high=1),
        Attribute("max_det", "int", "Rows in the outputs.",
                  NmsRules.max_det, low=1, high=TOP_K_LIMIT),
        Attribute("max_candidates", "int", "Only this many of the best candidates enter NMS.",
                  NmsRules.max_candidates, low=1, high=1 << 24),
        Attribute("overlap", "choice", "Exact IoU, or the Gaussian measure ProbIoU.",
                  NmsRules.overlap, choices=("iou", "probiou")),
        Attribute("suppression", "choice", "Under `fast`, a suppressed box still suppresses.",
                  NmsRules.suppression, choices=("greedy", "fast", "none")),
        Attribute("class_agnostic", "int", "1 lets boxes of different classes suppress each other.",
                  0, low=0, high=1),
    ),
    inputs=(
        Tensor("box_logits", "float", (_BATCH, Multiple("bins", 4), *_GRID),
               "Distributions of the left, top, right and bottom distances.", each="strides"),
        Tensor("class_logits", "float", (_BATCH, _CLASSES, *_GRID),
               "score = sigmoid(logit).", each="strides"),
        Tensor("angle_logits", "float", (_BATCH, 1, *_GRID),
               "See `angle_scale`.", each="strides", when=("box_kind", "rotated")),
    ),
    outputs=(
        Tensor("num_dets", "int32", (_BATCH, 1), "Rows in use; the rest are zero."),
        Tensor("det_boxes", "float32", (*_ROWS, ByChoice("box_kind", (4, 5))), "In input pixels."),
        Tensor("det_scores", "float32", _ROWS, "Best first."),
        Tensor("det_classes", "int32", _ROWS, "Each anchor's best class."),
        Tensor("det_indices", "int32", _ROWS, "The source anchor: by level, row, then column."),
        Tensor("num_overflow", "int32", (_BATCH, 1), "Candidates that the cap left out."),
    ),
    reference=_reference,
    body=decode_nms_body,
)
# fmt: on
