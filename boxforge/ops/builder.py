"""Writes standard ONNX nodes as arithmetic, for any opset from 13."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def _operator(op_type: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(value: Value, other: Any) -> Value:
        operands = (other, value) if reflected else (value, other)
        return value.builder.op(op_type, *operands)

    return apply


def _tensor_type(dtype: type | str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    name: str

    __array_ufunc__ = None  # So that `array + value` comes here, not to NumPy.
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __gt__, __lt__ = _operator("Greater"), _operator("Less")
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def cast(self, dtype: type | str) -> Value:
        return self.builder.op("Cast", self, to=_tensor_type(dtype))

    def reshape(self, *shape: int) -> Value:
        return self.builder.op("Reshape", self, shape)

    def unsqueeze(self, axis: int) -> Value:
        return self.builder.op("Unsqueeze", self, [axis])

    def pick(self, index: Any, axis: int) -> Value:
        return self.builder.op("Gather", self, index, axis=axis)

    def sum(self, axis: int) -> Value:
        return self.builder.op("ReduceSum", self, [axis], keepdims=0)

    def max(self, *axes: int) -> Value:
        if self.builder.opset >= 18:
            return self.builder.op("ReduceMax", self, axes, keepdims=0)
        return self.builder.op("ReduceMax", self, axes=axes, keepdims=0)


class Builder:
    """Collects nodes. Python floats become float32 constants, and ints int64."""

    def __init__(self, opset: int, prefix: str) -> None:
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self._outermost = self.nodes
        self._names: Iterator[str] = (f"{prefix}{number}" for number in itertools.count())

    def fresh(self) -> Value:
        return Value(self, next(self._names))

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        names = [self._as_value(operand).name for operand in inputs]
        outputs = [self.fresh() for _ in range(count)]
        output_names = [output.name for output in outputs]
        self.nodes.append(
            helper.make_node(op_type, names, output_names, name=output_names[0], **attributes)
        )
        return outputs

    def attribute(self, name: str, is_list: bool = False) -> Value:
        """A float attribute of the node that calls this function."""
        value = self.fresh()
        field, kind = "value_float", onnx.AttributeProto.FLOAT
        if is_list:
            field, kind = "value_floats", onnx.AttributeProto.FLOATS
        node = helper.make_node("Constant", [], [value.name], name=value.name)
        node.attribute.add(name=field, type=kind, ref_attr_name=name)
        self._outermost.append(node)  # Within a loop, a parser might not resolve the reference.
        return value

    def where(self, condition: Value, chosen: Any, otherwise: Any) -> Value:
        return self.op("Where", condition, chosen, otherwise)

    def clamp(self, value: Value, low: Any, high: Any) -> Value:
        return self.op("Min", self.op("Max", value, low), high)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *[value.unsqueeze(axis) for value in values], axis=axis)

    def loop(
        self,
        max_trips: int,
        state: Sequence[Value],
        step: Callable[..., tuple[Value, Sequence[Value]]],
        start: Value | bool = True,
        dtypes: Sequence[type] = (),
    ) -> list[Value]:
        """Repeats `step(trip, *state) -> (go on, state)`, unless `start` is false.

        The state is matrices, of float32 unless `dtypes` are given.
        """
        outer_nodes, self.nodes = self.nodes, []
        trip, condition, *carried = (self.fresh() for _ in range(2 + len(state)))
        go_on, next_state = step(trip, *carried)
        types = [_tensor_type(dtype) for dtype in dtypes or [np.float32] * len(state)]

        def declare(flag: Value, matrices: Sequence[Value]) -> list[onnx.ValueInfoProto]:
            info, typed = helper.make_tensor_value_info, zip(matrices, types, strict=True)
            infos = [info(matrix.name, kind, [None, None]) for matrix, kind in typed]
            return [info(flag.name, onnx.TensorProto.BOOL, []), *infos]

        counter = helper.make_tensor_value_info(trip.name, onnx.TensorProto.INT64, [])
        inputs = [counter, *declare(condition, carried)]
        body = helper.make_graph(self.nodes, trip.name, inputs, declare(go_on, next_state))
        self.nodes = outer_nodes
        return self.multi_op("Loop", len(state), max_trips, start, *state, body=body)

    def _as_value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return self.op("Constant", value=numpy_helper.from_array(array))
