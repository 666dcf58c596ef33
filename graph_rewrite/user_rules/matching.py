"""Asks a rule about one chain, and holds its answer to the op's declaration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.errors import InputError
from boxforge.graph.io.weights import values_of
from boxforge.graph_rewrite.normalise.editing import reads, subgraphs
from boxforge.graph_rewrite.user_rules.dynamic_sizes import limits_on
from boxforge.graph_rewrite.user_rules.graph import COMMUTATIVE, Chain, Graph
from boxforge.ops.chains import Decline, Operand, Rule
from boxforge.ops.nodes import function_of, output_infos
from boxforge.ops.schema import Op, Slot
from boxforge.ops.user_code import blaming


@dataclass(frozen=True)
class Match:
    op: Op
    chain: Chain
    values: dict[str, Any]
    #: Tensors of the model, or new constants.
    inputs: list[Operand | np.ndarray]
    outputs: list[onnx.ValueInfoProto]
    #: The chain with its constants, under names that equal chains share.
    function: onnx.FunctionProto
    #: What the op asks of the dynamic sizes, which the chain did not.
    limits: tuple[str, ...] = ()


def match(graph: Graph, op: Op, rule: Rule, chain: Chain) -> Match:
    """Raises Decline, with the reason."""
    if reason := next(graph.others_reading(chain), None):
        raise Decline(reason)
    first = graph.nodes[chain[0]]
    try:
        return _match(graph, op, rule, chain, None)
    except Decline as declined:
        if first.op_type not in COMMUTATIVE or not graph.constants.isdisjoint(first.input):
            raise
        try:
            return _match(graph, op, rule, chain, first.input[-1])
        except Decline:
            raise declined from None


def _match(graph: Graph, op: Op, rule: Rule, chain: Chain, start: str | None) -> Match:
    seen = set[int]()
    through = [start, *(graph.nodes[position].output[0] for position in chain)]
    views = [graph.view(one, name, seen.add) for one, name in zip(chain, through, strict=False)]
    with blaming(op, "rule"):
        answer = rule.fuse(*views)
    if answer is None:
        raise Decline("the rule declines it")
    given, inputs = _parts(op, answer)
    if inputs is None:
        operands = [
            views[0].input(n) for n in range(len(graph.nodes[chain[0]].input)) if views[0].has(n)
        ]
        inputs = [one for one in operands if one.name not in graph.constants][:1]
    for name in given.keys() - {one.name for one in op.attributes}:
        raise InputError(
            f"the rule of {op.name} gives {name!r}, which is not one of its attributes"
        )
    last = [name for name in graph.nodes[chain[-1]].output if name]
    with blaming(op, "declaration"):
        try:
            values = op.check_attributes(given)
            inputs, outputs = _declared(op, values, inputs)
            limits = tuple(limits_on(op, values, [one.shape or () for one in inputs]))
        except InputError as error:
            raise Decline(str(error)) from None
    if len(outputs) != len(last):
        raise Decline(f"it gives {len(last)} tensors, and the op {len(outputs)}")
    for info, name in zip(outputs, last, strict=True):
        info.name = name
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).name
        if (own := graph.operand(name).dtype) not in (None, dtype):
            raise Decline(f"it gives {own}, and the op {dtype}")
    function = _function(graph, op, inputs, last, seen, chain)
    return Match(op, chain, values, inputs, outputs, function, limits)


def _parts(op: Op, answer: Any) -> tuple[dict[str, Any], list[Any] | None]:
    values, inputs = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
    are_tensors = inputs is None or (
        isinstance(inputs, (list, tuple))
        and all(isinstance(one, (Operand, np.ndarray, np.generic)) for one in inputs)
    )
    if not isinstance(values, Mapping) or not are_tensors:
        raise InputError(
            f"the rule of {op.name} ({op.declared_in}) must return a dict of attributes, or that "
            "and a list in which each input is `node.input(...)` or a NumPy array"
        )
    is_numpy = np.ndarray, np.generic
    values = {
        key: one.tolist() if isinstance(one, is_numpy) else one for key, one in values.items()
    }
    return values, None if inputs is None else list(inputs)


def _declared(
    op: Op, values: dict[str, Any], given: Sequence[Any]
) -> tuple[list[Operand | np.ndarray], list[onnx.ValueInfoProto]]:
    slots = op.input_slots(values)
    if len(slots) != len(given):
        raise InputError(f"the op takes {len(slots)} inputs, and the rule gives {len(given)}")
    inputs = [
        n if isinstance(n, Operand) else _stored(n, s) for n, s in zip(given, slots, strict=True)
    ]
    for one, slot in zip(inputs, slots, strict=True):
        if one.dtype is None or one.shape is None:
            raise InputError(f"the type and rank of its {slot.name} are not known")
    shapes: list[Any] = [one.shape for one in inputs]
    return inputs, output_infos(op, values, shapes, [one.dtype for one in inputs])


def _stored(value: Any, slot: Slot) -> np.ndarray:
    """NumPy's arithmetic widens types, so a constant takes the declared one where that holds it."""
    array = np.asarray(value)
    if slot.dtype == "float":
        return array.astype(np.float32) if array.dtype == np.float64 else array
    narrowed = array.astype(slot.dtype)
    if narrowed.dtype.kind != "f" and not np.array_equal(narrowed, array):
        raise InputError(f"the values of {slot.name} do not fit {slot.dtype}")
    return narrowed


def _function(
    graph: Graph,
    op: Op,
    inputs: Sequence[Operand | np.ndarray],
    outputs: Sequence[str],
    seen: set[int],
    chain: Chain,
) -> onnx.FunctionProto:
    prefix = f"{op.name}_body_"
    formal = [f"{prefix}input_{index}" for index in range(len(inputs))]
    names = {n.name: own for n, own in zip(inputs, formal, strict=True) if isinstance(n, Operand)}
    for name in (one for one in names if graph.makers.get(one) in chain):
        raise Decline(f"the rule passes on {name}, which the chain itself makes")

    def stop(name: str) -> bool:
        return name in names or (name not in graph.constants and graph.makers.get(name) not in seen)

    nodes, body = graph.upstream(outputs, stop), list[onnx.NodeProto]()
    for node in nodes:
        if any(subgraphs(node)):
            raise Decline(f"its {node.op_type} has a subgraph")
        for name in (one for one in reads(node) if one not in names):
            if name not in graph.stored:
                raise Decline(f"it also reads {name}, which the rule does not pass to the op")
            names[name] = f"{prefix}{len(names)}"
            value = numpy_helper.from_array(values_of(graph.stored[name]))
            body.append(helper.make_node("Constant", [], [names[name]], value=value))
        for name in filter(None, node.output):
            names[name] = f"{prefix}{len(names)}"
        read, made = ([names.get(name, "") for name in side] for side in (node.input, node.output))
        body.append(helper.make_node(node.op_type, read, made))
        body[-1].attribute.extend(node.attribute)
        for attribute in (one for one in body[-1].attribute if one.HasField("t")):
            attribute.t.ClearField("name")
    return function_of(op, formal, [names[name] for name in outputs], body, graph.opset)
