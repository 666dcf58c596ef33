"""Replaces other toolchains' NMS nodes, which onnxruntime cannot run, with our NMS op."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, inliner

from boxforge.errors import InputError
from boxforge.graph import protos
from boxforge.graph.edit import (
    Names,
    import_nodes,
    model_for,
    replace_nodes,
    replace_tensor,
    to_graph,
    to_model,
)
from boxforge.graph.inference import FLOAT, TensorType, nested_types
from boxforge.graph.op_kinds import COMPARING, op_set
from boxforge.graph.query import graphs_in, is_op, walk
from boxforge.graph_rewrite.normalise.foreign_nodes import (
    LOWERINGS,
    ForeignCall,
    ShapedValue,
    Sizes,
)
from boxforge.models import copy_of, declared_shape, open_session, run_session
from boxforge.ops import DOMAIN
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nodes import MIN_OPSET, install_function, standard_opset, with_min_opset

#: ONNX's tools pass over an unknown node only outside the standard domain.
_WAITING_DOMAIN = "trt.plugins"
#: The result has the type of the first input.
_PASSING = op_set(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Gather GatherElements "
    "GatherND Expand Tile Pad Clip"
)
#: The inputs, but for Where's first, and the result have one type.
_MIXING = op_set("Add Sub Mul Div Min Max Concat Where")
_TRIAL_SIZES = 1, 3, 640


def lower_foreign_nms(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """Each becomes one BoxforgeNMS node between standard nodes, with the outputs that it had."""
    if hidden := _foreign(model, protos.function_nodes(model)):
        raise InputError(f"cannot replace {protos.describe(hidden[0])}: it is inside a function")
    if not _foreign(model, protos.walk(model.graph.node)):
        return model, []

    model, domains = copy_of(model), set()
    for node in _foreign(model, protos.walk(model.graph.node)):
        node.domain = _WAITING_DOMAIN if node.domain in protos.STANDARD else node.domain
        domains.add(node.domain)
    missing = domains - {imported.domain for imported in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(missing))
    if model.functions and standard_opset(model) < MIN_OPSET:
        model = inliner.inline_local_functions(model)  # The version converter drops functions.
    model, notes = with_min_opset(model), []
    # One at a time, as the shapes ahead of one may come from another.
    while waiting := _foreign(model, protos.walk(model.graph.node)):
        name = protos.describe(waiting[0])
        try:
            model, departures = _lower(model, waiting[0])
        except InputError as error:
            raise InputError(f"cannot replace {name}: {error}") from None
        notes.append(f"{name} was replaced by the NMS op.")
        notes += [f"A departure from {name}: {clause}." for clause in departures]
    nodes = (*protos.walk(model.graph.node), *protos.function_nodes(model))
    unused = domains - {node.domain for node in nodes}
    for imported in [imported for imported in model.opset_import if imported.domain in unused]:
        model.opset_import.remove(imported)
    return model, notes


def _foreign(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    defined = {(function.domain, function.name) for function in model.functions}
    return [
        node
        for node in nodes
        if node.op_type in LOWERINGS
        and (node.domain, node.op_type) not in defined
        # Others use this plain name too, with other inputs.
        and (node.op_type != "NMSRotated" or node.domain == "mmdeploy")
    ]


def _lower(model: onnx.ModelProto, stored: onnx.NodeProto) -> tuple[onnx.ModelProto, list[str]]:
    """A model without that node, and the departures from it. `model` gains the op's function."""
    graph = to_graph(model)
    twins = zip(walk(graph.nodes), protos.walk(model.graph.node), strict=True)
    node = next(node for node, proto in twins if proto is stored)
    if node.attrs.get("plugin_version", "1") not in ("1", 1):
        raise InputError("its plugin_version is not 1")
    inputs = [tensor for tensor in node.inputs if tensor.name]
    if len(inputs) < 2:
        raise InputError("it needs boxes and scores")
    owner = next(inner for inner in graphs_in(graph) if id(node) in map(id, inner.nodes))
    types, names = nested_types(graph, model), Names(graph)
    g, operands = Builder(standard_opset(model), names.prefix("lowered_nms_")), []
    for tensor, shape in zip(inputs, _input_shapes(graph, model, inputs, types), strict=True):
        value, is_float = Value(g, tensor.name), types[id(tensor)].dtype in (0, FLOAT)
        operands.append(ShapedValue(value if is_float else value.cast(np.float32), shape))
    call = ForeignCall(stored, g, operands)

    results = {}
    for output, (value, dtype) in zip(node.outputs, LOWERINGS[node.op](call), strict=True):
        native = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        if output.name:
            wanted = _expected_type(owner, output, types) or native
            results[(value if wanted == native else g.op("Cast", value, to=wanted)).name] = output
    op_node = next(new for new in g.nodes if new.domain == DOMAIN)
    op_node.name = names.numbered(op_node.name)
    install_function(model, op_node, call.op_shapes)
    replace_nodes(owner, [node], import_nodes(owner, g.nodes))

    # Exporters declare a foreign node's outputs by hand: often not at all, or wrongly.
    claimed = [(output, output.shape) for output in owner.outputs if output in results.values()]
    tensors, known = owner.tensors(), {info.name: TensorType.of(info) for info in call.op_outputs}
    for name, output in results.items():
        replace_tensor(tensors[name], output)
        tensors[name], output.dtype, output.shape = output, None, None
    for name, declared in known.items():
        tensors[name].dtype, tensors[name].shape = declared
    types = nested_types(graph, to_model(graph, model)) if claimed else {}
    for output, shape in claimed:
        output.dtype, real = types[id(output)]
        output.shape = shape if _fits(_sizes(shape), _sizes(real)) else real
    return to_model(graph, model), call.departures


def _sizes(shape: Sequence[int | str | None] | None) -> Sizes | None:
    if shape is None:
        return None
    return tuple(size if isinstance(size, int) and size > 0 else None for size in shape)


def _fits(claimed: Sizes | None, real: Sizes | None) -> bool:
    if claimed is None or real is None:
        return claimed is not None
    pairs = zip(claimed, real, strict=False)
    return len(claimed) == len(real) and all(a == b for a, b in pairs if a and b)


def _input_shapes(
    graph: gs.Graph,
    model: onnx.ModelProto,
    inputs: Sequence[gs.Tensor],
    types: Mapping[int, TensorType],
) -> list[Sizes]:
    """Each has its rank, and the first, the boxes, tells whether its classes share a box."""
    shapes = [_sizes(types[id(tensor)].shape) for tensor in inputs]
    known = [shape for shape in shapes if shape is not None]
    if len(known) == len(inputs) and (len(known[0]) != 4 or known[0][2]):
        return known
    distinct = {tensor.name: tensor for tensor in inputs}
    results = _trial_run(model_for(graph, list(distinct.values()), model))
    tried = [results[tensor.name].shape for tensor in inputs]
    known = [shape or (None,) * len(seen) for shape, seen in zip(shapes, tried, strict=True)]
    if len(tried[0]) == 4 and tried[0][2] == 1:
        known[0] = (*known[0][:2], 1, known[0][3])
    return known


def _trial_run(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    feeds = {}
    for info in model.graph.input:
        shape = [
            size if isinstance(size, int) else _TRIAL_SIZES[min(axis, 2)]
            for axis, size in enumerate(declared_shape(info))
        ]
        feeds[info.name] = np.ones(
            shape, helper.tensor_dtype_to_np_dtype(TensorType.of(info).dtype)
        )
    try:
        return run_session(open_session(model, optimise=False), feeds)
    except InputError as error:
        raise InputError(f"the shapes of its inputs are not known, and {error}") from None


def _expected_type(graph: gs.Graph, tensor: gs.Tensor, types: Mapping[int, TensorType]) -> int:
    """The element type that the rest of the graph takes a tensor for, or 0.

    mmdeploy's plugins give int32 labels, but its files go on as if they were int64.
    """
    alike = [tensor]
    for node in graph.nodes:
        operands = node.inputs[1:] if is_op(node, "Where") else node.inputs
        if is_op(node, *_PASSING) and operands[0] in alike:
            alike += node.outputs
        elif is_op(node, *_MIXING, *COMPARING) and any(operand in alike for operand in operands):
            alike += [*operands, *(node.outputs if is_op(node, *_MIXING) else ())]
    return next(filter(None, (types[id(other)].dtype for other in alike)), 0)
