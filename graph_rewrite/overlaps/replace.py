"""Puts the rotated IoU op in the place of proven subgraphs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.graph.edit import Names, import_nodes, to_graph, to_model
from boxforge.graph_rewrite.overlaps.layout import BoxList, BoxTensor, OverlapLayout
from boxforge.graph_rewrite.overlaps.search import Overlap, with_turns_inlined
from boxforge.ops import ROTATED_IOU, nodes
from boxforge.ops.builder import Builder, Value

Groups = Sequence[Sequence[int]]


def replace_overlaps(model: onnx.ModelProto, found: Sequence[Overlap]) -> onnx.ModelProto:
    """A new model. Inner tensors that something else reads stay computed."""
    if not found:
        return model
    raised = nodes.with_min_opset(inlined := with_turns_inlined(model))
    if not raised.functions:  # Raising the opset drops them.
        raised.functions.extend(inlined.functions)
    graph = to_graph(raised)
    for overlap in found:
        names, stems = Names(graph), (f"boxforge_overlap{number}_" for number in itertools.count())
        prefix = next(stem for stem in stems if names.prefix(stem) == stem)
        g = Builder(nodes.standard_opset(raised), prefix)
        nodes.install_function(raised, _write(g, overlap), [[None, None, 5]] * 2)
        new = import_nodes(graph, g.nodes)
        tensor = new[-1].outputs[0]
        old = tensor.inputs[0]  # It stays if another of its outputs is read.
        old.outputs[old.outputs.index(tensor)] = gs.Variable(f"{prefix}replaced")
        after = list(map(id, graph.nodes)).index(id(old)) + 1
        graph.nodes[after:after] = new
        graph.cleanup(recurse_subgraphs=False)
    return to_model(graph, raised)


def _write(g: Builder, overlap: Overlap) -> onnx.NodeProto:
    """Returns the op's node."""
    layout = overlap.layout
    shared, own_a, own_b = _axis_numbers(layout)
    sizes = _Sizes(g, layout)
    a = _table(g, layout.a, [[], shared] if layout.is_aligned else [shared, own_a], sizes)
    b = a
    if not layout.is_with_itself:
        b = _table(g, layout.b, [[], shared] if layout.is_aligned else [shared, own_b], sizes)
    values = {"pairing": "aligned" if layout.is_aligned else "pairwise", "overlap": layout.measure}
    value = g.fresh()
    op_node = nodes.make_node(ROTATED_IOU, values, [a.name, b.name], [value.name])
    op_node.name = value.name
    g.nodes.append(op_node)

    if layout.form == "distance":
        value = 1.0 - value
    elif layout.form == "area":
        first, second = (boxes.pick(2, axis=2) * boxes.pick(3, axis=2) for boxes in (a, b))
        if not layout.is_aligned:
            first, second = first.unsqueeze(2), second.unsqueeze(1)
        value = (first + second) * value / (1.0 + value)
    groups = [[], shared] if layout.is_aligned else [shared, own_a, own_b]
    value = _regroup(g, value, groups, layout.result_axes, sizes)
    if overlap.dtype != np.float32:
        value.cast(overlap.dtype.name)
    g.nodes[-1].output[0] = overlap.result
    return op_node


def _axis_numbers(layout: OverlapLayout) -> list[list[int]]:
    """The row axes are numbered as in `PairAxes.sizes`."""
    numbers = itertools.count()
    return [[next(numbers) for _ in part] for part in layout.rows]


class _Sizes:
    """The length of each row axis. The columns of a source go by the number -1."""

    def __init__(self, g: Builder, layout: OverlapLayout) -> None:
        a, b = layout.a.lead, layout.b.lead
        self._g = g
        self._axes = [(a, at) for at in a.row_axes]
        self._axes += [(b, at) for at in b.row_axes[layout.shared_axes :]]

    def of(self, group: Sequence[int]) -> Value | list[int]:
        fixed, factors = 1, list[Value | list[int]]()
        for source, at in (self._axes[number] for number in group):
            if source.free[at]:
                factors.append(self._g.op("Shape", Value(self._g, source.name)).pick([at], axis=0))
            else:
                fixed *= source.full_shape[at]
        if fixed > 1 or not factors:
            factors.append([fixed])
        return functools.reduce(operator.mul, factors)


def _table(g: Builder, side: BoxList, groups: Groups, sizes: _Sizes) -> Value:
    """[batch, boxes, 5] in float32."""
    parts = []
    for source, run in itertools.groupby(side.columns, key=lambda column: column.source):
        positions = [column.position for column in run]
        value, axes = _columns_last(g, source, positions, [*itertools.chain(*groups)])
        parts.append(_regroup(g, value, axes, [*groups, [-1]], sizes, len(positions)))
    table = parts[0] if len(parts) == 1 else g.op("Concat", *parts, axis=2)
    return table if set(side.factors) == {1} else table * side.factors


def _columns_last(
    g: Builder, source: BoxTensor, positions: list[int], numbers: list[int]
) -> tuple[Value, Groups]:
    value, axis, rank = Value(g, source.name), source.column_axis, len(source.shape)
    others = [at for at in range(rank) if at != axis]
    if axis is None:
        value = value.unsqueeze(rank)
    else:
        if positions != list(range(source.width)) or source.free[axis]:
            value = value.pick(positions, axis=axis)
        if axis != rank - 1:
            value = g.op("Transpose", value, perm=[*others, axis])
    if source.dtype != np.float32:
        value = value.cast(np.float32)
    numbered = dict(zip(source.row_axes, numbers, strict=True))
    return value, [*([numbered[at]] if at in numbered else [] for at in others), [-1]]


def _regroup(
    g: Builder, value: Value, have: Groups, want: Groups, sizes: _Sizes, width: int = 0
) -> Value:
    """Reshapes, if possible without Reshape: before opset 14 that cannot make an empty axis."""
    have, want = ([list(group) for group in groups] for groups in (have, want))
    if have == want:
        return value
    if list(filter(None, have)) != list(filter(None, want)):
        dims = [[width] if group == [-1] else sizes.of(group) for group in want]
        merged = [at for at, group in enumerate(want) if len(group) > 1]
        if g.opset < 14 and len(merged) == 1:
            dims[merged[0]] = [-1]
        options = {"allowzero": 1} if g.opset >= 14 else {}
        return g.op("Reshape", value, g.op("Concat", *dims, axis=0), **options)
    for op, groups in (("Squeeze", have), ("Unsqueeze", want)):
        if units := [at for at, group in enumerate(groups) if not group]:
            value = g.op(op, value, units)
    return value
