"""Opens the two kinds of If that exporters put into an NMS, so that their nodes can be examined."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from boxforge.graph.constants import LITERAL, Constants
from boxforge.graph.edit import (
    Names,
    import_nodes,
    replace_nodes,
    replace_tensor,
    to_graph,
    to_model,
)
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nodes import standard_opset

#: From this one on, Slice takes its end as a tensor.
_SLICE_OPSET = 10
_OTHER = {"then_branch": "else_branch", "else_branch": "then_branch"}


def inline_conditionals(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model that gives the same results or fails, never other ones."""
    while standard_opset(model) >= _SLICE_OPSET and any(
        node.op_type == "If" for node in model.graph.node
    ):
        graph = to_graph(model)
        constants, prefix = Constants(graph, model, LITERAL), Names(graph).prefix("branch")
        live = {id(node): _live_branch(node, constants) for node in graph.nodes if node.op == "If"}
        if not any(live.values()):
            break
        for index, node in enumerate(list(graph.nodes)):
            if branch := live.get(id(node)):
                can_be_empty = _is_empty(node.attrs[_OTHER[branch]], constants)
                nodes = _inlined(node, branch, can_be_empty, model, f"{prefix}{index}_")
                replace_nodes(graph, [node], nodes)
        model = to_model(graph, model)
    return model


def _live_branch(node: gs.Node, constants: Constants) -> str | None:
    """The branch that is not an empty result, or the one that drops an axis of size 1."""
    for live, other in _OTHER.items():
        squeezes = _operators(node.attrs[live]) == {"Squeeze"} and not _operators(node.attrs[other])
        if squeezes or _is_empty(node.attrs[other], constants):
            return live
    return None


def _operators(branch: gs.Graph) -> set[str]:
    return {node.op for node in branch.nodes}.difference(LITERAL)


def _is_empty(branch: gs.Graph, constants: Constants) -> bool:
    results = map(constants.value, branch.outputs)
    return all(result is not None and result.shape[:1] == (0,) for result in results)


def _inlined(
    node: gs.Node, live: str, can_be_empty: bool, model: onnx.ModelProto, prefix: str
) -> list[gs.Node]:
    branch, outer_weights = node.attrs[live], {weight.name for weight in model.graph.initializer}
    nodes = []
    for name, weight in branch.tensors().items():
        if isinstance(weight, gs.Constant) and name not in outer_weights:
            replace_tensor(weight, made := gs.Variable(name))
            nodes.append(gs.Node("Constant", attrs={"value": weight}, outputs=[made]))
    nodes += branch.nodes
    for inner in nodes:
        inner.name = prefix + inner.name if inner.name else ""
    results = [f"{prefix}inner_{result.name}" for result in branch.outputs]
    for tensor in (made for inner in nodes for made in inner.outputs if made.name):
        # What the branch declared need not hold where it would not have run.
        tensor.name, tensor.dtype, tensor.shape = f"{prefix}inner_{tensor.name}", None, None

    g = Builder(standard_opset(model), prefix)
    for result, output in zip(results, node.outputs, strict=True):
        value, condition = Value(g, result), Value(g, node.inputs[0].name)
        if can_be_empty:
            taken = condition if live == "then_branch" else ~condition
            value = g.op("Slice", value, [0], taken.cast(np.int64).reshape(1) * (1 << 62), [0])
        g.nodes.append(helper.make_node("Identity", [value.name], [output.name]))
    return nodes + import_nodes(gs.Graph([*nodes, node]), g.nodes)
