"""A graph being written anew, in which each quantised tensor has a float twin."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from boxforge.errors import InputError
from boxforge.graph.io.weights import weight_for
from boxforge.graph_rewrite.normalise import editing


def refusal(node: onnx.NodeProto, reason: str) -> InputError:
    return InputError(f"cannot dequantise {editing.label(node)}: {reason}")


@dataclass(frozen=True)
class Twin:
    """The names of a float tensor, and of the scale and zero point that it was stored with."""

    name: str
    scale: str
    zero: str


class TwinGraph:
    def __init__(
        self, graph: onnx.GraphProto, opset: int, names: editing.Names, outer: TwinGraph | None
    ) -> None:
        self.scope: editing.Scope = editing.Scope(graph, opset, outer.scope if outer else None)
        self.twins: dict[str, Twin] = dict(outer.twins) if outer else {}
        self.nodes: list[onnx.NodeProto] = []
        self.names, self._graph = names, graph

    def add(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        name = self.names.fresh(f"{output}_{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def derive(self, op_type: str, inputs: list[str], stem: str, **attributes: Any) -> str:
        return self.add(op_type, inputs, self.names.fresh(f"{stem}_float"), **attributes)

    def weight(self, values: Any, stem: str) -> str:
        name = self.names.fresh(f"{stem}_float")
        self._graph.initializer.append(weight_for(self._graph, np.asarray(values, "f4"), name))
        return name

    def stored(self, node: onnx.NodeProto, name: str) -> np.ndarray:
        """A parameter that must be a constant. One that is left out is zero."""
        values = self.scope.constant(name) if name else np.zeros((), np.uint8)
        if values is None:
            raise refusal(node, f"its input {name} is not a constant")
        return values

    def same(self, first: str, second: str) -> bool:
        if first == second:
            return True
        one, other = (self.scope.constant(name) if name else 0 for name in (first, second))
        return one is not None and other is not None and bool(np.all(one == other))

    def real(self, node: onnx.NodeProto, name: str, scale: str, zero: str, axis: int = -1) -> str:
        """The float tensor that `node` reads `name` as. Several scales run along `axis`."""
        if twin := self.twins.get(name):
            if not (self.same(twin.scale, scale) and self.same(twin.zero, zero)):
                raise refusal(node, f"it reads {name} with another scale than it was written with")
            return twin.name
        scales, zeros = self.stored(node, scale), self.stored(node, zero)
        if (values := self.scope.constant(name)) is not None:
            steps = values.astype(np.float64) - along(node, zeros, values, axis)
            return self.weight(steps * along(node, scales, values, axis), name)
        if scales.size != 1:
            raise refusal(node, f"{name} is computed, and has more than one scale")
        steps_name = self.derive("Cast", [name], name, to=TensorProto.FLOAT)
        steps_name = self.derive("Sub", [steps_name, self.weight(zeros.item(), zero)], name)
        return self.derive("Mul", [steps_name, self.weight(scales.item(), scale)], name)

    def saturate(self, node: onnx.NodeProto, source: str, scale: str, zero: str) -> None:
        """Makes `source`, held to the quantiser's range, the twin of the node's output.

        Quantisers drop a Relu or Clip and leave its work to that range. Nothing in the file says
        where they did, so every range is kept.
        """
        scales, zeros = self.stored(node, scale), self.stored(node, zero)
        if scales.size != 1 or scales.dtype != np.float32 or zeros.dtype.kind not in "iu":
            raise refusal(node, "its output is not integers with one float32 scale")
        if not zero and (node.op_type != "QuantizeLinear" or _sets_output_type(node)):
            raise refusal(node, "its output has no zero point to tell its range by")
        limits, output = np.iinfo(zeros.dtype), node.output[0]
        low, high = ((end - zeros.item()) * scales.item() for end in (limits.min, limits.max))
        if self.scope.opset < 11:
            name = self.derive("Clip", [source], output, min=low, max=high)
        else:
            ends = [self.weight(low, f"{output}_low"), self.weight(high, f"{output}_high")]
            name = self.derive("Clip", [source, *ends], output)
        self.pair(output, Twin(name, scale, zero))

    def pair(self, quantised: str, twin: Twin) -> None:
        self.twins[quantised] = twin
        # Pruned later, unless the graph returns the integers themselves.
        self.add("QuantizeLinear", [twin.name, twin.scale, twin.zero], quantised)


def _sets_output_type(node: onnx.NodeProto) -> bool:
    return editing.attributes_of(node).get("output_dtype", 0) not in (0, TensorProto.UINT8)


def along(node: onnx.NodeProto, numbers: np.ndarray, tensor: np.ndarray, axis: int) -> np.ndarray:
    """One number, or one for each slice of `tensor` along `axis`, shaped to broadcast."""
    numbers = numbers.astype(np.float64)
    if numbers.size == 1:
        return numbers.reshape(())
    if not -tensor.ndim <= axis < tensor.ndim or numbers.shape != (tensor.shape[axis],):
        shapes = f"{list(numbers.shape)} do not fit weights of shape {list(tensor.shape)}"
        raise refusal(node, f"its scales or zero points of shape {shapes}")
    return numbers.reshape(-1, *[1] * (tensor.ndim - 1 - axis % tensor.ndim))
