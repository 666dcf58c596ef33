"""Overlap measures in standard ONNX operators. See docs/architecture.md for the methods."""

from __future__ import annotations

from typing import NamedTuple

from boxforge.ops.builder import Builder, Value


class Shapes(NamedTuple):
    """Boxes as tensors that broadcast against each other."""

    x: Value
    y: Value
    half_w: Value
    half_h: Value
    cos: Value
    sin: Value


def upright_iou(g: Builder, a: Shapes, b: Shapes) -> Value:
    def shared(offset: Value, half_a: Value, half_b: Value) -> Value:
        return g.clamp(half_a + half_b - abs(offset), 0.0, g.op("Min", half_a, half_b) * 2.0)

    area = shared(b.x - a.x, a.half_w, b.half_w) * shared(b.y - a.y, a.half_h, b.half_h)
    return _over_union(g, area, a, b)


def rotated_iou(g: Builder, a: Shapes, b: Shapes) -> Value:
    x, y = _in_frame(a, b.x - a.x, b.y - a.y)
    cos, sin = _in_frame(a, b.cos, b.sin)
    ux, uy, vx, vy = b.half_w * cos, b.half_w * sin, -b.half_h * sin, b.half_h * cos

    def slab(start: Value, step: Value, half: Value) -> tuple[Value, Value]:
        safe_step = g.where(abs(step) < 1e-30, 1e-30, step)
        first, second = (-half - start) / safe_step, (half - start) / safe_step
        return g.op("Min", first, second), g.op("Max", first, second)

    def edge(mid_x: Value, mid_y: Value, dx: Value, dy: Value) -> Value:
        enter, leave = (g.clamp(t, -1.0, 1.0) for t in slab(mid_x, dx, a.half_w))
        rise, top = (g.clamp(t, enter, leave) for t in slab(mid_y, dy, a.half_h))
        y0, y1, y2, y3 = (
            g.clamp(mid_y + t * dy, -a.half_h, a.half_h) for t in (enter, rise, top, leave)
        )
        return dx * ((rise - enter) * y0 + (top - rise) * (y1 + y2) * 0.5 + (leave - top) * y3)

    along_width = edge(x + vx, y + vy, ux, uy) - edge(x - vx, y - vy, ux, uy)
    along_height = edge(x - ux, y - uy, vx, vy) - edge(x + ux, y + uy, vx, vy)
    # The integral leaves rounding noise for disjoint boxes, which a threshold of 0 would see.
    back_x, back_y = _in_frame(b, b.x - a.x, b.y - a.y)
    touching = (
        (abs(x) < a.half_w + abs(ux) + abs(vx))
        & (abs(y) < a.half_h + abs(uy) + abs(vy))
        & (abs(back_x) < b.half_w + a.half_w * abs(cos) + a.half_h * abs(sin))
        & (abs(back_y) < b.half_h + a.half_w * abs(sin) + a.half_h * abs(cos))
    )
    return _over_union(g, g.where(touching, abs(along_width + along_height), 0.0), a, b)


def prob_iou(g: Builder, a: Shapes, b: Shapes) -> Value:
    def squared(value: Value) -> Value:
        return value * value

    def weighted_distance(box: Shapes) -> Value:
        x, y = _in_frame(box, b.x - a.x, b.y - a.y)
        return squared(x * box.half_h) + squared(y * box.half_w)

    cos, sin = _in_frame(a, b.cos, b.sin)
    area_a, area_b = a.half_w * a.half_h, b.half_w * b.half_h
    matched = area_a * area_b * 4.0
    determinant = (
        matched
        + squared(area_a - area_b)
        + squared(cos * (a.half_w * b.half_h - b.half_w * a.half_h))
        + squared(sin * (a.half_w * b.half_w - a.half_h * b.half_h))
    )
    exponent = (weighted_distance(a) + weighted_distance(b)) * -0.75 / determinant
    affinity = g.op("Min", g.op("Exp", exponent) * g.op("Sqrt", matched / determinant), 1.0)
    return g.where(matched > 0.0, 1.0 - g.op("Sqrt", 1.0 - affinity), 0.0)


def _in_frame(box: Shapes, x: Value, y: Value) -> tuple[Value, Value]:
    return x * box.cos + y * box.sin, y * box.cos - x * box.sin


def _over_union(g: Builder, shared: Value, a: Shapes, b: Shapes) -> Value:
    area_a, area_b = a.half_w * a.half_h * 4.0, b.half_w * b.half_h * 4.0
    shared = g.op("Min", shared, g.op("Min", area_a, area_b))
    ratio = g.op("Min", shared / (area_a + area_b - shared), 1.0)
    return g.where(shared > 0.0, ratio, 0.0)
