"""Follows chains of Conv, BatchNormalization and per-channel arithmetic, and reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from boxforge.graph_rewrite.backbone.kernels import Kernel
from boxforge.graph_rewrite.backbone.wiring import Wiring, attributes, op_of

SHARED = "a tensor inside is also used elsewhere"
QUANTISED = "the weights or activations are quantised"
MISALIGNED = "the padding, strides or channels do not line up at every size"
_NONLINEAR = "a branch holds an activation"
_NOT_PER_CHANNEL = "a constant varies within a channel"

_LAYERS = ("Conv", "BatchNormalization")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ACTIVATIONS = frozenset({
    "Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Selu", "Celu", "Gelu", "Sigmoid", "Tanh",
    "HardSigmoid", "HardSwish", "Mish", "Softplus", "Swish",
})  # fmt: skip


class NotFoldableError(Exception):
    """The message is the reason, for the user."""


class Chain(NamedTuple):
    source: str
    nodes: tuple[onnx.NodeProto, ...] = ()
    #: Why these nodes cannot be folded away.
    obstacle: str = ""

    @property
    def convs(self) -> int:
        return sum(op_of(node) == "Conv" for node in self.nodes)


def chains_to(wiring: Wiring, name: str) -> Iterator[Chain]:
    """Ever longer chains that end in this tensor; some pass an obstacle, to explain a near miss."""
    chain = Chain(name)
    while not (chain.obstacle and chain.convs > 1):
        yield chain
        node = wiring.maker(chain.source)
        if node is None or node.output[0] != chain.source or not (link := link_of(wiring, node)):
            return
        shared = "" if wiring.is_private(chain.source) else SHARED
        chain = Chain(link.source, (node, *chain.nodes), chain.obstacle or link.obstacle or shared)


def link_of(wiring: Wiring, node: onnx.NodeProto) -> Chain | None:
    """The node as a chain of one, or None if it is nothing that a branch would hold."""
    op = op_of(node)
    if op in _ARITHMETIC:
        return _arithmetic_link(wiring, node)
    if op in _LAYERS:
        obstacle = layer_obstacle(wiring, node)
    elif op in ("QuantizeLinear", "DequantizeLinear"):
        obstacle = QUANTISED
    elif op in _ACTIVATIONS:
        obstacle = _NONLINEAR
    elif op == "Identity":
        obstacle = ""
    else:
        return None
    return Chain(node.input[0], (node,), obstacle)


def layer_obstacle(wiring: Wiring, node: onnx.NodeProto) -> str:
    if any(map(wiring.is_dequantised, node.input)):
        return QUANTISED
    if not wiring.constants.issuperset(filter(None, node.input[1:])):
        return "the weights are computed or fed at run time"
    if any(node.output[1:]) or attributes(node).get("training_mode"):
        return "a BatchNormalization is in training mode"
    return ""


def _arithmetic_link(wiring: Wiring, node: onnx.NodeProto) -> Chain | None:
    for data, other in (node.input, node.input[::-1]):
        if data in wiring.constants:
            continue
        if other in wiring.constants:
            if op_of(node) == "Div" and data != node.input[0]:
                return Chain(data, (node,), _NONLINEAR)
            uniform = channel_values(wiring, other) is not None
            return Chain(data, (node,), "" if uniform else _NOT_PER_CHANNEL)
        gate = wiring.maker(other)
        if gate is not None and op_of(gate) in _ACTIVATIONS and gate.input[0] == data:
            return Chain(data, (node,), _NONLINEAR)
    return None


def channel_values(wiring: Wiring, name: str) -> np.ndarray | None:
    """A constant's one value, or one for each channel, as it broadcasts against an NCHW map."""
    value = wiring.value(name)
    if value is None or value.ndim > 4 or value.size != (1, 1, 1, *value.shape)[-3]:
        return None
    return value.astype(np.float64).ravel()


def input_channels(wiring: Wiring, chains: Sequence[Chain]) -> int:
    """Of the chains' one source. Only a Conv that no broadcast precedes can vouch for them."""
    for chain in chains:
        for node in chain.nodes:
            if op_of(node) == "Conv":
                return _weights(wiring, node)[0].shape[1] * attributes(node).get("group", 1)
            if op_of(node) in _ARITHMETIC and any(
                value is not None and (value.size > 1 or value.ndim > 3)
                for value in map(wiring.value, node.input)
            ):
                break
    raise NotFoldableError("every branch may broadcast its input")


def kernel_of(wiring: Wiring, chain: Chain, channels: int) -> Kernel:
    """What a chain without an obstacle computes."""
    kernel = Kernel.identity(channels)
    for position, node in enumerate(chain.nodes):
        if op_of(node) != "Conv":
            kernel = followed_by(wiring, kernel, node)
            continue
        conv = conv_kernel(wiring, node)
        if conv.in_channels != kernel.out_channels:
            raise NotFoldableError(MISALIGNED)
        if (joined := kernel.then(conv) if position else conv) is None:
            raise NotFoldableError("a Conv pads what the layer before it made")
        kernel = joined
    return kernel


def conv_kernel(wiring: Wiring, node: onnx.NodeProto) -> Kernel:
    weight, *bias = _weights(wiring, node)
    return Kernel.of_conv(weight, bias[0] if bias else np.zeros(len(weight)), attributes(node))


def followed_by(wiring: Wiring, kernel: Kernel, node: onnx.NodeProto) -> Kernel:
    """`node` is a link without an obstacle, and not a Conv."""
    op = op_of(node)
    if op == "Identity":
        return kernel
    if op == "BatchNormalization":
        scale, shift, mean, variance = vectors = _weights(wiring, node)
        if any(vector.shape != (kernel.out_channels,) for vector in vectors):
            raise NotFoldableError(MISALIGNED)
        deviation = np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        return kernel.shifted(-mean).scaled(scale / deviation).shifted(shift)
    constant_is_first = node.input[0] in wiring.constants
    values = channel_values(wiring, node.input[0 if constant_is_first else 1])
    if values is None or len(values) not in (1, kernel.out_channels):
        raise NotFoldableError(MISALIGNED)
    if op == "Sub":
        return kernel.scaled(-1).shifted(values) if constant_is_first else kernel.shifted(-values)
    if op == "Add":
        return kernel.shifted(values)
    return kernel.scaled(values if op == "Mul" else 1 / values)


def _weights(wiring: Wiring, node: onnx.NodeProto) -> list[np.ndarray]:
    weights = []
    for value in map(wiring.value, filter(None, node.input[1:])):
        if value is None:
            raise NotFoldableError("the weights are not float32")
        weights.append(value.astype(np.float64))
    if op_of(node) == "Conv" and weights[0].ndim != 4:
        raise NotFoldableError("the Conv is not two-dimensional")
    return weights
