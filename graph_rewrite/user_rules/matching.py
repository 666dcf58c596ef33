"""Asks a rule about one chain, and holds its answer to the op's declaration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from boxforge.errors import InputError
from boxforge.graph.constants import stored
from boxforge.graph.edit import to_proto
from boxforge.graph.io.weights import values_of
from boxforge.graph.query import bodies, outputs_of, reads, upstream
from boxforge.graph_rewrite.user_rules.views import COMMUTATIVE, Chain, ModelView
from boxforge.ops.chains import Decline, Operand, Rule
from boxforge.ops.nodes import function_of, output_infos
from boxforge.ops.schema import LARGEST_SIZE, Op, Shape, Sizes, Slot, Values
from boxforge.ops.user_code import blaming


@dataclass(frozen=True, kw_only=True)
class RuleMatch:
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


def match(model: ModelView, op: Op, rule: Rule, chain: Chain) -> RuleMatch:
    """Raises Decline, with the reason."""
    if reason := next(model.others_reading(chain), None):
        raise Decline(reason)
    first = chain[0]
    try:
        return _match(model, op, rule, chain, None)
    except Decline as declined:
        if first.op not in COMMUTATIVE or any(tensor in model.constants for tensor in first.inputs):
            raise
        try:
            return _match(model, op, rule, chain, first.inputs[-1])
        except Decline:
            raise declined from None


def _match(
    model: ModelView, op: Op, rule: Rule, chain: Chain, start: gs.Tensor | None
) -> RuleMatch:
    seen, through = set[int](), [start, *(node.outputs[0] for node in chain[:-1])]
    views = [model.view(*link, seen.add) for link in zip(chain, through, strict=True)]
    with blaming(op, "rule"):
        answer = rule.fuse(*views)
    if answer is None:
        raise Decline("the rule declines it")
    given, inputs = _parts(op, answer)
    if inputs is None:
        operands = [views[0].input(n) for n in range(len(chain[0].inputs)) if views[0].has(n)]
        inputs = [n for n in operands if model.tensors[n.name] not in model.constants][:1]
    for name in given.keys() - {attribute.name for attribute in op.attributes}:
        raise InputError(
            f"the rule of {op.name} gives {name!r}, which is not one of its attributes"
        )
    last = [tensor.name for tensor in chain[-1].outputs if tensor.name]
    with blaming(op, "declaration"):
        try:
            values = op.check_attributes(given)
            inputs, outputs = _declared(op, values, inputs)
            limits = tuple(_limits_on(op, values, [tensor.shape or () for tensor in inputs]))
        except InputError as error:
            raise Decline(str(error)) from None
    if len(outputs) != len(last):
        raise Decline(f"it gives {len(last)} tensors, and the op {len(outputs)}")
    for info, name in zip(outputs, last, strict=True):
        info.name = name
        dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).name
        if (own := model.operand(name).dtype) not in (None, dtype):
            raise Decline(f"it gives {own}, and the op {dtype}")
    return RuleMatch(
        op=op,
        chain=chain,
        values=values,
        inputs=inputs,
        outputs=outputs,
        function=_function(model, op, inputs, seen, chain),
        limits=limits,
    )


def _parts(op: Op, answer: Any) -> tuple[dict[str, Any], list[Any] | None]:
    values, inputs = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
    are_tensors = inputs is None or (
        isinstance(inputs, (list, tuple))
        and all(isinstance(item, (Operand, np.ndarray, np.generic)) for item in inputs)
    )
    if not isinstance(values, Mapping) or not are_tensors:
        raise InputError(
            f"the rule of {op.name} ({op.declared_in}) must return a dict of attributes, or that "
            "and a list in which each input is `node.input(...)` or a NumPy array"
        )
    is_numpy = np.ndarray, np.generic
    values = {
        key: value.tolist() if isinstance(value, is_numpy) else value
        for key, value in values.items()
    }
    return values, None if inputs is None else list(inputs)


def _declared(
    op: Op, values: dict[str, Any], given: Sequence[Any]
) -> tuple[list[Operand | np.ndarray], list[onnx.ValueInfoProto]]:
    slots = op.input_slots(values)
    if len(slots) != len(given):
        raise InputError(f"the op takes {len(slots)} inputs, and the rule gives {len(given)}")
    inputs = [
        value if isinstance(value, Operand) else _as_declared(value, slot)
        for value, slot in zip(given, slots, strict=True)
    ]
    for tensor, slot in zip(inputs, slots, strict=True):
        if tensor.dtype is None or tensor.shape is None:
            raise InputError(f"the type and rank of its {slot.name} are not known")
    shapes: list[Any] = [tensor.shape for tensor in inputs]
    return inputs, output_infos(op, values, shapes, [tensor.dtype for tensor in inputs])


def _as_declared(value: Any, slot: Slot) -> np.ndarray:
    """NumPy's arithmetic widens types, so a constant takes the declared one where that holds it."""
    array = np.asarray(value)
    if slot.dtype == "float":
        return array.astype(np.float32) if array.dtype == np.float64 else array
    narrowed = array.astype(slot.dtype)
    if narrowed.dtype.kind != "f" and not np.array_equal(narrowed, array):
        raise InputError(f"the values of {slot.name} do not fit {slot.dtype}")
    return narrowed


def _function(
    model: ModelView, op: Op, inputs: Sequence[Operand | np.ndarray], seen: set[int], chain: Chain
) -> onnx.FunctionProto:
    """It holds the nodes that the rule has `seen`, and those that make their constants."""
    prefix, body = f"{op.name}_body_", list[onnx.NodeProto]()
    formal = [f"{prefix}input_{index}" for index in range(len(inputs))]
    names = {n.name: own for n, own in zip(inputs, formal, strict=True) if isinstance(n, Operand)}
    for name in filter(outputs_of(chain).__contains__, names):
        raise Decline(f"the rule passes on {name}, which the chain itself makes")

    def is_inside(node: gs.Node) -> bool:
        return id(node) in seen or node.outputs[0] in model.constants

    outputs = [tensor for tensor in chain[-1].outputs if tensor.name]
    for node in upstream(model.graph, outputs, is_inside, stop=names):
        if bodies(node):
            raise Decline(f"its {node.op} has a subgraph")
        for tensor in (tensor for tensor in reads(node) if tensor.name not in names):
            if not isinstance(tensor, gs.Constant):
                reason = f"it also reads {tensor.name}, which the rule does not pass to the op"
                raise Decline(reason)
            names[tensor.name] = f"{prefix}{len(names)}"
            value = numpy_helper.from_array(values_of(stored(tensor)))
            body.append(helper.make_node("Constant", [], [names[tensor.name]], value=value))
        proto = to_proto(node)
        for name in filter(None, proto.output):
            names[name] = f"{prefix}{len(names)}"
        read, made = ([names.get(n, "") for n in side] for side in (proto.input, proto.output))
        body.append(helper.make_node(node.op, read, made))
        body[-1].attribute.extend(proto.attribute)
        for attribute in body[-1].attribute:
            if attribute.HasField("t"):
                attribute.t.ClearField("name")
    return function_of(op, formal, [names[tensor.name] for tensor in outputs], body, model.opset)


def _limits_on(op: Op, values: Values, shapes: Sequence[Shape]) -> Iterator[str]:
    """What the op asks of the dynamic sizes. Raises Decline if one would become a number."""
    sizes = _bound(op, values, shapes)
    for name, (low, high) in op.size_ranges(values).items():
        if isinstance(size := sizes.bound.get(name), int):
            continue
        if low == high:
            sizes.bound[name] = low
        elif low > 1 or high < LARGEST_SIZE:
            label = f"{size} (its {name})" if _is_named(size) and size != name else name
            span = f"at least {low}" if high == LARGEST_SIZE else f"from {low} to {high}"
            yield f"{label} must be {span}"
    for slot, shape in zip(op.input_slots(values), shapes, strict=True):
        for axis, (wanted, size) in enumerate(zip(sizes.shape_of(slot), shape, strict=True)):
            if isinstance(wanted, int) and not isinstance(size, int):
                label = f" ({size})" if _is_named(size) else ""
                raise Decline(
                    f"axis {axis} of its {slot.name} is dynamic{label}, and the op would fix it "
                    f"at {wanted}"
                )
            if _is_named(wanted) and _is_named(size) and wanted != size:
                yield f"{size} must equal {wanted}"
    if op.check_shapes and not all(isinstance(size, int) for shape in shapes for size in shape):
        yield "the sizes must pass its check_shapes"


def is_in_range(op: Op, values: Values, shapes: Sequence[Shape]) -> bool:
    bound = _bound(op, values, shapes).bound
    return all(
        not isinstance(size := bound.get(name), int) or low <= size <= high
        for name, (low, high) in op.size_ranges(values).items()
    )


def _bound(op: Op, values: Values, shapes: Sequence[Shape]) -> Sizes:
    sizes = Sizes()
    for slot, shape in zip(op.input_slots(values), shapes, strict=True):
        sizes.bind(slot, shape)
    return sizes


def _is_named(size: int | str | None) -> bool:
    """By the model's author, rather than by ONNX's inference."""
    return isinstance(size, str) and "unk__" not in size
