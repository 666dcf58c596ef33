"""Accounts for every branch, since a rarely active clip, filter or gate hides from the proof.

An overlap has no preferred size, so no length or area may meet a constant other than an epsilon.
Any other branch must be one that the probes take both ways, or a guard that no box can trip.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from boxforge.graph import op_kinds as kinds
from boxforge.graph_rewrite.overlaps import scenes
from boxforge.graph_rewrite.overlaps.layout import MEASURES
from boxforge.graph_rewrite.overlaps.probe import runner
from boxforge.graph_rewrite.overlaps.proof import (
    LONGEST_SEEN,
    MismatchError,
    Proof,
    arrange,
    partners,
)
from boxforge.graph_rewrite.overlaps.tolerance import TINY
from boxforge.graph_rewrite.overlaps.watch import Operands, Watched, with_watches
from boxforge.graph_rewrite.overlaps.wiring import describe, is_standard, nested

_ROUNDING = frozenset({"Ceil", "Floor", "Round"})
_SHIFTING = frozenset({"Add", "Sub", "Sum"})
_KNOWN = kinds.MOVING | kinds.ARITHMETIC | kinds.CURVED | kinds.COMPARING | kinds.BOUNDING
_KNOWN |= kinds.RANKING | kinds.FOLLOWING | _ROUNDING
_OTHER_OPS = (
    "Acos ArgMin Asin Atan CastLike Constant Cos Det Einsum Exp EyeLike Gemm If IsInf IsNaN Loop "
    "MatMul Mean Mod OneHot ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Scan "
    "Sign Sin ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceInsert "
    "SplitToSequence"
)
_KNOWN |= frozenset(_OTHER_OPS.split())
#: The inputs with which a node can stop at some row.
_ROW_LIMITS = {"Loop": slice(0, 1), "Slice": slice(1, 3), "Trilu": slice(1, 2)}
_ZOOM = 16.0
#: Stands for "no bound".
_HUGE = 1e18
#: No polygon's buffer has more slots.
_MOST_VERTICES = 128
#: A test of "inside" may have this much slack, where the probes show that it does no harm.
_SLACK = 1.001e-3
_PAIRS, _MOST_RUNS = 150, 75


class _Trace(NamedTuple):
    """Both operands, [2, values], in each kind of scene."""

    usual: np.ndarray
    crowd: np.ndarray
    zoomed: np.ndarray
    extreme: np.ndarray


def check_known(model: onnx.ModelProto) -> None:
    for node in nested(model.graph.node):
        if node.op_type not in _KNOWN or not is_standard(node):
            raise MismatchError(f"{describe(node)} has no place in an overlap")


def check_branches(proof: Proof) -> None:
    layout, rows, rng = proof.layout, proof.rows, np.random.default_rng(2)
    roots = {source.name for source in layout.sources}
    model, watched = with_watches(proof.probe.model, roots, _operands)
    if not watched:
        return
    run = runner(model)

    def trace(*drawn: Sequence[np.ndarray]) -> list[np.ndarray]:
        runs = [run(proof.probe.box_feeds(layout, rows, a, b)) for a, b in drawn]
        return [
            np.hstack([[values[one.left], values[one.right]] for values in runs]) for one in watched
        ]

    count = min(math.ceil(_PAIRS / partners(layout, rows)), _MOST_RUNS)
    few = math.ceil(count / 8)
    crowds = arrange(layout, rows, scenes.crowd, rng, few)
    zoom = np.array([_ZOOM] * 4 + [1])
    usual = arrange(layout, rows, scenes.varied, rng, count)
    apart = np.array([1000, 1000, 1, 1, 1])
    traces = zip(
        trace(*usual, *((a * apart, b * apart) for a, b in crowds[:2])),
        trace(*crowds),
        trace(*((a * zoom, b * zoom) for a, b in crowds)),
        trace(*arrange(layout, rows, scenes.extreme, rng, few)),
        strict=True,
    )
    a, b = crowds[0]
    # A few of each are enough to know the overlap by its values.
    overlaps = MEASURES[layout.measure](a[:1, :2, None], b[:1, None, -4:]).ravel()
    is_dynamic = any(source.free[at] for source in layout.sources for at in source.row_axes)
    for one, values in zip(watched, traces, strict=True):
        if not one.on_values and not is_dynamic:
            continue
        with np.errstate(all="ignore"):
            if objection := _objection(one, _Trace(*values), overlaps, is_dynamic):
                raise MismatchError(f"{describe(one.node)} {objection}")


def _operands(node: onnx.NodeProto, varying: set[str]) -> list[Operands]:
    op, inputs = node.op_type, list(node.input)
    attributes = {one.name: one for one in node.attribute}
    if op in kinds.COMPARING | {"Max", "Min", "Mod"}:
        return [(first, second) for at, first in enumerate(inputs) for second in inputs[at + 1 :]]
    if op == "Clip":
        stored = [helper.get_attribute_value(one) for one in attributes.values()]
        return [(inputs[0], bound) for bound in (*filter(None, inputs[1:]), *stored)]
    if op in _ROW_LIMITS:
        return [(bound, 0.0) for bound in inputs[_ROW_LIMITS[op]] if bound and bound not in varying]
    if varying.isdisjoint(inputs[:2]):
        return []
    if op in _SHIFTING:
        data = next(name for name in inputs if name in varying)
        return [(data, name) for name in inputs if name not in varying]
    exact = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
    rounds = op in _ROUNDING or (op == "Cast" and attributes["to"].i not in exact)
    return [(inputs[0], 0.0)] if rounds or op in ("Abs", "Relu", "Sign") else []


def _objection(one: Watched, trace: _Trace, overlaps: np.ndarray, is_dynamic: bool) -> str | None:
    op = one.node.op_type
    if op in _ROW_LIMITS:
        limits = np.abs(trace.usual[0])
        limits = limits[(limits > LONGEST_SEEN) & (limits < 1e9)]
        return f"stops at row {limits[0]:g}" if is_dynamic and limits.size else None
    if not trace.usual.size:
        return "is never reached by the probes" if op not in _SHIFTING else None
    if op in _ROUNDING | {"Cast"}:
        return _rounding_objection(trace, overlaps)
    if _is_fixed(trace, 0) and not _is_fixed(trace, 1):
        trace = _Trace(*(values[::-1] for values in trace))
    if not _is_fixed(trace, 1):
        return None if op in _SHIFTING else _comparison_objection(trace)
    for bound in np.unique(trace.usual[1]):
        own = _Trace(*(values[0, values[1] == bound] for values in trace))
        if abs(bound) < _HUGE and (objection := _bound_objection(one, float(bound), own, overlaps)):
            return objection
    return None


def _bound_objection(one: Watched, bound: float, trace: _Trace, overlaps: np.ndarray) -> str | None:
    values = np.concatenate([trace.usual, trace.crowd])
    values = values[~np.isnan(values)]
    is_tiny, is_length = abs(bound) <= TINY, _has_dimension(trace.crowd, trace.zoomed)
    if one.node.op_type in _SHIFTING:
        return (
            f"shifts a length or an area by {bound:g}"
            if is_length and abs(bound) > _SLACK
            else None
        )
    is_crossed = bool(values.size and values.min() <= bound <= values.max())
    objection = f"holds a limit of {bound:g} that the probes cannot vouch for"
    if not one.on_values:
        seen = 8 if one.node.op_type == "Equal" else LONGEST_SEEN
        return None if abs(bound) <= seen or is_crossed else objection
    if (values == np.round(values)).all() and not is_length:
        return None if abs(bound) <= _MOST_VERTICES or is_crossed else objection
    if is_length and not (is_tiny or (abs(bound) <= _SLACK and is_crossed)):
        return f"limits a length or an area at {bound:g}"
    if is_length and np.median(np.abs(trace.crowd[trace.crowd != 0])) < 1000 * abs(bound):
        return objection
    is_end = is_tiny or abs(abs(bound) - 1) <= TINY
    if _holds(trace.crowd, overlaps) and min(abs(bound), abs(bound - 1)) > TINY / 10:
        return f"clips or thresholds the overlap at {bound:g}"
    if is_crossed:
        return None
    if is_tiny and one.node.op_type in kinds.BOUNDING:
        return None
    side = 1 if values.size and values.min() > bound else -1
    is_tripped = (side * (trace.extreme - bound) < -_SLACK).sum() > trace.extreme.size / 20
    return None if is_end and not is_tripped else objection


def _comparison_objection(trace: _Trace) -> str | None:
    left, right = np.hstack([trace.usual, trace.crowd])
    if (left == np.round(left)).all() and (right == np.round(right)).all():
        return None
    before, after = (_typical(one[0]) / _typical(one[1]) for one in (trace.crowd, trace.zoomed))
    is_guard = not 1e-4 < before < 1e4
    if (
        not is_guard
        and not 1 / 8 < after / before < 8
        and _has_dimension(trace.crowd[0] / trace.crowd[1], trace.zoomed[0] / trace.zoomed[1])
    ):
        return "compares quantities that grow differently with the boxes"
    margin = (left - right) / (np.abs(left) + np.abs(right))
    if (left == right).any() or ((margin < _SLACK).any() and (margin > -_SLACK).any()):
        return None
    is_tripped = (np.sign(np.nanmax(margin)) * np.subtract(*trace.extreme) < 0).mean() > 0.05
    return "goes the other way only for boxes beyond the probes" if is_tripped else None


def _rounding_objection(trace: _Trace, overlaps: np.ndarray) -> str | None:
    values = trace.usual[0][np.isfinite(trace.usual[0])]
    if (values == np.round(values)).all():
        return None
    steps = len(np.unique(np.round(values)))
    is_coarse = 1 < steps <= _MOST_VERTICES and not _holds(trace.crowd[0], overlaps)
    is_length = _has_dimension(trace.crowd[0], trace.zoomed[0])
    return None if is_coarse and not is_length else "rounds the boxes or their overlap"


def _is_fixed(trace: _Trace, side: int) -> bool:
    """Whether an operand holds the same few numbers whatever the boxes are."""
    seen = [np.unique(values[side]) for values in (trace.crowd, trace.usual)]
    return len(seen[1]) <= _MOST_VERTICES and (not seen[0].size or np.array_equal(seen[0], seen[1]))


def _typical(values: np.ndarray) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return np.median(sizes) if sizes.size else np.float64("nan")


def _has_dimension(values: np.ndarray, zoomed: np.ndarray) -> bool:
    """Whether nearly all values grow or shrink with the boxes. Unused slots may hold anything."""
    if values.shape != zoomed.shape:
        return bool(abs(np.log2(_typical(zoomed) / _typical(values))) > 1.5)
    telling = np.isfinite(values) & (np.abs(values) > TINY**2) & (np.abs(values) < _HUGE)
    changes = np.abs(np.log2(np.abs(zoomed[telling] / values[telling])))
    return bool(changes.size and (changes > 1.5).mean() > 0.95)


def _holds(values: np.ndarray, overlaps: np.ndarray) -> bool:
    """Whether these are the overlaps, or one minus them."""
    return values.size > 0 and any(
        all(np.nanmin(np.abs(values - one), initial=1) < 1e-5 for one in due[overlaps < 0.999])
        for due in (overlaps, 1 - overlaps)
        if (overlaps < 0.999).any()
    )
