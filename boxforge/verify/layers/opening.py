"""Opens a model up, so that any tensor can be read or replaced under its FP32 name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

import onnx
from onnx import helper

from boxforge.calib import with_explicit_rounding
from boxforge.calib.typed_graph import FLOAT, HALF, NodeList, from_inputs, tensor_types
from boxforge.graph.extract import rename
from boxforge.graph.op_kinds import CHOOSING
from boxforge.graph.protos import names_read
from boxforge.models import copy_of, fed_inputs
from boxforge.ops import DECODE_NMS

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_TWIN = re.compile(r"(.*)_fp16_*", re.DOTALL)
#: ONNX's opset converter numbers its tensors, so one name may mean two things in two models.
_NUMBERED = re.compile(r"_v_\d+")


def opened(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 copy that rounds as `model` does: a node its result, and again each FP16 reader.

    Only the nodes that `--keep-fp32` could act on have a name, and it is one that selects them.
    """
    model, types = copy_of(model), tensor_types(model)
    graph, written, data = model.graph, NodeList(model.graph), from_inputs(model)
    twins = {
        name: found[1]
        for node in graph.node
        for name in node.output
        if types.get(name) == HALF and (found := _TWIN.fullmatch(name))
        if not (node.op_type == "Cast" and node.input[0] == found[1])
    }
    uses = Counter(n for one in graph.node for n in {one.name, *one.output} if n)
    uses.update(node.op_type for node in graph.node)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            continue
        if node.op_type in ("Cast", "Identity") and twins.get(node.input[0]) == node.output[0]:
            continue
        results = [one for one in node.output if one in data and types.get(one) in (FLOAT, HALF)]
        if not results or node.op_type in ("Cast", QUANTISE, DEQUANTISE):
            node.name = ""
        elif uses[node.name] != 1:
            node.name = twins.get(results[0], results[0])
        written.nodes.append(node)
        for index, twin in enumerate(node.output):
            if twin in twins:
                made = node.output[index] = written.fresh_name(f"{twin}_made")
                graph.value_info.append(helper.make_tensor_value_info(made, HALF, None))
                written.nodes.append(helper.make_node("Cast", [made], [twins[twin]], to=FLOAT))
                written.nodes.append(helper.make_node("Cast", [twins[twin]], [twin], to=HALF))
    labels = {node.name for node in written.nodes}
    written.commit()
    rounded = with_explicit_rounding(model)
    for node in rounded.graph.node:
        node.name = node.name if node.name in labels else ""
    return rounded


def comparable(model: onnx.ModelProto) -> list[str]:
    """In order, the float tensors that follow from the inputs and from no choice of rows.

    After a choice, two rows that swap places would pass for a large error.
    """
    types, data, chosen, names = tensor_types(model), from_inputs(model), set[str](), list[str]()
    for node in model.graph.node:
        chooses = node.op_type in (*CHOOSING, DECODE_NMS.name) and node.output[0] in data
        if chooses or not chosen.isdisjoint(names_read(node)):
            chosen.update(filter(None, node.output))
        else:
            names += [one for one in node.output if one in data and types.get(one) == FLOAT]
    return [name for name in names if not _NUMBERED.fullmatch(name)]


def make_private(model: onnx.ModelProto, shared: Collection[str], prefix: str) -> None:
    """Prefixes every tensor but the inputs. Each of `shared` is then made by an Identity."""
    graph, inputs = model.graph, {one.name for one in fed_inputs(model)}
    names = [one.name for one in graph.initializer] + [n for m in graph.node for n in m.output]
    rename(graph, {n: prefix + n for n in names if n and n not in shared and n not in inputs})
    nodes = []
    for node in graph.node:
        copies = [
            helper.make_node("Identity", [prefix + n], [n]) for n in node.output if n in shared
        ]
        node.output[:] = [prefix + name if name in shared else name for name in node.output]
        nodes += [node, *copies]
    fresh = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(fresh)
