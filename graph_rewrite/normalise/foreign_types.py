"""The types and shapes around a foreign node, which ONNX's inference does not see through."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.normalise import editing
from boxforge.graph_rewrite.normalise.editing import is_op
from boxforge.models import copy_of, declared_shape, fed_inputs, open_session, run_session

Types = dict[str, onnx.TypeProto.Tensor]
Sizes = tuple[int | None, ...]

#: The result has the type of the first input.
_PASSING = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Gather", "GatherElements", "GatherND", "Expand", "Tile", "Pad", "Clip"),
)
#: The inputs, but for Where's first, and the result have one type.
_MIXING = "Add", "Sub", "Mul", "Div", "Min", "Max", "Concat", "Where"
_COMPARING = "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"
_TRIAL_SIZES = 1, 3, 640


def visible_types(model: onnx.ModelProto, graph: onnx.GraphProto) -> Types:
    """Of the tensors that `graph`, which is in `model`, can read."""
    place = next(n for n, one in enumerate(editing.nested_graphs(model.graph)) if one is graph)
    typed = editing.nested_graphs(editing.inferred_graph(model))
    types = {}
    # Sibling branches may use the same names, so only the graphs around this one count.
    for one in typed[: place + 1]:
        if any(inner is typed[place] for inner in editing.nested_graphs(one)):
            for info in (*one.value_info, *one.output, *one.input):
                types[info.name] = info.type.tensor_type
            for weight in one.initializer:
                kind = helper.make_tensor_type_proto(weight.data_type, weight.dims)
                types[weight.name] = kind.tensor_type
    return types


def sizes_of(kind: onnx.TypeProto.Tensor | None) -> Sizes | None:
    if kind is None or not kind.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim)


def input_shapes(model: onnx.ModelProto, names: list[str], types: Types) -> list[Sizes]:
    """Each has its rank, and the first, the boxes, tells whether its classes share a box."""
    shapes = [sizes_of(types.get(name)) for name in names]
    known = [shape for shape in shapes if shape is not None]
    if len(known) == len(names) and (len(known[0]) != 4 or known[0][2]):
        return known
    tried = _trial_shapes(model, names)
    known = [shape or (None,) * len(one) for shape, one in zip(shapes, tried, strict=True)]
    if len(tried[0]) == 4 and tried[0][2] == 1:
        known[0] = (*known[0][:2], 1, known[0][3])
    return known


def _trial_shapes(model: onnx.ModelProto, names: list[str]) -> list[tuple[int, ...]]:
    ahead = copy_of(model)
    ahead.graph.ClearField("output")
    ahead.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    editing.prune(ahead.graph)
    feeds = {}
    for info in fed_inputs(ahead):
        shape = [
            size if isinstance(size, int) else _TRIAL_SIZES[min(axis, 2)]
            for axis, size in enumerate(declared_shape(info))
        ]
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        feeds[info.name] = np.ones(shape, dtype)
    try:
        results = run_session(open_session(ahead, optimise=False), feeds)
    except InputError as error:
        raise InputError(f"the shapes of its inputs are not known, and {error}") from None
    return [results[name].shape for name in names]


def expected_type(graph: onnx.GraphProto, name: str, types: Types) -> int | None:
    """The element type that the rest of the graph takes a tensor for.

    mmdeploy's plugins give int32 labels, but its files go on as if they were int64.
    """
    alike = [name]
    for node in graph.node:
        operands = node.input[1:] if is_op(node, "Where") else node.input
        if is_op(node, *_PASSING) and operands[0] in alike:
            alike += node.output
        elif is_op(node, *_MIXING, *_COMPARING) and any(one in alike for one in operands):
            alike += [*operands, *(node.output if is_op(node, *_MIXING) else ())]
    return next(
        (types[one].elem_type for one in alike if one in types and types[one].elem_type), None
    )
