"""Which layers can be INT8, and which tensors must then be quantised for TensorRT to fuse them.

A layer's input and weights get a Q/DQ pair and its output gets none, so that the layer, its
activation and the next Q become one kernel.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from boxforge.calib.typed_graph import (
    FLOAT,
    NodeList,
    constant_tensors,
    from_inputs,
    label_of,
    op_types,
    tensor_types,
)
from boxforge.graph.extract import part_of
from boxforge.models import open_session, run_on

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
#: TensorRT moves a Q backward through these, so they copy INT8 values.
_COMMUTING = op_types(
    "Concat DepthToSpace Flatten Identity MaxPool Reshape Resize Slice SpaceToDepth Split "
    "Squeeze Transpose Unsqueeze"
)
_ACTIVATING = op_types(
    "Add BatchNormalization Clip Div Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Mul "
    "PRelu Relu Sigmoid Softplus Sub Tanh"
)
#: A tensor gives up at most this factor of its resolution to share a scale with its neighbours.
_WIDEST_SHARING = 2.0


@dataclass(frozen=True)
class Layer:
    name: str
    op_type: str
    input: str
    output: str
    #: The axis of its weights that counts the output channels.
    axis: int
    #: A residual Add that TensorRT fuses into it, as that node's output and its other input.
    residual: tuple[str, str] | None
    #: Why it cannot be INT8.
    obstacle: str | None


def find_layers(model: onnx.ModelProto, left_out: Mapping[str, str]) -> list[Layer]:
    """Every Conv, Gemm and MatMul with weights. `left_out` gives reasons by a node's output."""
    data, constants, types = from_inputs(model), constant_tensors(model), tensor_types(model)
    residuals, layers = _residuals(model, data, left_out), []
    for node in model.graph.node:
        if node.op_type not in _LAYERS or sum(name in data for name in node.input[:2]) != 1:
            continue
        attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        weights, obstacle = constants.get(node.input[1]), left_out.get(node.output[0])
        if weights is None or (node.op_type == "MatMul" and len(weights.dims) != 2):
            obstacle = obstacle or "its second input is not a stored kernel or matrix"
        elif types.get(node.input[0]) != FLOAT:
            obstacle = obstacle or "it is not a float32 layer"
        elif node.op_type == "ConvTranspose" and attributes.get("group", 1) > 1:
            obstacle = obstacle or "a grouped ConvTranspose has no axis of output channels"
        axis = 0 if node.op_type == "Conv" or attributes.get("transB") else 1
        ends = node.input[0], node.output[0]
        layers.append(
            Layer(label_of(node), node.op_type, *ends, axis, residuals.get(ends[1]), obstacle)
        )
    return layers


def _residuals(
    model: onnx.ModelProto, data: Collection[str], left_out: Collection[str]
) -> dict[str, tuple[str, str]]:
    """By the layer's output. Of two layers that meet in an Add, the later one takes it."""
    origins: dict[str, tuple[int, str]] = {}
    found: dict[str, tuple[str, str]] = {}
    for position, node in enumerate(model.graph.node):
        read = [name for name in node.input if name in data]
        sources = {origins.get(name) for name in read}
        if node.op_type in _LAYERS:
            origins[node.output[0]] = position, node.output[0]
        elif node.op_type in _ACTIVATING and len(sources) == 1 and (origin := sources.pop()):
            origins[node.output[0]] = origin
        elif node.op_type == "Add" and len(read) == 2 and node.output[0] not in left_out:
            skip, main = sorted(read, key=lambda name: origins.get(name, (-1, "")))
            if main in origins:
                found.setdefault(origins[main][1], (node.output[0], skip))
    return found


def quantised_inputs(model: onnx.ModelProto, layers: Sequence[Layer]) -> dict[str, str]:
    """For each node that reads through a Q/DQ pair, by its output: the tensor that it so reads.

    A residual is quantised only where the sum goes on in INT8, since nothing is gained elsewhere.
    """
    read = {layer.output: layer.input for layer in layers}
    residuals = dict(layer.residual for layer in layers if layer.residual)
    wanted = set(read.values())
    for node in reversed(model.graph.node):
        if wanted.isdisjoint(node.output):
            continue
        if node.output[0] in residuals:
            read[node.output[0]] = residuals[node.output[0]]
            wanted.add(residuals[node.output[0]])
        elif node.op_type in _COMMUTING | _ACTIVATING:
            wanted.update(node.input)
    return read


def neighbourhoods(model: onnx.ModelProto) -> dict[str, set[str]]:
    """For each tensor, those that hold the same values, concatenated, split or pooled."""
    data = from_inputs(model)
    groups = {name: {name} for name in data}
    for node in model.graph.node:
        interpolates = any(one.name == "mode" and one.s != b"nearest" for one in node.attribute)
        if node.op_type in _COMMUTING and not (node.op_type == "Resize" and interpolates):
            read = node.input if node.op_type == "Concat" else node.input[:1]
            joined = set().union(*(groups[name] for name in (*read, *node.output) if name in data))
            groups.update(dict.fromkeys(joined, joined))
    return groups


def with_shared_ranges(model: onnx.ModelProto, ranges: Mapping[str, float]) -> dict[str, float]:
    """Around a Concat, one scale lets the producers write straight into its INT8 buffer."""
    groups, shared = neighbourhoods(model), dict[str, float]()
    for name in sorted(ranges, key=lambda one: (-ranges[one], one)):
        if name not in shared:
            for other in groups[name].intersection(ranges).difference(shared):
                if ranges[other] * _WIDEST_SHARING >= ranges[name]:
                    shared[other] = ranges[name]
    return shared


def multiply_adds(
    model: onnx.ModelProto, layers: Sequence[Layer], feeds: Mapping[str, np.ndarray]
) -> dict[str, int]:
    """By the layer's output, for inputs of these shapes."""
    if not layers:
        return {}
    nodes = {node.output[0]: node for node in model.graph.node}
    measured = {name for one in layers for name in (*nodes[one.output].input[:2], one.output)}
    part = part_of(model, measured)
    written = NodeList(part.graph)
    shape_names = {name: written.fresh_name(f"{name}_shape") for name in measured}
    part.graph.node.extend(helper.make_node("Shape", [n], [s]) for n, s in shape_names.items())
    for output in part.graph.output:
        output.name = shape_names[output.name]
    results = run_on(open_session(part, optimise=False), feeds)

    def count(node: onnx.NodeProto) -> int:
        first, second, result = (results[shape_names[n]] for n in (*node.input[:2], node.output[0]))
        if node.op_type.startswith("Conv"):
            return int((result if node.op_type == "Conv" else first).prod() * second[1:].prod())
        return int(
            first.prod() * result[-1] if node.op_type == "Gemm" else result.prod() * first[-1]
        )

    return {layer.output: count(nodes[layer.output]) for layer in layers}
