"""Opens the two kinds of If that exporters put into an NMS, so that their nodes can be examined."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from boxforge.graph.extract import rename, unused_prefix
from boxforge.models import copy_of
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nodes import standard_opset

#: From this one on, Slice takes its end as a tensor.
_SLICE_OPSET = 10


def inline_conditionals(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model that gives the same results or fails, never other ones."""
    while standard_opset(model) >= _SLICE_OPSET and any(map(_live_branch, model.graph.node)):
        model, nodes = copy_of(model), list[onnx.NodeProto]()
        prefix = unused_prefix(model.graph, "branch")
        for index, node in enumerate(model.graph.node):
            nodes += _opened(node, model, f"{prefix}{index}_") if _live_branch(node) else [node]
        fresh = onnx.GraphProto(node=nodes)
        model.graph.ClearField("node")
        model.graph.MergeFrom(fresh)
    return model


def _branches(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute}


def _live_branch(node: onnx.NodeProto) -> str | None:
    """The branch that is not an empty result, or the one that drops an axis of size 1."""
    if node.op_type != "If":
        return None
    branches = _branches(node)
    for live, other in [("then_branch", "else_branch"), ("else_branch", "then_branch")]:
        squeezes = _operators(branches[live]) == {"Squeeze"} and not _operators(branches[other])
        if squeezes or _is_empty(branches[other]):
            return live
    return None


def _operators(branch: onnx.GraphProto) -> set[str]:
    return {node.op_type for node in branch.node} - {"Constant", "Identity"}


def _is_empty(branch: onnx.GraphProto) -> bool:
    constants = {tensor.name: tensor for tensor in branch.initializer}
    for node in branch.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return all(
        one.name in constants and constants[one.name].dims[:1] == [0] for one in branch.output
    )


def _opened(node: onnx.NodeProto, model: onnx.ModelProto, prefix: str) -> list[onnx.NodeProto]:
    branches, live = _branches(node), str(_live_branch(node))
    branch = branches.pop(live)
    made = [one.name for one in branch.initializer] + [n for one in branch.node for n in one.output]
    rename(branch, {name: f"{prefix}inner_{name}" for name in made if name})
    g = Builder(standard_opset(model), prefix)
    g.nodes += [
        helper.make_node("Constant", [], [one.name], value=one) for one in branch.initializer
    ]
    for inner in branch.node:
        inner.name = prefix + inner.name if inner.name else ""
        g.nodes.append(inner)
    can_be_empty = _is_empty(*branches.values())
    for result, name in zip(branch.output, node.output, strict=True):
        value = Value(g, result.name)
        if can_be_empty:
            taken = Value(g, node.input[0]) if live == "then_branch" else ~Value(g, node.input[0])
            value = g.op("Slice", value, [0], taken.cast(np.int64).reshape(1) * (1 << 62), [0])
        g.nodes.append(helper.make_node("Identity", [value.name], [name]))
    return g.nodes
