"""Finds every stored tensor of a model, and holds its declared size to its data."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator

import onnx
from onnx import TensorProto

from boxforge.errors import InputError
from boxforge.graph.io.structure import subgraphs

#: In a stored tensor, or an input as it is declared.
MOST_VALUES = 2**32
_MOST_AXES = 32
_Stored = TensorProto | onnx.SparseTensorProto
_BITS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8, "STRING": 8}
_VALUE_FIELDS = [
    "float_data",
    "int32_data",
    "string_data",
    "int64_data",
    "double_data",
    "uint64_data",
]


def stored_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Initializers and attributes, in subgraphs and functions too."""
    return _dense(_stored(model))


def _dense(tensors: Iterable[_Stored]) -> Iterator[TensorProto]:
    for tensor in tensors:
        if isinstance(tensor, TensorProto):
            yield tensor
        else:
            yield from (getattr(tensor, n) for n in ("values", "indices") if tensor.HasField(n))


def _stored(model: onnx.ModelProto) -> Iterator[_Stored]:
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        for node in function.node:
            yield from _in_attributes(node.attribute)


def _in_graph(graph: onnx.GraphProto) -> Iterator[_Stored]:
    yield from graph.initializer
    yield from graph.sparse_initializer
    yield from _in_attributes(attribute for node in graph.node for attribute in node.attribute)


def _in_attributes(
    attributes: Iterable[onnx.AttributeProto],
) -> Iterator[_Stored]:
    for attribute in attributes:
        yield from (
            getattr(attribute, name) for name in ("t", "sparse_tensor") if attribute.HasField(name)
        )
        yield from attribute.tensors
        yield from attribute.sparse_tensors
        for graph in subgraphs([attribute]):
            yield from _in_graph(graph)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def byte_size(tensor: TensorProto) -> int:
    return -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)


@functools.cache
def _bits(data_type: int) -> int:
    """Zero for a type that is not known."""
    name = {number: key for key, number in TensorProto.DataType.items()}.get(data_type, "")
    width = re.search(r"\d+", name)
    return int(width[0]) if width else _BITS.get(name, 0)


def check_sizes(model: onnx.ModelProto) -> None:
    for info in model.graph.input:
        dims = [max(dim.dim_value, 1) for dim in info.type.tensor_type.shape.dim]
        _check_dims(f"input {info.name}", dims)
    for tensor in (stored := list(_stored(model))):
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        _check_dims(label(name), list(tensor.dims))
    for tensor in _dense(stored):
        if not _bits(tensor.data_type):
            raise InputError(
                f"{label(tensor.name)} has the type {tensor.data_type}, which onnx "
                f"{onnx.__version__} does not know"
            )
        if not is_external(tensor) and not _is_filled(tensor):
            raise InputError(
                f"it is damaged: the data of {label(tensor.name)} does not fit its shape "
                f"{list(tensor.dims)}"
            )


def label(name: str) -> str:
    return f"the tensor {name}" if name else "a constant"


def _check_dims(what: str, dims: list[int]) -> None:
    if len(dims) > _MOST_AXES:
        raise InputError(f"{what} has {len(dims)} axes, and the limit is {_MOST_AXES}")
    if min(dims, default=0) < 0:
        raise InputError(f"it is damaged: {what} has the shape {dims}")
    if math.prod(filter(None, dims)) > MOST_VALUES:
        raise InputError(f"{what} has the shape {dims}, and the limit is {MOST_VALUES:,} values")


def _is_filled(tensor: TensorProto) -> bool:
    if size := len(tensor.raw_data):
        return size == byte_size(tensor)
    count, expected = (
        sum(len(getattr(tensor, field)) for field in _VALUE_FIELDS),
        math.prod(tensor.dims),
    )
    if _bits(tensor.data_type) < 8:  # Several may share an entry.
        return byte_size(tensor) <= count <= expected
    is_complex = tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
    return count == expected * (1 + is_complex)
