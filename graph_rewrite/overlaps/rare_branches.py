"""Accounts for every branch, since a rarely active clip, filter or gate hides from the proof.

An overlap has no preferred size, so no length or area may meet a constant other than an epsilon.
Any other branch must be one that the probes take both ways, or a guard that no box can trip.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.graph import op_kinds as kinds
from boxforge.graph.edit import to_graph, to_model
from boxforge.graph.query import bodies, describe, is_standard, outputs_of, walk
from boxforge.graph_rewrite.overlaps import box_pairs
from boxforge.graph_rewrite.overlaps.cuts import operands_of
from boxforge.graph_rewrite.overlaps.layout import MEASURES
from boxforge.graph_rewrite.overlaps.oracle_proof import (
    LONGEST_SEEN,
    TINY,
    MismatchError,
    OverlapProof,
    arrange,
    partners,
)
from boxforge.graph_rewrite.overlaps.probe import runner

_ROUNDING = frozenset({"Ceil", "Floor", "Round"})
_SHIFTING = frozenset({"Add", "Sub", "Sum"})
_KNOWN = kinds.MOVING | kinds.ARITHMETIC | kinds.CURVED | kinds.COMPARING | kinds.BOUNDING
_KNOWN |= kinds.RANKING | kinds.FOLLOWING | _ROUNDING
_KNOWN |= kinds.op_set(
    "Acos ArgMin Asin Atan CastLike Constant Cos Det Einsum Exp EyeLike Gemm If IsInf IsNaN Loop "
    "MatMul Mean Mod OneHot ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare Scan "
    "Sign Sin ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceInsert "
    "SplitToSequence"
)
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
#: Two operands to lay side by side: tensors, or numbers.
_Pair = tuple[gs.Tensor | float, gs.Tensor | float]


class _Watch(NamedTuple):
    node: gs.Node
    #: Whether the operands depend on the boxes, and not only on how many there are.
    on_values: bool
    #: Outputs that hold all values of the two operands, broadcast together and flattened.
    outputs: list[gs.Variable]


class _Trace(NamedTuple):
    """Both operands, [2, values], in each kind of scene."""

    usual: np.ndarray
    crowd: np.ndarray
    zoomed: np.ndarray
    extreme: np.ndarray


def check_known(nodes: Sequence[gs.Node]) -> None:
    for node in walk(nodes):
        if node.op not in _KNOWN or not is_standard(node):
            raise MismatchError(f"{describe(node)} has no place in an overlap")


def check_branches(proof: OverlapProof) -> None:
    layout, rows, rng = proof.layout, proof.rows, np.random.default_rng(2)
    model, watched = _with_watches(proof.probe.model, layout.roots)
    if not watched:
        return
    run = runner(model)

    def trace(*drawn: Sequence[np.ndarray]) -> list[np.ndarray]:
        runs = [run(proof.probe.box_feeds(layout, rows, a, b)) for a, b in drawn]
        return [
            np.hstack([[values[output.name] for output in watch.outputs] for values in runs])
            for watch in watched
        ]

    count = min(math.ceil(_PAIRS / partners(layout, rows)), _MOST_RUNS)
    few = math.ceil(count / 8)
    crowds = arrange(layout, rows, box_pairs.crowd, rng, few)
    zoom = np.array([_ZOOM] * 4 + [1])
    usual = arrange(layout, rows, box_pairs.varied, rng, count)
    apart = np.array([1000, 1000, 1, 1, 1])
    traces = zip(
        trace(*usual, *((a * apart, b * apart) for a, b in crowds[:2])),
        trace(*crowds),
        trace(*((a * zoom, b * zoom) for a, b in crowds)),
        trace(*arrange(layout, rows, box_pairs.extreme, rng, few)),
        strict=True,
    )
    a, b = crowds[0]
    # A few of each are enough to know the overlap by its values.
    overlaps = MEASURES[layout.measure](a[:1, :2, None], b[:1, None, -4:]).ravel()
    is_dynamic = any(source.free[at] for source in layout.sources for at in source.row_axes)
    for watch, values in zip(watched, traces, strict=True):
        if not watch.on_values and not is_dynamic:
            continue
        with np.errstate(all="ignore"):
            if objection := _objection(watch, _Trace(*values), overlaps, is_dynamic):
                raise MismatchError(f"{describe(watch.node)} {objection}")


def _operands(node: gs.Node, varying: set[str]) -> list[_Pair]:
    op, inputs = node.op, node.inputs
    if op in kinds.COMPARING | {"Max", "Min", "Mod"}:
        return list(itertools.combinations(inputs, 2))
    if op == "Clip":
        bounds = [*(tensor for tensor in inputs[1:] if tensor.name), *node.attrs.values()]
        return [(inputs[0], bound) for bound in bounds if isinstance(bound, (gs.Tensor, float))]
    if op in _ROW_LIMITS:
        limits = (limit for limit in inputs[_ROW_LIMITS[op]] if limit.name)
        return [(limit, 0.0) for limit in limits if limit.name not in varying]
    if not (data := [tensor for tensor in inputs[:2] if tensor.name in varying]):
        return []
    if op in _SHIFTING:
        return [(data[0], tensor) for tensor in inputs if tensor.name not in varying]
    has_steps = op in _ROUNDING or kinds.rounds(node) or op in ("Abs", "Relu", "Sign")
    return [(inputs[0], 0.0)] if has_steps else []


def _objection(watch: _Watch, trace: _Trace, overlaps: np.ndarray, is_dynamic: bool) -> str | None:
    op = watch.node.op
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
        if abs(bound) < _HUGE and (
            objection := _bound_objection(watch, float(bound), own, overlaps)
        ):
            return objection
    return None


def _bound_objection(
    watch: _Watch, bound: float, trace: _Trace, overlaps: np.ndarray
) -> str | None:
    values = np.concatenate([trace.usual, trace.crowd])
    values = values[~np.isnan(values)]
    is_tiny, is_length = abs(bound) <= TINY, _has_dimension(trace.crowd, trace.zoomed)
    if watch.node.op in _SHIFTING:
        is_shift = is_length and abs(bound) > _SLACK
        return f"shifts a length or an area by {bound:g}" if is_shift else None
    is_crossed = bool(values.size and values.min() <= bound <= values.max())
    objection = f"holds a limit of {bound:g} that the probes cannot vouch for"
    if not watch.on_values:
        seen = 8 if watch.node.op == "Equal" else LONGEST_SEEN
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
    if is_tiny and watch.node.op in kinds.BOUNDING:
        return None
    side = 1 if values.size and values.min() > bound else -1
    is_tripped = (side * (trace.extreme - bound) < -_SLACK).sum() > trace.extreme.size / 20
    return None if is_end and not is_tripped else objection


def _comparison_objection(trace: _Trace) -> str | None:
    left, right = np.hstack([trace.usual, trace.crowd])
    if (left == np.round(left)).all() and (right == np.round(right)).all():
        return None
    before, after = (
        _typical(scene[0]) / _typical(scene[1]) for scene in (trace.crowd, trace.zoomed)
    )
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
        all(
            np.nanmin(np.abs(values - value), initial=1) < 1e-5
            for value in expected[overlaps < 0.999]
        )
        for expected in (overlaps, 1 - overlaps)
        if (overlaps < 0.999).any()
    )


def _with_watches(model: onnx.ModelProto, roots: list[str]) -> tuple[onnx.ModelProto, list[_Watch]]:
    """A copy that returns the operands of each branch, also from inside a Loop, Scan or If."""
    graph = to_graph(model)
    watched = _WatchWriter().visit(graph, set(roots))
    graph.outputs += [_flat(output) for watch in watched for output in watch.outputs]
    return to_model(graph, model), watched


def _flat(tensor: gs.Variable) -> gs.Variable:
    tensor.dtype, tensor.shape = np.float32, [None]
    return tensor


class _WatchWriter:
    def __init__(self) -> None:
        self._names = (f"boxforge_watch_{number}" for number in itertools.count())

    def visit(self, graph: gs.Graph, varying: set[str]) -> list[_Watch]:
        watched = []
        for node in list(graph.nodes):
            on_values = bool(operands_of(node, varying))
            for operands in _operands(node, varying):
                left, right = (self._as_float(graph, operand) for operand in operands)
                spread = (
                    self._add(graph, "Expand", operand, self._add(graph, "Shape", other))
                    for operand, other in ((left, right), (right, left))
                )
                watched.append(_Watch(node, on_values, [self._ravel(graph, s) for s in spread]))
            for body in bodies(node):
                for watch in self.visit(body, varying | {tensor.name for tensor in body.inputs}):
                    lifted = [self._lift(graph, node, body, output) for output in watch.outputs]
                    watched.append(watch._replace(outputs=lifted))
            if on_values:
                varying |= outputs_of([node])
        return watched

    def _add(self, graph: gs.Graph, op: str, *inputs: gs.Tensor, **attrs: Any) -> gs.Variable:
        result = gs.Variable(next(self._names))
        graph.nodes.append(gs.Node(op, attrs=attrs, inputs=inputs, outputs=[result]))
        return result

    def _constant(self, values: Any, dtype: type = np.float32) -> gs.Constant:
        return gs.Constant(next(self._names), np.array(values, dtype))

    def _as_float(self, graph: gs.Graph, operand: gs.Tensor | float) -> gs.Tensor:
        if isinstance(operand, gs.Tensor):
            return self._add(graph, "Cast", operand, to=onnx.TensorProto.FLOAT)
        return self._constant(operand)

    def _ravel(self, graph: gs.Graph, tensor: gs.Tensor) -> gs.Variable:
        return self._add(graph, "Reshape", tensor, self._constant([-1], np.int64))

    def _lift(self, graph: gs.Graph, node: gs.Node, body: gs.Graph, flat: gs.Tensor) -> gs.Variable:
        """Carries a body's flat tensor out to `graph`."""
        outer = gs.Variable(next(self._names))
        if node.op == "Loop":
            # As state, since its length may change from one trip to the next.
            state, so_far = len(body.inputs) - 2, gs.Variable(next(self._names))
            node.inputs += [gs.Variable.empty() for _ in range(2 - len(node.inputs))]
            node.inputs.append(self._constant([]))
            node.outputs.insert(state, outer)
            body.inputs.append(_flat(so_far))
            body.outputs.insert(1 + state, _flat(self._add(body, "Concat", so_far, flat, axis=0)))
            return outer
        node.outputs.append(outer)
        for branch in bodies(node):
            own = flat if branch is body else self._constant([])
            branch.outputs.append(_flat(self._add(branch, "Identity", own)))
        for name in node.attrs.keys() & {"scan_output_axes", "scan_output_directions"}:
            node.attrs[name].append(0)
        return self._ravel(graph, outer)
