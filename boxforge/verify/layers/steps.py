"""Two models as one list of steps, each of which either model can take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from boxforge.graph.extract import needed_nodes, unused_prefix
from boxforge.models import open_session, run_on
from boxforge.ops import DECODE_NMS, USER_DOMAIN
from boxforge.ops.inference import nested
from boxforge.ops.nodes import OVERLOAD_IR_VERSION, standard_opset, with_min_opset
from boxforge.verify.layers.opening import comparable, make_private, opened
from boxforge.verify.layers.routes import Route, Router

Arrays = Mapping[str, np.ndarray]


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
    def node(self) -> onnx.NodeProto:
        """The one to name it by."""
        named = self.converted.operations or self.reference.operations
        real = [node for node in named if node.op_type != "Identity"] or named
        return real[-1] if real else onnx.NodeProto(name=self.name, op_type="Cast")


class Steps:
    def __init__(self, reference: onnx.ModelProto, converted: onnx.ModelProto) -> None:
        opset = max(standard_opset(reference), standard_opset(converted))
        models = [opened(with_min_opset(one, opset)) for one in (reference, converted)]
        _keep_functions_apart(models[1])
        known = set(comparable(models[0]))
        shared = dict.fromkeys(name for name in comparable(models[1]) if name in known)
        shared.update(dict.fromkeys(_pair_the_maps(models[0], models[1], shared)))
        for model, stem in zip(models, ("reference/", "converted/"), strict=True):
            make_private(model, shared, unused_prefix(model.graph, stem))
        routers = [Router(model, shared) for model in models]
        steps = {name: Step(name, *(one.route_to(name) for one in routers)) for name in shared}
        links = [helper.make_node("Step", one.reads, [one.name]) for one in steps.values()]
        #: In the order of the graph.
        self.by_name = {one.output[0]: steps[one.output[0]] for one in needed_nodes(links, steps)}
        opsets = {one.domain: one for model in models for one in model.opset_import}
        functions = {(f.domain, f.name, f.overload): f for one in models for f in one.functions}
        self._opsets, self._functions = list(opsets.values()), list(functions.values())
        self._ir_version = max(model.ir_version for model in models)

    def routes(self, wanted: Iterable[str], given: Arrays, mended: Collection[str]) -> list[Route]:
        """The converted model's way to `wanted`, but the reference's for the steps in `mended`."""
        needed, routes = {name for name in wanted if name not in given}, []
        for step in reversed(self.by_name.values()):
            if step.name in needed:
                routes.append(step.reference if step.name in mended else step.converted)
                needed.update(name for name in routes[-1].reads if name not in given)
        return routes[::-1]

    def run(self, routes: Sequence[Route], wanted: Collection[str], given: Arrays) -> Arrays:
        missing = [name for name in wanted if name not in given]
        made = self.compiled(routes, missing, given)(given) if missing else {}
        return {name: made[name] if name in made else given[name] for name in wanted}

    def compiled(
        self, routes: Sequence[Route], wanted: Iterable[str], like: Arrays
    ) -> Callable[[Arrays], Arrays]:
        nodes = {tuple(node.output): node for route in routes for node in route.nodes}
        constants = {name: one for route in routes for name, one in route.constants.items()}
        reads = {name for route in routes for name in route.reads}
        model = onnx.ModelProto(ir_version=self._ir_version, opset_import=self._opsets)
        graph = model.graph
        graph.name = "steps"
        graph.node.extend(nodes.values())
        for node in graph.node:
            node.name = ""  # Both models may use one name.
        graph.initializer.extend(constants.values())
        graph.input.extend(
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(like[n].dtype), None)
            for n in sorted(reads.difference(route.output for route in routes))
        )
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        if any(one.domain or any(a.HasField("g") for a in one.attribute) for one in graph.node):
            model.functions.extend(self._functions)
        session = open_session(model, optimise=False, fuse_quantisers=False)
        # A result that was not copied would keep all of its session's memory alive.
        return lambda given: {name: one.copy() for name, one in run_on(session, given).items()}


def _keep_functions_apart(converted: onnx.ModelProto) -> None:
    """The original may have another function for a user's op."""
    named: list[onnx.FunctionProto | onnx.NodeProto] = [*converted.functions]
    named.extend(nested(converted.graph.node))
    for one in named:
        if one.domain == USER_DOMAIN:
            one.overload += "_converted"
            converted.ir_version = max(converted.ir_version, OVERLOAD_IR_VERSION)


def _pair_the_maps(
    reference: onnx.ModelProto, converted: onnx.ModelProto, shared: Collection[str]
) -> list[str]:
    """The decode op takes a layer's result as it is, so a node between the two is one too many."""
    router, paired = Router(converted, shared), []
    computed = set(comparable(converted)).difference(shared)
    ops = [node for node in converted.graph.node if node.op_type == DECODE_NMS.name]
    for name in dict.fromkeys(name for op in ops for name in op.input if name in computed):
        route = router.route_to(name)
        is_joined = all(node.op_type == "Concat" for node in route.operations)
        if not is_joined and len(route.reads) == 1 and route.reads[0] in shared:
            reference.graph.node.append(helper.make_node("Identity", route.reads, [name]))
            paired.append(name)
    return paired
