"""Small detectors with random weights, whose tails are written in the ways that exporters use."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxforge.ops.builder import Builder, Value

SIZE = (128, 160)


@dataclass
class Export:
    rotated: bool = False
    #: None, "op" (NonMaxSuppression) or "matrix" (pairwise ProbIoU and fast suppression).
    nms: str | None = None
    classes: int = 3
    bins: int = 8
    strides: tuple = (8, 16, 32)
    #: The strides that the decode multiplies by, if they are not the true ones.
    claimed_strides: tuple | None = None
    cell_offset: float = 0.5
    angle_offset: float = -0.25
    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_det: int = 60
    top_k: int = 200
    #: In pixels. With 0, suppression is across classes.
    class_offset: float = 1000.0
    #: Boxes are multiplied by this before their overlap is measured.
    scale: float = 1.0
    #: Suppress with one NonMaxSuppression class for each class, and this limit.
    max_per_class: int = 0
    batch: int = 1
    opset: int = 17
    metadata: dict = field(default_factory=dict)
    #: Changes to the tensor at a named place, each a function of (builder, tensor).
    edits: dict[str, Callable] = field(default_factory=dict)
    size: tuple = field(default_factory=lambda: SIZE)  # Some tests change SIZE.

    def model(self):
        self.g = g = Builder(self.opset, "t")
        boxes, scores = self._decode(self._head(Value(g, "images")))
        if self.nms:
            boxes, scores = (g.op("Transpose", one, perm=[0, 2, 1]) for one in (boxes, scores))
            images = [self._detect(boxes.pick(n, 0), scores.pick(n, 0)) for n in range(self.batch)]
            output = g.stack(images, axis=0)
        else:
            output = g.op("Concat", self._cut(boxes, 0, 4), scores, self._cut(boxes, 4, 5), axis=1)
        info = helper.make_tensor_value_info
        graph = helper.make_graph(
            g.nodes,
            "export",
            [info("images", TensorProto.FLOAT, [self.batch, 3, *self.size])],
            [info(self._edit("output", output).name, TensorProto.FLOAT, [None] * 3)],
        )
        constants_to_initializers(graph)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        helper.set_model_props(model, self.metadata)
        return model

    def save(self, path):
        onnx.save(self.model(), path)
        return path

    def _edit(self, place, tensor):
        return self.edits[place](self.g, tensor) if place in self.edits else tensor

    def _cut(self, tensor, start, end, axis=1):
        return self.g.op("Slice", tensor, [start], [end], [axis])

    def _head(self, image):
        g, rng, levels = self.g, np.random.default_rng(0), []

        def conv(source, shape, gain, bias=0.0, **attributes):
            weights = rng.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
            return g.op("Conv", source, weights, np.zeros(shape[0]) + bias, **attributes)

        for stride in self.strides:
            features = conv(image - 0.4, (12, 3, stride, stride), 6, strides=[stride] * 2)
            features = self._edit("features", g.op("Tanh", features))
            near = np.tile(np.arange(self.bins), 4) * -0.5
            maps = [conv(features, (4 * self.bins, 12, 1, 1), 1, near)]
            maps.append(conv(features, (self.classes, 12, 1, 1), 2, -2.8))
            maps.append(conv(features, (1, 12, 1, 1), 2))
            levels.append([one.reshape(0, 0, -1) for one in maps[: 2 + self.rotated]])
        return [g.op("Concat", *group, axis=2) for group in zip(*levels, strict=True)]

    def _decode(self, maps):
        g = self.g
        grids = [(self.size[0] // stride, self.size[1] // stride) for stride in self.strides]
        cells = np.concatenate([np.indices(grid).reshape(2, -1)[::-1] for grid in grids], axis=1)
        points = self._edit("points", cells + self.cell_offset)
        strides = np.repeat(self.claimed_strides or self.strides, np.prod(grids, axis=1)) * 1.0
        by_bin = g.op("Transpose", maps[0].reshape(0, 4, self.bins, -1), perm=[0, 1, 3, 2])
        sides = g.op("MatMul", g.op("Softmax", by_bin, axis=3), np.arange(float(self.bins)))
        sides = self._edit("sides", sides)
        before, after = self._cut(sides, 0, 2), self._cut(sides, 2, 4)
        shift, angle = (after - before) * 0.5, []
        if self.rotated:
            angle = [(g.op("Sigmoid", maps[2]) + self.angle_offset) * np.pi]
            cos, sin = g.op("Cos", angle[0]), g.op("Sin", angle[0])
            x, y = self._cut(shift, 0, 1), self._cut(shift, 1, 2)
            shift = g.op("Concat", x * cos - y * sin, x * sin + y * cos, axis=1)
        boxes = self._edit(
            "boxes", g.op("Concat", shift + points, before + after, axis=1) * strides
        )
        angle = [self._edit("angle", one) for one in angle]
        return g.op("Concat", boxes, *angle, axis=1), self._edit("scores", g.op("Sigmoid", maps[1]))

    def _detect(self, boxes, scores):
        g = self.g
        if self.max_per_class:
            return self._class_by_class(boxes, scores)
        self.labels = labels = g.op("ArgMax", scores, axis=1, keepdims=0)
        best, order = g.multi_op("TopK", 2, self._edit("best", scores.max(1)), [self.top_k])
        boxes, labels = boxes.pick(order, 0), labels.pick(order, 0).cast(np.float32).unsqueeze(1)
        passing = best > self.score_threshold
        if "filter" in self.edits:
            passing = passing & self.edits["filter"](g, boxes, labels, order)
        rows = g.op("NonZero", passing).reshape(-1)
        boxes, labels, best = (one.pick(rows, 0) for one in (boxes, labels, best))

        measured = self._edit("measured", self._cut(boxes, 0, 4)) * self.scale
        centres, sizes = self._cut(measured, 0, 2), self._cut(measured, 2, 4)
        if self.class_offset:
            centres = centres + labels * (self.class_offset * self.scale)
        if self.nms == "op":
            kept = self._by_the_op(g.op("Concat", centres, sizes, axis=1), best)
        else:
            angles = self._cut(boxes, 4, 5) if self.rotated else labels * 0.0
            kept = self._by_a_matrix(centres, sizes, angles)
        columns = [self._cut(boxes, 0, 4), best.unsqueeze(1), labels, self._cut(boxes, 4, 5)]
        table = g.op("Concat", *columns, axis=1).pick(self._cut(kept, 0, self.max_det, 0), 0)
        return self._cut(g.op("Pad", table, [0, 0, self.max_det, 0]), 0, self.max_det, 0)

    def _class_by_class(self, boxes, scores):
        g, best = self.g, scores.max(1).unsqueeze(1)
        by_class = g.op("Transpose", g.where(g.op("Equal", scores, best), scores, 0.0), perm=[1, 0])
        limits = [self.max_per_class], [self.iou_threshold], [self.score_threshold]
        operands = boxes.unsqueeze(0), by_class.unsqueeze(0), *limits
        chosen = g.op("NonMaxSuppression", *operands, center_point_box=1)
        rows, labels = chosen.pick(2, axis=1), chosen.pick([1], axis=1).cast(np.float32)
        table = g.op("Concat", boxes.pick(rows, 0), best.pick(rows, 0), labels, axis=1)
        table = g.op("Pad", table, [0, 0, self.max_det, 0])
        return table.pick(g.multi_op("TopK", 2, table.pick(4, axis=1), [self.max_det])[1], 0)

    def _by_the_op(self, boxes, scores):
        operands = boxes.unsqueeze(0), scores.reshape(1, 1, -1), [1 << 20], [self.iou_threshold]
        return self.g.op("NonMaxSuppression", *operands, center_point_box=1).pick(2, axis=1)

    def _by_a_matrix(self, centres, sizes, angles):
        g = self.g

        def across(column):
            return g.op("Transpose", column, perm=[1, 0])

        variances = g.op("Pow", sizes, 2.0) / 12.0
        along, other = self._cut(variances, 0, 1), self._cut(variances, 1, 2)
        mean, spread = (along + other) * 0.5, (along - other) * 0.5
        xx, xy = spread * g.op("Cos", angles * 2.0), spread * g.op("Sin", angles * 2.0)
        xx, yy, xy = (one + across(one) for one in (mean + xx, mean - xx, xy))
        dx, dy = (one - across(one) for one in (self._cut(centres, n, n + 1) for n in (0, 1)))
        determinant, root = xx * yy - xy * xy, g.op("Sqrt", along * other)
        distance = (yy * dx * dx + xx * dy * dy - xy * dx * dy * 2.0) / (determinant + 1e-7) * 0.25
        distance = distance + g.op("Log", determinant / (root * across(root) * 4.0 + 1e-7)) * 0.5
        overlap = 1.0 - g.op("Sqrt", 1.0 - g.op("Exp", -g.op("Clip", distance, 0.0, 50.0)))
        hits = g.op("Trilu", self._edit("overlap", overlap), np.int64(1)) > self.iou_threshold
        return g.op("NonZero", hits.cast(np.int64).sum(0) < 1).reshape(-1)


def constants_to_initializers(graph):
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        values = numpy_helper.to_array(node.attribute[0].t)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)


def classifier():
    g = Builder(17, "t")
    pooled = g.op("GlobalAveragePool", g.op("Conv", Value(g, "images"), np.ones((8, 3, 3, 3))))
    scores = g.op("Softmax", g.op("Gemm", g.op("Flatten", pooled), np.ones((8, 10))))
    info = helper.make_tensor_value_info
    inputs = [info("images", TensorProto.FLOAT, ["batch", 3, 32, 32])]
    graph = helper.make_graph(g.nodes, "c", inputs, [info(scores.name, TensorProto.FLOAT, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
