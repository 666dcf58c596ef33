"""Two models as one list of steps, each of which either model can take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_graphsurgeon as gs

from boxforge._util.types import Arrays
from boxforge.graph import protos
from boxforge.graph.edit import submodel, to_graph
from boxforge.graph.extract import needed_nodes
from boxforge.graph.inference import HALF, tensor_types
from boxforge.graph.query import bodies, reads
from boxforge.models import open_session, run_on
from boxforge.ops import DECODE_NMS, USER_DOMAIN
from boxforge.ops.nodes import OVERLOAD_IR_VERSION, standard_opset, with_min_opset
from boxforge.verify.layers.instrumenting import QUANTISE, comparable, instrumented, make_private


@dataclass(frozen=True, eq=False)
class Route:
    """The nodes by which one model gets from the tensors that both have to the next such tensor."""

    nodes: tuple[gs.Node, ...]
    #: Shared tensors and inputs.
    reads: tuple[str, ...]

    @property
    def output(self) -> str:
        return self.nodes[-1].outputs[0].name

    @property
    def operations(self) -> list[gs.Node]:
        """Without the casts and quantisers around them."""
        return [node for node in self.nodes if node.name]

    @property
    def precision(self) -> str:
        if any(node.op == QUANTISE for node in self.nodes):
            return "int8"
        halves = (node.op == "Cast" and node.attrs["to"] == HALF for node in self.nodes)
        return "fp16" if any(halves) else "fp32"


@dataclass(frozen=True, eq=False)
class Step:
    """It makes the tensor `name`. A folded block is one step, and so is a layer with its Q/DQ."""

    name: str
    reference: Route
    converted: Route

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.converted.reads, *self.reference.reads)))

    @property
    def rounds(self) -> bool:
        return (self.converted.precision, self.reference.precision) != ("fp32", "fp32")

    @property
    def node(self) -> gs.Node:
        """The one to name it by."""
        named = self.converted.operations or self.reference.operations
        real = [node for node in named if node.op != "Identity"] or named
        return real[-1] if real else gs.Node("Cast", self.name)


class Steps:
    def __init__(self, reference: onnx.ModelProto, converted: onnx.ModelProto) -> None:
        opset = max(standard_opset(reference), standard_opset(converted))
        models = [instrumented(with_min_opset(model, opset)) for model in (reference, converted)]
        _keep_functions_apart(models[1])
        graphs = [to_graph(model) for model in models]
        known, computed = map(comparable, graphs, map(tensor_types, models))
        shared = dict.fromkeys(filter(set(known).__contains__, computed))
        shared |= dict.fromkeys(_pair_the_maps(graphs[0], graphs[1], shared, computed))
        for graph, stem in zip(graphs, ("reference/", "converted/"), strict=True):
            make_private(graph, shared, stem)
        routes = [_routes_to(graph, shared, shared) for graph in graphs]
        steps = {name: Step(name, routes[0][name], routes[1][name]) for name in shared}
        links = [onnx.NodeProto(input=step.reads, output=[name]) for name, step in steps.items()]
        order = (link.output[0] for link in needed_nodes(links, steps))
        #: In the order of the graph.
        self.by_name = {name: steps[name] for name in order}
        opsets = {entry.domain: entry for model in models for entry in model.opset_import}
        functions = {(f.domain, f.name, f.overload): f for model in models for f in model.functions}
        self._functions = list(functions.values())
        self._like = onnx.ModelProto(
            ir_version=max(model.ir_version for model in models), opset_import=opsets.values()
        )

    def routes(self, wanted: Iterable[str], given: Arrays, patched: Collection[str]) -> list[Route]:
        """The converted model's way to `wanted`, but the reference's for the steps in `patched`."""
        needed, routes = {name for name in wanted if name not in given}, []
        for step in reversed(self.by_name.values()):
            if step.name in needed:
                routes.append(step.reference if step.name in patched else step.converted)
                needed.update(name for name in routes[-1].reads if name not in given)
        return routes[::-1]

    def run(self, routes: Sequence[Route], wanted: Collection[str], given: Arrays) -> Arrays:
        missing = [name for name in wanted if name not in given]
        made = self.compiled(routes, missing, given)(given) if missing else {}
        return {name: made[name] if name in made else given[name] for name in wanted}

    def compiled(
        self, routes: Sequence[Route], wanted: Iterable[str], like: Arrays
    ) -> Callable[[Arrays], Arrays]:
        nodes = {id(node): node for route in routes for node in route.nodes}.values()
        fed = {name for route in routes for name in route.reads}
        fed.difference_update(route.output for route in routes)
        inputs = [gs.Variable(name, like[name].dtype) for name in sorted(fed)]
        model = submodel(nodes, inputs, [gs.Variable(name) for name in wanted], self._like)
        del model.graph.value_info[:]  # An altered node may give another shape.
        for proto in model.graph.node:
            proto.name = ""  # Both models may use one name.
        if any(node.domain or bodies(node) for node in nodes):
            model.functions.extend(self._functions)
        session = open_session(model, optimise=False, fuse_quantisers=False)
        # A result that was not copied would keep all of its session's memory alive.
        return lambda given: {name: array.copy() for name, array in run_on(session, given).items()}


def _routes_to(graph: gs.Graph, names: Iterable[str], shared: Collection[str]) -> dict[str, Route]:
    tensors, ends = graph.tensors(), {*shared, *(tensor.name for tensor in graph.inputs)}

    def route_to(name: str) -> Route:
        found, waiting, read = {}, list(tensors[name].inputs), []
        while waiting:
            if (node := waiting.pop()).id not in found:
                found[node.id], inputs = node, reads(node)
                read += [tensor.name for tensor in inputs if tensor.name in ends]
                inner = (tensor for tensor in inputs if tensor.name not in ends)
                waiting += [maker for tensor in inner for maker in tensor.inputs]
        return Route(tuple(found[at] for at in sorted(found)), tuple(dict.fromkeys(read)))

    with graph.node_ids():
        return {name: route_to(name) for name in names}


def _keep_functions_apart(converted: onnx.ModelProto) -> None:
    """The original may have another function for a user's op."""
    named: list[onnx.FunctionProto | onnx.NodeProto] = [*converted.functions]
    for function_or_call in (*named, *protos.walk(converted.graph.node)):
        if function_or_call.domain == USER_DOMAIN:
            function_or_call.overload += "_converted"
            converted.ir_version = max(converted.ir_version, OVERLOAD_IR_VERSION)


def _pair_the_maps(
    reference: gs.Graph, converted: gs.Graph, shared: Collection[str], computed: Collection[str]
) -> list[str]:
    """The decode op takes a layer's result as it is, so a node between the two is one too many."""
    maps = [n.name for node in converted.nodes if node.op == DECODE_NMS.name for n in node.inputs]
    unpaired = [name for name in maps if name in computed and name not in shared]
    tensors, paired = reference.tensors(), []
    for name, route in _routes_to(converted, unpaired, shared).items():
        is_joined = all(node.op == "Concat" for node in route.operations)
        if not is_joined and len(route.reads) == 1 and route.reads[0] in shared:
            source, copy = tensors[route.reads[0]], gs.Variable(name)
            reference.nodes.append(gs.Node("Identity", inputs=[source], outputs=[copy]))
            paired.append(name)
    return paired
