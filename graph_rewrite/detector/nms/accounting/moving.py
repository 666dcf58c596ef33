"""The roles of nodes that move values: they may take whole columns, or the start of a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from boxforge.graph_rewrite.detector.nms.accounting.roles import (
    IDS,
    PADDING,
    Contents,
    Kind,
    NoRoleError,
    Role,
    fixed,
)
from boxforge.graph_rewrite.detector.nms.accounting.trace import value_positions
from boxforge.graph_rewrite.detector.nms.accounting.visit import Visit
from boxforge.models import open_session, run_session

Lists = Sequence[int]
_ADDRESSES = IDS | {Kind.FIXED}
_SOME_ROWS = "singles out some of the anchors or candidates"


def reshape(visit: Visit) -> list[Contents]:
    visit.sizes(1)
    return [visit.operand(0).reshaped(visit.shape)]


def transpose(visit: Visit) -> list[Contents]:
    source = visit.operand(0)
    order = visit.node.attrs.get("perm") or range(len(source.shape))[::-1]
    lists = tuple(source.lists[axis] for axis in order)
    return [Contents(visit.shape, lists, source.roles, source.codes.transpose(order))]


def repeat(visit: Visit) -> list[Contents]:
    """Expand and Tile."""
    source, rank = visit.operand(0), len(visit.shape)
    counted = [int(size.kind == Kind.COUNT) for size in visit.sizes(1)]
    lists = _widest(rank, source.lists, counted)
    if visit.node.op == "Tile":
        return _moved(visit, [source], lists)
    codes = source.codes.reshape((1,) * (rank - len(source.shape)) + source.codes.shape)
    return [Contents.of(source.roles, codes, visit.shape, lists)]


def concat(visit: Visit) -> list[Contents]:
    parts = [visit.operand(position) for position in range(len(visit.node.inputs))]
    lists = _widest(len(visit.shape), *(part.lists for part in parts))
    if lists[visit.axis(len(lists))]:
        parts = [_as_padding(visit, position, part) for position, part in enumerate(parts)]
    return _moved(visit, parts, lists)


def pad(visit: Visit) -> list[Contents]:
    source, amounts = visit.operand(0), visit.sizes(1, "pads")
    if visit.node.attrs.get("mode", "constant") != "constant":
        raise NoRoleError("pads with copies")
    if any(amount.kind == Kind.FIXED and amount.offset < 0 for amount in amounts):
        raise NoRoleError(_SOME_ROWS)
    if visit.has(2):
        visit.operand(2, {Kind.FIXED})
    return _moved(visit, [source], source.lists)


def triangle(visit: Visit) -> list[Contents]:
    if any(size.kind != Kind.FIXED or abs(size.offset) > 1 for size in visit.sizes(1)):
        raise NoRoleError("singles out pairs by the distance of their ranks")
    source = visit.operand(0)
    if source.lists[-2:] != (1, 1):
        raise NoRoleError(_SOME_ROWS)
    return [source if source.kinds - {Kind.FIXED} else _all(Role(Kind.MASK), source)]


def split(visit: Visit) -> list[Contents]:
    source = visit.operand(0)
    visit.sizes(1)
    if source.lists[visit.axis(len(source.shape))] and len(visit.node.outputs) > 1:
        raise NoRoleError(_SOME_ROWS)
    return _whole_classes(visit, source, _moved(visit, [source], source.lists))


def slice_(visit: Visit) -> list[Contents]:
    source, starts, ends = visit.operand(0), visit.sizes(1, "starts"), visit.sizes(2, "ends")
    axes, strides = (_numbers(visit, n, name) for n, name in [(3, "axes"), (4, "steps")])
    lists = list(source.lists)
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, stride = (axes[at] if axes else at), (strides[at] if strides else 1)
        if not lists[axis] and {start.kind, end.kind} != {Kind.FIXED}:
            if source.kinds - {Kind.FIXED} and source.shape[axis] > 1:
                raise NoRoleError("takes as many columns as it has candidates")
            lists[axis] = 1
        elif lists[axis] and (stride, start) == (-1, fixed(-1)) and end.offset <= -(2**31) + 1:
            continue
        elif lists[axis]:
            is_prefix = stride == 1 and (start == fixed(0) or start.kind == Kind.COUNT)
            is_fixed = end.kind == Kind.FIXED and end.offset < 2**31 - 1
            if not is_prefix or (is_fixed and (end.offset < 0 or end.offset % lists[axis])):
                raise NoRoleError(_SOME_ROWS)
            if is_fixed:
                visit.limit(end.offset / lists[axis])
    return _whole_classes(visit, source, _moved(visit, [source], lists))


def compress(visit: Visit) -> list[Contents]:
    source, mask = visit.operand(0), visit.operand(1, {Kind.MASK, Kind.FIXED})
    lists = list(source.lists) if "axis" in visit.node.attrs else [int(any(source.lists))]
    lists[visit.axis(len(lists))] |= mask.lists[0]
    return _whole_classes(visit, source, _moved(visit, [source], lists))


def gather(visit: Visit) -> list[Contents]:
    source, places = visit.operand(0), _places(visit)
    op, rank = visit.node.op, len(source.shape)
    is_fixed = _check_rows_alike(visit, source, places)
    lists: Lists
    if op == "GatherElements":
        own = [0 if axis == visit.axis(rank) else n for axis, n in enumerate(source.lists)]
        lists = source.lists if is_fixed else _widest(rank, own, places.lists)
    else:
        first = visit.axis(rank) if op == "Gather" else int(visit.node.attrs.get("batch_dims", 0))
        last = first + (1 if op == "Gather" else places.shape[-1])
        lists = places.lists if op == "Gather" else places.lists[first:-1]
        sizes = places.shape if op == "Gather" else places.shape[first:-1]
        if is_fixed and any(source.lists[first:last]):
            lists = [int(size == max(sizes)) for size in sizes]
        lists = [*source.lists[:first], *lists, *source.lists[last:]]
    results = _moved(visit, [source], lists)
    return _whole_classes(visit, source, results) if is_fixed else results


def scatter(visit: Visit) -> list[Contents]:
    if visit.node.attrs.get("reduction", "none") != "none":
        raise NoRoleError("accumulates values")
    target, places, updates = (
        _as_padding(visit, 0, visit.operand(0)),
        _places(visit),
        visit.operand(2),
    )
    rank = len(target.shape)
    if visit.node.op == "ScatterND":
        columns = [places.column(n).kinds for n in range(places.shape[-1])]
        indexed = [int(bool(found & {Kind.INDEX, Kind.RANK})) for found in columns]
        written = [*indexed, *updates.lists[len(places.shape) - 1 :]]
    else:
        written = list(_widest(rank, places.lists, updates.lists))
    target = replace(target, lists=_widest(rank, target.lists, written))
    _check_rows_alike(visit, target, places)
    return _whole_classes(visit, target, _moved(visit, [target, updates], target.lists))


def _places(visit: Visit) -> Contents:
    if visit.is_constant(1):
        return Contents.uniform(fixed(0), visit.value(1).shape)
    return visit.operand(1, _ADDRESSES)


def _check_rows_alike(visit: Visit, source: Contents, places: Contents) -> bool:
    """Whether the places are fixed. If so, they must leave every row in its place."""
    op, indices, rank = visit.node.op, visit.value(1), len(source.shape)
    is_fixed = places.kinds <= {Kind.FIXED}
    if op.endswith("ND"):
        first = int(visit.node.attrs.get("batch_dims", 0))
        axes = list(range(first, first + indices.shape[-1]))
        unmoved = [places.column(n).kinds <= {Kind.FIXED} for n in range(len(axes))]
        if not any(source.lists[axis] for axis, same in zip(axes, unmoved, strict=True) if same):
            return is_fixed
        coordinates = indices
    elif not is_fixed:
        return False
    elif op == "Gather":
        axes, coordinates = [visit.axis(rank)], indices[..., None]
    else:
        axes, coordinates = list(range(rank)), np.moveaxis(np.indices(indices.shape), 0, -1)
        coordinates[..., visit.axis(rank)] = indices
    sizes, listed = np.take(source.shape, axes), np.take(source.lists, axes) > 0
    if listed.any():
        distinct = np.unique(coordinates.reshape(-1, len(axes)) % sizes, axis=0)
        columns = len(np.unique(distinct * ~listed, axis=0))
        in_order = all(_counts_up(coordinates[..., n]) for n in np.flatnonzero(listed))
        if len(distinct) != columns * sizes[listed].prod() or not in_order:
            raise NoRoleError(_SOME_ROWS)
    return is_fixed


def _counts_up(places: np.ndarray) -> bool:
    return any((places == along).all() for along in np.ix_(*map(range, places.shape)))


def _whole_classes(visit: Visit, source: Contents, results: list[Contents]) -> list[Contents]:
    """It may take all classes, none, or one to be treated on its own."""
    for result in results:
        if result.labels and result.labels != source.labels:
            if len(result.labels) > 1:
                left_out = sorted(source.labels ^ result.labels)
                raise NoRoleError(f"leaves out the scores of class {left_out[0]}")
            visit.ledger.findings.by_class = True
    return results


def _as_padding(visit: Visit, position: int, part: Contents) -> Contents:
    return (
        _all(PADDING, part) if visit.is_constant(position) and part.kinds == {Kind.FIXED} else part
    )


def _all(role: Role, like: Contents) -> Contents:
    return Contents.uniform(role, like.shape, like.lists)


def _numbers(visit: Visit, position: int, attribute: str) -> list[int]:
    if any(size.kind != Kind.FIXED for size in visit.sizes(position, attribute)):
        raise NoRoleError(f"takes its {attribute} from the candidates")
    given = visit.setting(position, attribute)
    return [] if given is None else given.ravel().tolist()


def _widest(rank: int, *each: Lists) -> tuple[int, ...]:
    aligned = [[0] * (rank - len(lists)) + list(lists) for lists in each]
    return tuple(max(widths) for widths in zip(*aligned, strict=True))


def _moved(visit: Visit, sources: Sequence[Contents], lists: Lists) -> list[Contents]:
    """Lets the node itself move the roles' numbers as it moved the values."""
    node, trace = visit.node, visit.ledger.trace
    shapes = [trace.shapes.get(tensor.name, ()) for tensor in node.outputs]
    roles = list(dict.fromkeys([PADDING, *(role for part in sources for role in part.roles)]))
    if len(roles) == 2 and all(PADDING not in part.roles for part in sources):
        return [Contents.uniform(roles[1], shape, lists) for shape in shapes]

    positions = {role: code for code, role in enumerate(roles)}
    given = dict(zip(value_positions(node), sources, strict=True))
    feeds, inputs = {}, []
    for position, tensor in enumerate(node.inputs):
        is_fill = node.op == "Pad" and position == 2
        inputs.append(name := f"in{position}" if tensor.name and not is_fill else "")
        if part := given.get(position):
            codes = np.array([positions[role] for role in part.roles], np.float32)[part.codes]
            feeds[name] = np.array(np.broadcast_to(codes, part.shape))
        elif name:
            feeds[name] = visit.value(position)
    outputs = [f"out{position}" for position in range(len(node.outputs))]
    attributes = {name: value for name, value in node.attrs.items() if name != "value"}
    graph = onnx.GraphProto(name="move", node=[helper.make_node(node.op, inputs, outputs)])
    graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    for name, array in feeds.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, None))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    opsets = [
        opset for opset in trace.span.tail.model.opset_import if opset.domain in ("", "ai.onnx")
    ]
    model = onnx.ModelProto(ir_version=7, opset_import=opsets, graph=graph)
    moved = run_session(open_session(model, optimise=False), feeds).values()
    return [Contents.of(roles, codes.astype(np.int32), codes.shape, lists) for codes in moved]


RULES: dict[str, Callable[[Visit], list[Contents]]] = {
    **dict.fromkeys(["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"], reshape),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND"], gather),
    **dict.fromkeys(["ScatterElements", "ScatterND"], scatter),
    **dict.fromkeys(["Expand", "Tile"], repeat),
    "Compress": compress,
    "Concat": concat,
    "Pad": pad,
    "Slice": slice_,
    "Split": split,
    "Transpose": transpose,
    "Trilu": triangle,
}
