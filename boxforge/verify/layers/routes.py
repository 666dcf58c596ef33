"""The nodes by which one model gets from the tensors that both have to the next such tensor."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx

from boxforge.calib.typed_graph import HALF
from boxforge.graph.protos import names_read
from boxforge.models import fed_inputs
from boxforge.verify.layers.opening import QUANTISE


@dataclass(frozen=True)
class Route:
    nodes: tuple[onnx.NodeProto, ...]
    constants: Mapping[str, onnx.TensorProto]
    #: Shared tensors and inputs.
    reads: tuple[str, ...]

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]

    @property
    def operations(self) -> list[onnx.NodeProto]:
        """Without the casts and quantisers around them."""
        return [node for node in self.nodes if node.name]

    @property
    def precision(self) -> str:
        if any(node.op_type == QUANTISE for node in self.nodes):
            return "int8"
        return "fp16" if any(map(rounds_to_half, self.nodes)) else "fp32"


def rounds_to_half(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(a.name == "to" and a.i == HALF for a in node.attribute)


class Router:
    def __init__(self, model: onnx.ModelProto, shared: Collection[str]) -> None:
        self._nodes = list(model.graph.node)
        self._makers = {name: at for at, node in enumerate(self._nodes) for name in node.output}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._ends = {*shared, *(one.name for one in fed_inputs(model))}

    def route_to(self, tensor: str) -> Route:
        found, waiting, read = set[int](), [self._makers[tensor]], dict[str, None]()
        while waiting:
            if (index := waiting.pop()) not in found:
                found.add(index)
                names = list(names_read(self._nodes[index]))
                read.update(dict.fromkeys(names))
                waiting += [
                    self._makers[n] for n in names if n in self._makers and n not in self._ends
                ]
        return Route(
            tuple(self._nodes[index] for index in sorted(found)),
            {name: self._constants[name] for name in read if name in self._constants},
            tuple(name for name in read if name in self._ends),
        )
