"""Turns integer operators, which TensorRT cannot parse, into float nodes."""

from __future__ import annotations

from collections import Counter

import onnx
from onnx import helper

from boxforge.graph_rewrite.normalise import editing
from boxforge.graph_rewrite.normalise.editing import attributes_of, is_op
from boxforge.graph_rewrite.normalise.float_twins import Twin, TwinGraph, along, refusal
from boxforge.graph_rewrite.normalise.integer_layers import write_integer_layer
from boxforge.models import copy_of
from boxforge.ops.nodes import standard_opset

_DOMAINS = (*editing.STANDARD, "com.microsoft")
_INTEGER_PREFIXES = (
    *("ConvInteger", "MatMulInteger", "DynamicQuantize", "QLinear", "QGemm", "QAttention"),
    *("QOrdered", "QEmbed", "MatMulNBits"),
)
#: QLinear<name>(operand, scale, zero point, ..., output scale, output zero point): operand counts.
_OPERANDS = {
    **dict.fromkeys(["Add", "Mul", "MatMul"], 2),
    **dict.fromkeys(["Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"], 1),
}
#: Standard ops that do the same to integers as to what those stand for, and read them first.
_MOVERS = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Split", "Slice"),
    *("Gather", "GatherElements", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "MaxPool"),
    *("Resize", "Upsample", "Concat", "Pad"),
)


def dequantise(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """Takes onnxruntime's dynamic and QOperator formats. A Q/DQ model stays as it is."""
    if hidden := next(filter(_is_integer_op, editing.function_nodes(model)), None):
        raise refusal(hidden, "it is inside a function")
    nodes = filter(_is_integer_op, editing.nested_nodes(model.graph.node))
    counts = Counter(node.op_type for node in nodes)
    if not counts:
        return model, []
    result = copy_of(model)
    _write_float_graph(result.graph, standard_opset(model), editing.Names(result.graph), None)
    editing.prune(result.graph)
    listed = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())
    notes = [
        f"TensorRT cannot parse integer operators, so the model was dequantised ({listed}). "
        "Activations are no longer rounded to 8 bits, so results drift from the original's."
    ]
    if any(op_type.startswith("Q") for op_type in counts):
        notes.append("Each quantiser's range stays as a Clip, as it may stand for an activation.")
    return result, notes


def _is_integer_op(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(_INTEGER_PREFIXES) and node.domain in _DOMAINS


def _write_float_graph(
    source: onnx.GraphProto, opset: int, names: editing.Names, outer: TwinGraph | None
) -> None:
    graph = TwinGraph(source, opset, names, outer)
    absorbed: set[str] = set()
    for node in source.node:
        if absorbed.intersection(node.output):
            continue
        kind = node.op_type if node.domain in _DOMAINS else ""
        inputs = [*node.input, ""]
        if kind == "DynamicQuantizeLinear":
            graph.twins[node.output[0]] = Twin(inputs[0], *node.output[1:])
            graph.nodes.append(node)
        elif kind in ("ConvInteger", "MatMulInteger"):
            absorbed.update(write_integer_layer(graph, node))
        elif _is_integer_op(node):
            _write_linear_op(graph, node)
        elif kind == "QuantizeLinear" and graph.scope.constant(inputs[0]) is None:
            graph.saturate(node, *inputs[:3])
        elif kind == "DequantizeLinear":
            axis = attributes_of(node).get("axis", 1)
            real = graph.real(node, inputs[0], inputs[1], inputs[2], axis)
            graph.add("Identity", [real], node.output[0])
        elif any(name in graph.twins for name in node.input):
            _write_mover(graph, node)
        else:
            for inner in editing.subgraphs(node):
                _write_float_graph(inner, opset, names, graph)
            graph.nodes.append(node)
    editing.set_nodes(source, graph.nodes)


def _write_linear_op(graph: TwinGraph, node: onnx.NodeProto) -> None:
    kind, attributes = node.op_type.removeprefix("QLinear"), attributes_of(node)
    inputs = [*node.input, *[""] * 9]

    def real(slot: int, axis: int = -1) -> str:
        return graph.real(node, inputs[slot], inputs[slot + 1], inputs[slot + 2], axis)

    def bias(name: str) -> list[str]:
        if not name:
            return []
        steps = graph.stored(node, name)
        scales = graph.stored(node, inputs[1]).item() * graph.stored(node, inputs[4])
        return [graph.weight(steps * along(node, scales, steps, -1), name)]

    if attributes.pop("channels_last", 0):
        raise refusal(node, "it is channel-last, as onnxruntime's optimiser writes for one machine")
    # Softmax changed its meaning at opset 13.
    if (attributes.pop("opset", graph.scope.opset) < 13) != (graph.scope.opset < 13):
        raise refusal(node, "it follows another opset than the model")
    if kind == "Conv":
        operands, output_slot = [real(0), real(3, axis=0), *bias(inputs[8])], 6
    elif kind == "QGemm":
        weights = real(3, axis=0 if attributes.get("transB") else 1)
        kind, operands, output_slot = "Gemm", [real(0), weights, *bias(inputs[6])], 7
        attributes["beta"] = attributes.get("alpha", 1.0)
    elif kind == "Concat":
        operands, output_slot = [real(slot) for slot in range(2, len(node.input), 3)], 0
    elif kind == "Where":
        operands, output_slot = [inputs[0], real(1), real(4)], 7
    elif kind in _OPERANDS:
        operands = [real(3 * index, axis=index - 2) for index in range(_OPERANDS[kind])]
        output_slot = 3 * len(operands)
        if kind == "Softmax":
            attributes.setdefault("axis", -1)
    else:
        raise refusal(node, "boxforge knows no float form of it; export the model in float32")
    if scale := inputs[output_slot]:
        result = graph.derive(kind, operands, node.output[0], **attributes)
        graph.saturate(node, result, scale, inputs[output_slot + 1])
    else:
        graph.add(kind, operands, node.output[0], **attributes)


def _write_mover(graph: TwinGraph, node: onnx.NodeProto) -> None:
    """Points a standard node that reads quantised tensors at their twins."""
    twin = next(graph.twins[name] for name in node.input if name in graph.twins)
    moved = helper.make_node(node.op_type, node.input, node.output, node.name)
    moved.attribute.extend(node.attribute)
    gives_integers = is_op(node, *_MOVERS)
    is_old_pad = node.op_type == "Pad" and graph.scope.opset < 11
    if is_old_pad or not (gives_integers or is_op(node, "Shape", "Size", "ArgMax", "ArgMin")):
        raise refusal(node, "it computes with quantised integers")
    for slot in range(len(node.input) if node.op_type == "Concat" else 1):
        moved.input[slot] = graph.real(node, node.input[slot], twin.scale, twin.zero)
    if node.op_type == "Pad":
        moved.input.extend([""] * (3 - len(node.input)))
        steps = graph.stored(node, moved.input[2]).item() - graph.stored(node, twin.zero).item()
        moved.input[2] = graph.weight(steps * graph.stored(node, twin.scale).item(), "padding")
    quantised = node.output[: None if node.op_type == "Split" else int(gives_integers)]
    for slot, name in enumerate(quantised):
        moved.output[slot] = graph.names.fresh(f"{name}_float")
    graph.nodes.append(moved)
    for name, real in zip(quantised, moved.output, strict=False):
        graph.pair(name, Twin(real, twin.scale, twin.zero))
