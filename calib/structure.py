"""What a converted model's wiring says about the precision that each part needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx
import onnx_graphsurgeon as gs

from boxforge.graph import op_kinds as kinds
from boxforge.graph.edit import to_graph
from boxforge.graph.query import ancestors, data_tensors, describe
from boxforge.graph_rewrite.layers import geometry_tensors, is_learned
from boxforge.models import declared_shape, fed_inputs
from boxforge.ops import DECODE_NMS

OWN_QUANTISERS = "it lies within the model's own Q/DQ"
_NO_IMAGE = "it works on an input that is no image"
#: The inputs that say where to read or write.
_COORDINATES = {
    **dict.fromkeys(["GridSample", "RoiAlign", "MaxRoiPool"], (1,)),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"], (1,)),
    "DeformConv": (2,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2),
    "OneHot": (0,),
}
#: TensorRT wants their coordinates and their data in one type.
_SAMPLERS = frozenset({"DeformConv", "GridSample", "MaxRoiPool", "RoiAlign"})
_TRIGONOMETRY = frozenset({"Acos", "Asin", "Atan", "Cos", "Sin", "Tan"})
#: What is done with a coordinate once it is known, such as an interpolation's weights.
_POINTWISE = (
    kinds.ARITHMETIC | kinds.MOVING | kinds.COMPARING | kinds.BOUNDING | kinds.CURVED
    | {"Ceil", "Floor", "Mod", "Round", "Sign", "Where"}
)  # fmt: skip


@dataclass(frozen=True)
class Structure:
    """Nodes are named by their outputs. The values are reasons."""

    #: Between the last learned layers and our ops, or after those.
    geometry: frozenset[str]
    #: The other nodes that need FP32.
    fp32: dict[str, str]
    #: The learned layers whose results are too fine for INT8.
    heads: dict[str, str]
    has_quantisers: bool
    #: The inputs beside an image.
    beside_image: tuple[str, ...] = ()


def structure_of(converted: onnx.ModelProto) -> Structure:
    wiring = _Wiring(converted)
    quantisers = [node for node in wiring.graph.nodes if wiring.quantises(node)]
    fp32: dict[str, str] = {}
    for nodes, reason in [*_exact_parts(wiring), *_quantised_parts(wiring, quantisers)]:
        fp32 = dict.fromkeys(_made_by(nodes), reason) | fp32
    geometry = frozenset(geometry_tensors(converted))
    heads = _side_layers(wiring) | _heads(wiring)
    return Structure(geometry, fp32, heads, bool(quantisers), wiring.beside_image)


class _Wiring:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, inputs = to_graph(model), fed_inputs(model)
        self.data = data_tensors(self.graph.nodes, [one.name for one in inputs])
        self.side_inputs = [one.name for one in inputs if len(declared_shape(one)) != 4]
        self.images = [one.name for one in inputs if one.name not in self.side_inputs]
        self.beside_image = tuple(self.side_inputs if self.images else ())

    def quantises(self, node: gs.Node) -> bool:
        return node.op == "QuantizeLinear" and node.inputs[0].name in self.data

    def coordinates_of(self, node: gs.Node) -> list[gs.Tensor]:
        given = (node.inputs[at] for at in _COORDINATES.get(node.op, ()) if at < len(node.inputs))
        return [tensor for tensor in given if tensor.name in self.data]

    def since_the_layers(self, tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
        """The nodes between the last learned layers and `tensors`."""

        def passes(node: gs.Node) -> bool:
            return not (is_learned(node, self.data) or node.op in (DECODE_NMS.name, "Shape"))

        found = ancestors(tensors, passes)
        return [node for node in self.graph.nodes if id(node) in found]

    def derived_from(self, tensors: Collection[str]) -> list[gs.Node]:
        """The pointwise nodes that read nothing else which depends on the input."""
        known, found = set(tensors), []
        for node in self.graph.nodes:
            read = {one.name for one in node.inputs} & self.data
            if node.op in _POINTWISE and read and read <= known:
                found.append(node)
                known.update(_made_by([node]))
        return found


def _exact_parts(wiring: _Wiring) -> Iterator[tuple[list[gs.Node], str]]:
    for node in wiring.graph.nodes:
        if node.op in _SAMPLERS or (node.op == "Resize" and wiring.coordinates_of(node)):
            yield [node], f"{node.op} takes its data in the type of its coordinates"
        if coordinates := wiring.coordinates_of(node):
            feeding = wiring.since_the_layers(coordinates)
            exact = [one for one in feeding if one.op not in _SAMPLERS]
            derived = wiring.derived_from(_made_by(exact))
            yield exact + derived, f"it works on the coordinates of {describe(node)}"
        if node.op in _TRIGONOMETRY and node.inputs[0].name in wiring.data:
            yield wiring.since_the_layers(node.outputs), f"it works on the angle of a {node.op}"
    yield wiring.derived_from(wiring.side_inputs), _NO_IMAGE
    yield wiring.since_the_layers(wiring.graph.outputs), "it follows the last learned layers"


def _quantised_parts(
    wiring: _Wiring, quantisers: list[gs.Node]
) -> Iterator[tuple[list[gs.Node], str]]:
    """A Cast between a layer and its Q/DQ nodes would keep TensorRT from fusing them."""
    readers = [
        reader
        for node in wiring.graph.nodes
        if node.op == "DequantizeLinear" and node.inputs[0].name in wiring.data
        for reader in node.outputs[0].outputs
    ]
    between = wiring.since_the_layers(node.outputs[0] for node in quantisers)
    yield readers + between, OWN_QUANTISERS


def _side_layers(wiring: _Wiring) -> dict[str, str]:
    """They cost next to nothing, and images do not show the range of what they read."""
    nodes = wiring.graph.nodes
    alone = data_tensors(nodes, wiring.beside_image) - data_tensors(nodes, wiring.images)
    layers = (node for node in nodes if node.op in kinds.LEARNED)
    return {name: _NO_IMAGE for name in _made_by(layers) if name in alone}


def _heads(wiring: _Wiring) -> dict[str, str]:
    graph = wiring.graph
    layers = [node for node in graph.nodes if is_learned(node, wiring.data)]
    after = ancestors(
        graph.outputs, lambda node: node.op != "Shape" and not is_learned(node, wiring.data)
    )
    read_after = {one.name for node in graph.nodes if id(node) in after for one in node.inputs}
    read_after.update(one.name for one in graph.outputs)

    features = {one.name for one in graph.outputs}
    for node in reversed(graph.nodes):
        if node.op not in kinds.MEASURING and features.intersection(_made_by([node])):
            steering = {one.name for one in wiring.coordinates_of(node)}
            features.update(one.name for one in node.inputs if one.name not in steering)
    return {
        name: "it is the last layer of a head" if name in read_after else "it predicts coordinates"
        for name in _made_by(layers)
        if name in read_after or name not in features
    }


def _made_by(nodes: Iterable[gs.Node]) -> list[str]:
    return [one.name for node in nodes for one in node.outputs if one.name]
