"""Walks stored nodes, for checking, running and saving files. Passes use `query` instead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, and then those of its bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.node)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and every name that its bodies read or return."""
    for inner in walk([node]):
        yield from filter(None, inner.input)
        yield from (output.name for body in bodies(inner) for output in body.output)
