"""Each foreign NMS node's conventions, as its kernels have them.

The sources are TensorRT's efficientNMSPlugin (11.1) and batchedNMSPlugin (9.3), and mmdeploy's
backend_ops (September 2024). All make every class of a box a candidate. Their rotated boxes are
ours: radians, with a positive angle turning x toward y.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from boxforge.errors import InputError
from boxforge.graph_rewrite.normalise.foreign_call import ForeignCall, Operand, Selected
from boxforge.ops.bodies.selection import TOP_K_LIMIT
from boxforge.ops.builder import Builder, Value
from boxforge.rules import shortest_float32

#: A node's outputs, each with the type that its kernel gives it.
Outputs = list[tuple[Value, type]]

_EFFICIENT_CAP = 5000
#: Under this score threshold, EfficientNMS marks rejected candidates but does not remove them.
_EFFICIENT_DENSE_BELOW = 0.007


def efficient_nms(call: ForeignCall) -> Outputs:
    call.expect(inputs=(2, 3), outputs=(4,))
    boxes, scores = call.boxes(4), call.scores()
    threshold = _just_below(call.number("score_threshold", 0.5))
    boxes = replace(boxes, value=_efficient_corners(call, boxes))
    if call.number("score_activation", 0):
        scores = replace(scores, value=call.g.op("Sigmoid", scores.value))
    found = call.select(
        boxes,
        call.without_class(scores, call.number("background_class", -1), threshold),
        _EFFICIENT_CAP,
        score_threshold=threshold,
        iou_threshold=_just_below(call.number("iou_threshold", 0.5)),
        max_det=call.number("max_output_boxes", 100),
        class_agnostic=call.number("class_agnostic", 0),
    )
    if call.number("score_threshold", 0.5) < _EFFICIENT_DENSE_BELOW:
        call.departures.append(
            "spare rows are zero; at so low a threshold, that node fills them with rejected boxes"
        )
    return [
        (found.count, np.int32),
        (found.boxes, np.float32),
        (found.scores, np.float32),
        (found.classes, np.int32),
    ]


def _just_below(threshold: float) -> float:
    """`x > result` is `x >= threshold` in float32. Never a denormal, which a GPU may flush."""
    below = np.nextafter(np.float32(threshold), np.float32(-np.inf))
    return shortest_float32(float(below if threshold else -np.finfo(np.float32).tiny))


def _efficient_corners(call: ForeignCall, boxes: Operand) -> Value:
    g, coding = call.g, call.number("box_coding", 0)
    if coding not in (0, 1):
        raise InputError(f"its box_coding is {coding}, not 0 or 1")
    anchors = None
    if len(call.inputs) == 3:
        if len(shape := call.inputs[2].shape) != 3:
            raise InputError(f"its anchors have shape {list(shape)}, not [1 or B, N, 4]")
        anchors = call.inputs[2].value
        anchors = anchors.unsqueeze(2) if len(boxes.shape) == 4 else anchors
    if coding == 0:
        return _in_order(g, boxes.value) + _in_order(g, anchors) if anchors else boxes.value
    centre, size = _halves(g, boxes.value)
    if anchors:
        anchor_centre, anchor_size = _halves(g, anchors)
        centre, size = centre * anchor_size + anchor_centre, anchor_size * g.op("Exp", size)
    half = size * 0.5
    return g.op("Concat", centre - half, centre + half, axis=-1)


def _halves(g: Builder, boxes: Value) -> list[Value]:
    return g.multi_op("Split", 2, boxes, [2, 2], axis=-1)


def _in_order(g: Builder, corners: Value) -> Value:
    pair = _halves(g, corners)
    return g.op("Concat", g.op("Min", *pair), g.op("Max", *pair), axis=-1)


def tensorrt_batched_nms(call: ForeignCall) -> Outputs:
    call.expect(inputs=(2,), outputs=(4,))
    boxes, in_pixels = call.boxes(4), not call.number("isNormalized", 1)
    last_pixel = np.array([0, 0, 1, 1], np.float32)
    counts_last_pixel = in_pixels and call.number("caffeSemantics", 1)
    if counts_last_pixel:
        boxes = replace(boxes, value=boxes.value + last_pixel)
        call.departures.append(
            "both count a side's last pixel, but that node also puts swapped corners in order, "
            "and gives boxes that do not touch one pixel in common"
        )
    elif in_pixels:
        call.departures.append(
            "the IoU is exact; that node adds a pixel to the boxes' sides but not to the overlap's"
        )
    names = "numClasses", "backgroundLabelId", "topK", "keepTopK", "scoreThreshold", "iouThreshold"
    found = _batched(call, boxes, *map(call.number, names))
    corners = found.boxes
    if counts_last_pixel:
        corners = call.g.where(found.in_use().unsqueeze(2), corners - last_pixel, 0.0)
    if call.number("clipBoxes", 1):
        corners = call.g.op("Clip", corners, 0.0, 1.0)
    is_dynamic = call.node.op_type == "BatchedNMSDynamic_TRT"
    return [
        (found.count if is_dynamic else call.g.op("Squeeze", found.count, [1]), np.int32),
        (corners, np.float32),
        (found.scores, np.float32),
        (found.padded_with_minus_one(found.classes).cast(np.float32), np.float32),
    ]


def mmdeploy_batched_nms(call: ForeignCall) -> Outputs:
    """Unlike TensorRT's, it adds no pixel to a side, whatever `is_normalized` says."""
    rotated = call.node.op_type == "TRTBatchedRotatedNMS"
    gives_indices = bool(not rotated and call.number("return_index", 0))
    call.expect(inputs=(2,), outputs=(2 + gives_indices,))
    names = "num_classes", "background_label_id", "topk", "keep_topk", "score_threshold"
    found = _batched(call, call.boxes(4 + rotated), *map(call.number, (*names, "iou_threshold")))
    call.departures.append(
        "a box with no area overlaps nothing; in that node it overlaps everything"
        if rotated
        else "a box with swapped corners is put in order; in that node it overlaps nothing"
    )
    g, boxes = call.g, found.boxes
    if call.number("clip_boxes", 1):
        boxes = g.op("Clip", boxes, 0.0, 1.0)
    outputs: Outputs = [
        (g.op("Concat", boxes, found.scores.unsqueeze(2), axis=2), np.float32),
        (found.padded_with_minus_one(found.classes), np.int32),
    ]
    if gives_indices:
        indices = found.indices
        if len(call.op_shapes[0]) == 4:  # It counts per-class boxes class by class.
            count = g.op("Shape", call.inputs[1].value).pick(1, axis=0).cast(np.int32)
            indices = found.classes * count + indices
        outputs.append((found.padded_with_minus_one(indices), np.int32))
    return outputs


def _batched(
    call: ForeignCall,
    boxes: Operand,
    classes: int,
    background: int,
    top_k: int,
    keep: int,
    threshold: float,
    overlap: float,
) -> Selected:
    """NMS among the best `top_k` of each class, then the best `keep` of all."""
    g, scores = call.g, call.scores()
    batch, count, found_classes = scores.shape
    if classes < 1 or found_classes not in (classes, None):
        raise InputError(
            f"it is set for {classes} classes, but its scores are {list(scores.shape)}"
        )
    scores = call.without_class(
        Operand(scores.value, (batch, count, classes)), background, threshold
    )
    competing = max(classes - (0 <= background < classes), 1)
    # With one class, the op's own cap on candidates is the same rule.
    if competing > 1 and 0 < top_k < (count or np.inf):
        if top_k < TOP_K_LIMIT:
            scores = replace(scores, value=_best_of_each_class(g, scores, top_k, threshold))
        else:
            call.departures.append(f"a class may bring more than its best {top_k} boxes to NMS")
    if threshold < 0:
        call.departures.append("negative scores are kept; that node ranks them after padding")
    if competing > 1:
        call.departures.append("equal scores go by box; that node orders them by class")
    most = top_k * competing if top_k > 0 else None
    return call.select(
        boxes, scores, most, score_threshold=threshold, iou_threshold=overlap, max_det=keep
    )


def _best_of_each_class(g: Builder, scores: Operand, top_k: int, threshold: float) -> Value:
    k = [top_k] if scores.shape[1] else g.op("Min", scores.size(1), [top_k])
    best, places = g.multi_op("TopK", 2, scores.value, k, axis=1)
    rejected = g.op("Expand", 0.0 if threshold >= 0 else -np.inf, g.op("Shape", scores.value))
    return g.op("ScatterElements", rejected, places, best, axis=1)


def mmdeploy_nms_rotated(call: ForeignCall) -> Outputs:
    """Scores are [B, C, N]. It returns rows (image, class, box): by image, class, then score."""
    call.expect(inputs=(2,), outputs=(1,))
    g, by_class = call.g, call.scores()
    batch, classes, count = by_class.shape
    scores = Operand(g.op("Transpose", by_class.value, perm=[0, 2, 1]), (batch, count, classes))
    rules = {name: call.number(name) for name in ("score_threshold", "iou_threshold")}
    found = call.select(call.boxes(5), scores, None, **rules)
    labels = found.padded_with_minus_one(found.classes).cast(np.int64).unsqueeze(1)
    members = g.op("Equal", labels, g.op("Range", 0, scores.size(2), 1).unsqueeze(1))
    places = g.op("Transpose", g.op("NonZero", members), perm=[1, 0])
    sources = g.op("GatherND", found.indices, places.pick([0, 2], axis=1)).cast(np.int64)
    return [(g.op("Concat", places.pick([0, 1], axis=1), sources.unsqueeze(1), axis=1), np.int64)]


LOWERINGS: dict[str, Callable[[ForeignCall], Outputs]] = {
    "EfficientNMS_TRT": efficient_nms,
    "BatchedNMS_TRT": tensorrt_batched_nms,
    "BatchedNMSDynamic_TRT": tensorrt_batched_nms,
    "TRTBatchedNMS": mmdeploy_batched_nms,
    "TRTBatchedRotatedNMS": mmdeploy_batched_nms,
    "NMSRotated": mmdeploy_nms_rotated,
}
