"""One foreign NMS node while it is being written as standard nodes around our op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.normalise.editing import attributes_of
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nms import NMS
from boxforge.ops.nodes import make_node, output_infos
from boxforge.rules import NmsRules, shortest_float32


@dataclass(frozen=True)
class Operand:
    value: Value
    #: None where a size is not known.
    shape: tuple[int | None, ...]

    def without_axis(self, axis: int) -> Operand:
        squeezed = self.value.builder.op("Squeeze", self.value, [axis])
        return Operand(squeezed, self.shape[:axis] + self.shape[axis + 1 :])

    def size(self, axis: int) -> Any:
        """A number if it is known, or else a scalar tensor."""
        return self.shape[axis] or self.value.builder.op("Shape", self.value).pick(axis, axis=0)


@dataclass(frozen=True)
class Selected:
    """The op's outputs, zero-padded to `rows`."""

    count: Value
    boxes: Value
    scores: Value
    classes: Value
    indices: Value
    rows: int

    def in_use(self) -> Value:
        ranks = self.count.builder.op("Range", *np.array([0, self.rows, 1], np.int32))
        return ranks < self.count

    def padded_with_minus_one(self, column: Value) -> Value:
        return column.builder.where(self.in_use(), column, np.int32(-1))


class ForeignCall:
    def __init__(self, node: onnx.NodeProto, g: Builder, inputs: Sequence[Operand]) -> None:
        self.node, self.g, self.inputs = node, g, inputs
        #: Where the result can differ from the foreign node's, as clauses.
        self.departures: list[str] = []
        self.op_shapes: list[Any] = []
        self.op_outputs: list[onnx.ValueInfoProto] = []

    def number(self, name: str, default: float | None = None) -> Any:
        """An attribute. Exporters also write one as a list, or a tensor, of one number."""
        found = attributes_of(self.node).get(name, default)
        if found is None:
            raise InputError(f"it has no attribute {name}")
        is_tensor = isinstance(found, onnx.TensorProto)
        values = numpy_helper.to_array(found) if is_tensor else np.asarray(found)
        if values.size != 1 or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise InputError(f"its attribute {name} is not one number")
        return shortest_float32(values.item()) if values.dtype.kind == "f" else int(values.item())

    def expect(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        given = len(self.inputs), len(self.node.output)
        if given[0] not in inputs or given[1] not in outputs:
            raise InputError("no known form of it has {} inputs and {} outputs".format(*given))

    def boxes(self, columns: int) -> Operand:
        """[B, N, columns], or [B, N, C, columns] where each class has its own."""
        boxes = self.inputs[0]
        if len(boxes.shape) not in (3, 4) or boxes.shape[-1] not in (columns, None):
            raise InputError(f"its boxes have shape {list(boxes.shape)}, not [B, N, {columns}]")
        boxes = replace(boxes, shape=(*boxes.shape[:-1], columns))
        return boxes.without_axis(2) if boxes.shape[2] == 1 else boxes

    def scores(self) -> Operand:
        scores = self.inputs[1]
        if scores.shape[3:] in ((1,), (None,)):
            return scores.without_axis(3)
        if len(scores.shape) != 3:
            raise InputError(f"its scores have shape {list(scores.shape)}, not three axes")
        return scores

    def without_class(self, scores: Operand, background: int, threshold: float) -> Operand:
        classes = scores.shape[2]
        if background < 0 or (classes and background >= classes):
            return scores
        if classes and threshold >= 0:
            mask = (np.arange(classes) != background).astype(np.float32)
            return replace(scores, value=scores.value * mask)
        is_background = self.g.op("Equal", self.g.op("Range", 0, scores.size(2), 1), background)
        return replace(scores, value=self.g.where(is_background, -np.inf, scores.value))

    def select(self, boxes: Operand, scores: Operand, most: int | None, **rules: Any) -> Selected:
        """Adds the op. `most` is the most candidates that the foreign node takes of an image."""
        _, count, classes = scores.shape
        limits = [one for one in (most, count and classes and count * classes) if one]
        cap = min([*limits, NmsRules.max_candidates])
        if not limits or cap < min(limits):
            self.departures.append(f"only the best {cap} candidates of an image enter NMS")
        values: dict[str, Any] = {
            "box_kind": "rotated" if boxes.shape[-1] == 5 else "upright",
            "box_sharing": "per_class" if len(boxes.shape) == 4 else "shared",
            "multi_label": 1,
            "max_candidates": cap,
            "max_det": cap,
        }
        if rules["iou_threshold"] >= 1:
            rules.update(iou_threshold=1.0, suppression="none")
        values = NMS.check_attributes(values | rules)
        self.op_shapes = [boxes.shape, scores.shape]
        self.op_outputs = output_infos(NMS, values, self.op_shapes)
        outputs = [self.g.fresh() for _ in self.op_outputs]
        for info, output in zip(self.op_outputs, outputs, strict=True):
            info.name = output.name
        inputs = boxes.value.name, scores.value.name
        self.g.nodes.append(make_node(NMS, values, inputs, [one.name for one in outputs]))
        count_out, boxes_out, scores_out, labels, indices, _ = outputs
        return Selected(count_out, boxes_out, scores_out, labels, indices, values["max_det"])
