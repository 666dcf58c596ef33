"""Rotated overlaps written in plain tensor ops, in several ways, inside a tracker's association."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxforge.ops.builder import Builder, Value

_AXES_AS_INPUT_FROM = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


class Writer(Builder):
    """Writes any opset from 11. `edits` maps a stage's name to a function that alters it."""

    def __init__(self, opset, edits=None, prefix="t"):
        super().__init__(opset, prefix)
        self.edits, self.stages = edits or {}, {}

    def multi_op(self, op_type, count, *inputs, **attributes):
        if self.opset < _AXES_AS_INPUT_FROM.get(op_type, 0):
            inputs, attributes = inputs[:1], {**attributes, "axes": inputs[1]}
        return super().multi_op(op_type, count, *inputs, **attributes)

    def stage(self, name, value):
        self.stages[name] = self.edits[name](self, value) if name in self.edits else value
        return self.stages[name]

    def part(self, value, start, end, axis=-1):
        return self.op("Slice", value, [start], [end], [axis])

    def rolled(self, value, axis):
        ends = self.part(value, 1, 2**62, axis), self.part(value, 0, 1, axis)
        return self.op("Concat", *ends, axis=axis)

    def columns(self, boxes):
        names = "x", "y", "w", "h", "angle"
        return [self.stage(name, boxes.pick(at, -1)) for at, name in enumerate(names)]

    def spread(self, value, like):
        return self.op("Expand", value, self.op("Shape", like))


def _corners(g, x, y, w, h, angle):
    x, y, w, h, angle = (one.unsqueeze(-1) for one in (x, y, w, h, angle))
    along, across = w * [-0.5, 0.5, 0.5, -0.5], h * [-0.5, -0.5, 0.5, 0.5]
    cos, sin = g.op("Cos", angle), g.op("Sin", angle)
    return x + along * cos - across * sin, y + along * sin + across * cos


def _over_union(g, shared, a, b):
    shared = g.stage("shared", shared)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared + 1e-7)


def _clip_by_edge(g, xs, ys, x0, y0, x1, y1):
    """Keeps eight slots; spare ones repeat the first vertex."""
    side = g.stage("side", (x1 - x0) * (ys - y0) - (y1 - y0) * (xs - x0))
    next_side, inside = g.rolled(side, -1), ~(side < 0.0)
    crosses = g.op("Xor", inside, ~(next_side < 0.0))
    share = side / g.where(crosses, side - next_side, 1.0)
    moved = (abs(g.rolled(xs, -1) - xs) + abs(g.rolled(ys, -1) - ys)) > 0.0
    used = g.op("Concat", inside & moved, crosses, axis=-1).cast(np.float32)
    places = np.concatenate([np.arange(8) * 2, np.arange(8) * 2 + 1]).astype(np.float32)
    key, order = g.multi_op("TopK", 2, used * (16.0 - places), [8], axis=-1)
    points = (
        g.op("Concat", one, one + share * (g.rolled(one, -1) - one), axis=-1) for one in (xs, ys)
    )
    packed = [g.op("GatherElements", one, order, axis=-1) for one in points]
    return [g.where(key > 0.0, one, g.part(one, 0, 1)) for one in packed]


def clipping(g, a, b, looped=False):
    """Sutherland-Hodgman in fixed-size buffers."""
    window = _corners(g, *b)
    like = (a[0] + b[0]).unsqueeze(-1) + np.zeros(8)
    polygon = [g.spread(one.pick([0, 1, 2, 3, 0, 0, 0, 0], -1), like) for one in _corners(g, *a)]
    ends = [*window, *(g.rolled(one, -1) for one in window)]

    def step(edge, xs, ys):
        return _clip_by_edge(g, xs, ys, *(one.pick(edge, -1).unsqueeze(-1) for one in ends))

    if looped:
        outer, g.nodes = g.nodes, []
        inputs = [g.fresh() for _ in range(4)]
        outputs = [g.op("Identity", inputs[1]), *step(inputs[0], *inputs[2:])]
        kinds = TensorProto.INT64, TensorProto.BOOL, TensorProto.FLOAT, TensorProto.FLOAT
        infos = [
            [
                helper.make_tensor_value_info(one.name, kind, None if kind == kinds[2] else [])
                for one, kind in zip(values, kinds[-len(values) :], strict=True)
            ]
            for values in (inputs, outputs)
        ]
        body, g.nodes = helper.make_graph(g.nodes, "edge", *infos), outer
        polygon = g.multi_op("Loop", 2, 4, True, *polygon, body=body)
    else:
        for edge in range(4):
            polygon = step(edge, *polygon)
    xs, ys = polygon
    return _over_union(g, abs((xs * g.rolled(ys, -1) - ys * g.rolled(xs, -1)).sum(-1)) * 0.5, a, b)


def clipping_loop(g, a, b):
    return clipping(g, a, b, looped=True)


def sorted_vertices(g, a, b):
    """Edge crossings and contained corners, sorted by their angle about the mean."""

    def outline(box):
        x, y, w, h, angle = box
        cos, sin = g.op("Cos", angle), g.op("Sin", angle)
        turn = g.stack([g.stack([cos, sin], -1), g.stack([-sin, cos], -1)], -2)
        unit = np.array([[1.0, 1], [-1, 1], [-1, -1], [1, -1]])
        half = (g.stack([w, h], -1) / 2.0).unsqueeze(-2)
        return g.op("MatMul", half * unit, turn) + g.stack([x, y], -1).unsqueeze(-2)

    def cross(u, v):
        return u.pick(0, -1) * v.pick(1, -1) - u.pick(1, -1) * v.pick(0, -1)

    def within(share):
        return (share > -1e-6) & (share < 1 + 1e-6)

    def contained(points, box):
        origin = g.part(box, 0, 1, -2)
        sides = g.part(box, 1, 2, -2) - origin, g.part(box, 3, 4, -2) - origin
        along = [((points - origin) * side).sum(-1) / (side * side).sum(-1) for side in sides]
        return within(along[0]) & within(along[1])

    p, q = outline(a), outline(b)
    p, q = g.spread(p, p + q), g.spread(q, p + q)
    first, second = [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4, [0, 1, 2, 3] * 4
    r, s = (g.rolled(p, -2) - p).pick(first, -2), (g.rolled(q, -2) - q).pick(second, -2)
    gap, turn = q.pick(second, -2) - p.pick(first, -2), cross(r, s)
    askew = abs(turn) > 1e-8
    t, u = (cross(gap, one) / g.where(askew, turn, 1.0) for one in (s, r))
    points = g.op("Concat", p, q, p.pick(first, -2) + t.unsqueeze(-1) * r, axis=-2)
    valid = g.op("Concat", contained(p, q), contained(q, p), askew & within(t) & within(u), axis=-1)
    weight = valid.cast(np.float32).unsqueeze(-1)
    mean = (points * weight).sum(-2) / g.op("Max", weight.sum(-2), 1.0)
    points = (points - mean.unsqueeze(-2)) * weight
    x, y = points.pick(0, -1), points.pick(1, -1)
    bearing = g.op("Atan", y / (x + 1e-12)) + (x < 0.0).cast(np.float32) * math.pi
    key, order = g.multi_op("TopK", 2, g.where(valid, bearing, 1e6), [24], largest=0)
    x, y = (g.op("GatherElements", one, order, axis=-1) for one in (x, y))
    x, y = (g.where(key < 1e5, one, g.part(one, 0, 1)) for one in (x, y))
    twice = (x * g.rolled(y, -1)).sum(-1) - (y * g.rolled(x, -1)).sum(-1)
    return g.op("Clip", _over_union(g, abs(twice) / 2.0, a, b), 0.0, 1.0)


def covariances(g, a, b):
    """ProbIoU, with each covariance from the double angle."""

    def spread(_x, _y, w, h, angle):
        mean, half = (w * w + h * h) / 24.0, (w * w - h * h) / 24.0
        lean = half * g.op("Cos", angle * 2.0)
        return mean + lean, mean - lean, half * g.op("Sin", angle * 2.0)

    xx, yy, xy = (one + other for one, other in zip(spread(*a), spread(*b), strict=True))
    dx, dy, determinant = a[0] - b[0], a[1] - b[1], xx * yy - xy * xy
    offset = (yy * dx * dx + xx * dy * dy - 2.0 * xy * dx * dy) / (determinant + 1e-7) / 4.0
    shape = g.op("Log", determinant / (a[2] * a[3] * b[2] * b[3] / 36.0 + 1e-7)) / 2.0
    distance = g.op("Clip", offset + shape, 1e-7, 100.0)
    return 1.0 - g.stage("hellinger", g.op("Sqrt", 1.0 - g.op("Exp", -distance)))


MEASURES = {
    "clipping": clipping,
    "clipping_loop": clipping_loop,
    "sorted_vertices": sorted_vertices,
    "covariances": covariances,
}


def model_of(g, inputs, outputs, ranks):
    """`inputs` are float32 shapes by name, `outputs` values, and `ranks` their ranks."""
    for name, value in outputs.items():
        g.nodes.append(helper.make_node("Identity", [value.name], [name]))
    infos = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()]
    graph = helper.make_graph(g.nodes, "graph", infos, [])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", g.opset)])
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    types = {one.name: one for one in onnx.shape_inference.infer_shapes(model).graph.value_info}
    for name in outputs:
        info = types[name]
        if not info.type.tensor_type.HasField("shape"):  # Inference loses it in a Loop.
            rank = ranks[name]
            info = helper.make_tensor_value_info(
                name, info.type.tensor_type.elem_type, [None] * rank
            )
        model.graph.output.append(info)
    helper.set_model_props(model, {"purpose": "association"})
    return model


def pairwise(g, measure, a, b):
    """For columns [..., N] and [..., M]."""
    a, b = [one.unsqueeze(-1) for one in a], [one.unsqueeze(-2) for one in b]
    g.stages["a"], g.stages["b"] = a, b
    return g.stage("overlap", MEASURES[measure](g, a, b))


def association(measure, opset=17, tracks="N", detections="M", batch=(), edits=None, extra=()):
    """Tracks move on by their velocity, and each takes the detection that costs least."""
    g = Writer(opset, edits)
    inputs = {
        "tracks": [*batch, tracks, 5],
        "velocity": [*batch, tracks, 5],
        "detections": [*batch, detections, 6],
    }
    predicted, seen = Value(g, "tracks") + Value(g, "velocity"), Value(g, "detections")
    overlap = pairwise(g, measure, g.columns(predicted), g.columns(seen))
    cost = 1.0 - overlap * seen.pick(5, -1).unsqueeze(-2)
    match = g.op("ArgMin", cost, axis=-1, keepdims=0)
    outputs = {"cost": cost, "allowed": overlap > 0.3, "match": match}
    outputs |= {name: g.stages[name] for name in extra}
    return model_of(
        g, inputs, outputs, {name: len(batch) + 2 - (name == "match") for name in outputs}
    )


def scrambled(model, seed):
    """With meaningless names, swapped commutative operands, and constants as initializers."""
    rng, result = np.random.default_rng(seed), onnx.ModelProto()
    result.CopyFrom(model)
    names = {one.name: one.name for one in (*model.graph.input, *model.graph.output)}

    def renamed(name):
        return names.setdefault(name, f"v{rng.integers(1 << 60):x}")

    def visit(graph):
        for node in graph.node:
            node.name = ""
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
            if node.op_type in ("Add", "Mul", "And", "Max", "Min", "Xor") and rng.random() < 0.5:
                node.input.reverse()
            for attribute in node.attribute:
                visit(attribute.g) if attribute.HasField("g") else None
        for info in (*graph.input, *graph.output):
            info.name = renamed(info.name)

    visit(result.graph)
    for node in [node for node in result.graph.node if node.op_type == "Constant"]:
        value = numpy_helper.to_array(node.attribute[0].t)
        result.graph.initializer.append(numpy_helper.from_array(value, node.output[0]))
        result.graph.node.remove(node)
    return result
