"""Follows chains of Conv, BatchNormalization and per-channel arithmetic, and reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from boxforge.graph.op_kinds import op_set
from boxforge.graph.query import is_op, only_consumer, producer
from boxforge.graph_rewrite.backbone.kernels import Kernel
from boxforge.graph_rewrite.backbone.weights import Weights, is_dequantised

SHARED = "a tensor inside is also used elsewhere"
QUANTISED = "the weights or activations are quantised"
MISALIGNED = "the padding, strides or channels do not line up at every size"
_NONLINEAR = "a branch holds an activation"
_NOT_PER_CHANNEL = "a constant varies within a channel"

_LAYERS = ("Conv", "BatchNormalization")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ACTIVATIONS = op_set(
    "Relu LeakyRelu PRelu Clip Elu Selu Celu Gelu Sigmoid Tanh HardSigmoid HardSwish Mish Softplus "
    "Swish"
)


class NotFoldableError(Exception):
    """The message is the reason, for the user."""


class Chain(NamedTuple):
    source: gs.Tensor
    nodes: tuple[gs.Node, ...] = ()
    #: Why these nodes cannot be folded away.
    obstacle: str = ""

    @property
    def convs(self) -> int:
        return sum(node.op == "Conv" for node in self.nodes)


def chains_to(graph: gs.Graph, weights: Weights, tensor: gs.Tensor) -> Iterator[Chain]:
    """Ever longer chains that end in this tensor; some pass an obstacle, to explain a near miss."""
    chain = Chain(tensor)
    while not (chain.obstacle and chain.convs > 1):
        yield chain
        node = producer(chain.source)
        if not (node and node.outputs[0] is chain.source and (link := link_of(weights, node))):
            return
        shared = "" if only_consumer(graph, chain.source) else SHARED
        chain = Chain(link.source, (node, *chain.nodes), chain.obstacle or link.obstacle or shared)


def link_of(weights: Weights, node: gs.Node) -> Chain | None:
    """The node as a chain of one, or None if it is nothing that a branch would hold."""
    if is_op(node, *_ARITHMETIC):
        return _arithmetic_link(weights, node)
    if is_op(node, *_LAYERS):
        obstacle = layer_obstacle(weights, node)
    elif is_op(node, "QuantizeLinear", "DequantizeLinear"):
        obstacle = QUANTISED
    elif is_op(node, *_ACTIVATIONS):
        obstacle = _NONLINEAR
    elif is_op(node, "Identity"):
        obstacle = ""
    else:
        return None
    return Chain(node.inputs[0], (node,), obstacle)


def layer_obstacle(weights: Weights, node: gs.Node) -> str:
    if any(map(is_dequantised, node.inputs)):
        return QUANTISED
    if not all(tensor in weights for tensor in node.inputs[1:] if tensor.name):
        return "the weights are computed or fed at run time"
    if any(tensor.name for tensor in node.outputs[1:]) or node.attrs.get("training_mode"):
        return "a BatchNormalization is in training mode"
    return ""


def _arithmetic_link(weights: Weights, node: gs.Node) -> Chain | None:
    for data, other in (node.inputs, node.inputs[::-1]):
        if data in weights:
            continue
        if other in weights:
            if node.op == "Div" and data is not node.inputs[0]:
                return Chain(data, (node,), _NONLINEAR)
            uniform = channel_values(weights, other) is not None
            return Chain(data, (node,), "" if uniform else _NOT_PER_CHANNEL)
        if (gate := producer(other)) and is_op(gate, *_ACTIVATIONS) and gate.inputs[0] is data:
            return Chain(data, (node,), _NONLINEAR)
    return None


def channel_values(weights: Weights, tensor: gs.Tensor) -> np.ndarray | None:
    """A constant's one value, or one for each channel, as it broadcasts against an NCHW map."""
    value = weights.value(tensor)
    if value is None or value.ndim > 4 or value.size != (1, 1, 1, *value.shape)[-3]:
        return None
    return value.ravel()


def input_channels(weights: Weights, chains: Sequence[Chain]) -> int:
    """Of the chains' one source. Only a Conv that no broadcast precedes can vouch for them."""
    for chain in chains:
        for node in chain.nodes:
            if node.op == "Conv":
                return _parameters(weights, node)[0].shape[1] * node.attrs.get("group", 1)
            if node.op in _ARITHMETIC and any(
                value is not None and (value.size > 1 or value.ndim > 3)
                for value in map(weights.value, node.inputs)
            ):
                break
    raise NotFoldableError("every branch may broadcast its input")


def kernel_of(weights: Weights, chain: Chain, channels: int) -> Kernel:
    """What a chain without an obstacle computes."""
    kernel = Kernel.identity(channels)
    for position, node in enumerate(chain.nodes):
        if node.op != "Conv":
            kernel = followed_by(weights, kernel, node)
            continue
        conv = conv_kernel(weights, node)
        if conv.in_channels != kernel.out_channels:
            raise NotFoldableError(MISALIGNED)
        if (joined := kernel.then(conv) if position else conv) is None:
            raise NotFoldableError("a Conv pads what the layer before it made")
        kernel = joined
    return kernel


def conv_kernel(weights: Weights, node: gs.Node) -> Kernel:
    weight, *bias = _parameters(weights, node)
    return Kernel.of_conv(weight, bias[0] if bias else np.zeros(len(weight)), node.attrs)


def followed_by(weights: Weights, kernel: Kernel, node: gs.Node) -> Kernel:
    """`node` is a link without an obstacle, and not a Conv."""
    if node.op == "Identity":
        return kernel
    if node.op == "BatchNormalization":
        scale, shift, mean, variance = vectors = _parameters(weights, node)
        if any(vector.shape != (kernel.out_channels,) for vector in vectors):
            raise NotFoldableError(MISALIGNED)
        deviation = np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return kernel.shifted(-mean).scaled(scale / deviation).shifted(shift)
    constant_is_first = node.inputs[0] in weights
    values = channel_values(weights, node.inputs[0 if constant_is_first else 1])
    if values is None or len(values) not in (1, kernel.out_channels):
        raise NotFoldableError(MISALIGNED)
    if node.op == "Sub":
        return kernel.scaled(-1).shifted(values) if constant_is_first else kernel.shifted(-values)
    if node.op == "Add":
        return kernel.shifted(values)
    return kernel.scaled(values if node.op == "Mul" else 1 / values)


def _parameters(weights: Weights, node: gs.Node) -> list[np.ndarray]:
    values = []
    for value in (weights.value(tensor) for tensor in node.inputs[1:] if tensor.name):
        if value is None:
            raise NotFoldableError("the weights are not float32")
        values.append(value)
    if node.op == "Conv" and values[0].ndim != 4:
        raise NotFoldableError("the Conv is not two-dimensional")
    return values
