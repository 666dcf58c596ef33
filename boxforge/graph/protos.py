"""Walks stored nodes, for checking, running and saving files. Passes use `query` instead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

import onnx

#: The names of ONNX's own domain.
STANDARD = "", "ai.onnx"

Message = TypeVar("Message", onnx.ModelProto, onnx.GraphProto)


def without(message: Message, left_out: str) -> Message:
    """A copy of all of its fields but one."""
    kept = {field.name: value for field, value in message.ListFields() if field.name != left_out}
    return type(message)(**kept)


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')}"


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, and then those of its bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.node)


def function_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return walk(node for function in model.functions for node in function.node)


def graphs_in(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Itself, and its bodies at any depth."""
    return [graph, *(body for node in walk(graph.node) for body in bodies(node))]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its bodies read or return."""
    for inner in walk([node]):
        yield from filter(None, inner.input)
        yield from (output.name for body in bodies(inner) for output in body.output)
