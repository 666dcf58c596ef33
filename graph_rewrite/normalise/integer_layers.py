"""ConvInteger and MatMulInteger, with the Cast, scaling and bias after them, as one float node."""

from __future__ import annotations

import numpy as np
import onnx

from boxforge.graph_rewrite.normalise.editing import Scope, attributes_of, is_op
from boxforge.graph_rewrite.normalise.float_twins import TwinGraph, along, refusal


def write_integer_layer(graph: TwinGraph, node: onnx.NodeProto) -> list[str]:
    """Returns the outputs of the later nodes that the float node stands for too."""
    scope, is_conv = graph.scope, node.op_type == "ConvInteger"
    operands, zeros = list(node.input[:2]), [*node.input[2:], "", ""]
    weights: dict[int, np.ndarray] = {}
    scales = []
    for slot, name in enumerate(node.input[:2]):
        if (values := scope.constant(name)) is not None:
            axis = 0 if is_conv else slot - 2
            weights[slot] = values - along(node, graph.stored(node, zeros[slot]), values, axis)
        elif (twin := graph.twins.get(name)) and graph.same(twin.zero, zeros[slot]):
            operands[slot] = twin.name
            scales.append(twin.scale)
        else:
            raise refusal(node, f"{name} does not come from a quantiser with the same zero point")
    if is_conv and 1 not in weights:
        raise refusal(node, "its weights are not constant")

    absorbed, factor = _scaling(scope, node, scales, has_weights=bool(weights))
    if not weights:
        if (factor != 1).any():
            raise refusal(node, "its result is scaled by more than its inputs' scales")
    elif is_conv:
        channels = _per_channel(factor, weights[1])
        if channels is None:
            raise refusal(node, "its scales are not one for each output channel")
        weights[1] = weights[1] * along(node, channels, weights[1], 0)
    else:
        slot = max(weights)
        # A product's columns are those of its right operand, and its rows those of its left.
        fits = factor.shape in ([(factor.size,), (1, factor.size)] if slot else [(factor.size, 1)])
        if factor.ndim > 2 or not (factor.size == 1 or (fits and weights[slot].ndim > 1)):
            raise refusal(node, "its scales are not one for each output channel")
        weights[slot] = weights[slot] * along(node, factor.ravel(), weights[slot], slot - 2)
    for slot, values in weights.items():
        operands[slot] = graph.weight(values, operands[slot])

    if is_conv and (adder := scope.only_reader(absorbed[-1])) and is_op(adder, "Add"):
        term = scope.constant(_other_input(adder, absorbed[-1]))
        if term is not None and (bias := _per_channel(term, weights[1])) is not None:
            operands.append(graph.weight(bias, f"{node.input[1]}_bias"))
            absorbed.append(adder.output[0])
    graph.add("Conv" if is_conv else "MatMul", operands, absorbed[-1], **attributes_of(node))
    return absorbed


def _scaling(
    scope: Scope, node: onnx.NodeProto, scales: list[str], has_weights: bool
) -> tuple[list[str], np.ndarray]:
    """The Cast's and Muls' outputs, and what they multiply by apart from `scales`."""
    cast = scope.only_reader(node.output[0])
    if not (cast and is_op(cast, "Cast") and attributes_of(cast)["to"] == onnx.TensorProto.FLOAT):
        raise refusal(node, "its result does not go to one Cast to float32")
    absorbed, factor, pending = [cast.output[0]], np.ones(()), []
    for scale in scales:
        if (fixed := scope.constant(scale)) is None:
            pending.append(scale)
        else:
            factor = factor / fixed.item()
    lacks_constant = has_weights or len(pending) < len(scales)
    while pending or lacks_constant:
        product = scope.only_reader(absorbed[-1])
        if not (product and is_op(product, "Mul")):
            raise refusal(node, "its result is not multiplied by the scales of its inputs")
        terms = [_other_input(product, absorbed[-1])]
        while terms:
            term = terms.pop()
            if term in pending:
                pending.remove(term)
            elif (values := scope.constant(term)) is not None:
                factor, lacks_constant = factor * values, False
            elif (maker := scope.maker(term)) and is_op(maker, "Mul"):
                terms.extend(maker.input)
            else:
                raise refusal(node, f"its result is multiplied by {term}, which is not its scale")
        absorbed.append(product.output[0])
    return absorbed, factor


def _other_input(node: onnx.NodeProto, name: str) -> str:
    return node.input[1] if node.input[0] == name else node.input[0]


def _per_channel(values: np.ndarray, kernel: np.ndarray) -> np.ndarray | None:
    """A number for each output channel, if that is how `values` broadcast over a Conv's result."""
    shape = (1,) * (kernel.ndim - values.ndim) + values.shape
    if len(shape) != kernel.ndim or values.size != shape[1] or shape[1] not in (1, len(kernel)):
        return None
    return np.broadcast_to(values.ravel(), len(kernel))
