"""Holds a model's graphs to the limits on size and nesting, and puts their nodes in order."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx

from boxforge.errors import InputError

#: With those of subgraphs, and a function's for each call.
MOST_NODES = 100_000
#: Subgraphs and function calls, one within another.
DEEPEST_NESTING = 24

_Body = onnx.GraphProto | onnx.FunctionProto


def too_many_nodes() -> str:
    return f"it has more than {MOST_NODES:,} nodes, the limit, with subgraphs and function calls"


def too_deep() -> str:
    return f"its subgraphs and functions are nested more than {DEEPEST_NESTING} deep, the limit"


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def check_and_sort(model: onnx.ModelProto) -> None:
    """Nodes that are in a valid order stay in it."""
    _Expansion(model).check()
    _check_is_text(*(opset.domain for opset in model.opset_import))
    if not model.graph.output:
        raise InputError("it has no outputs")
    _sort(model.graph, ChainMap())
    for function in model.functions:
        _sort(function, ChainMap())


class _Size(NamedTuple):
    nodes: int
    depth: int
    #: How often it repeats a graph that the function's caller gives as an attribute.
    repeats: int


class _Expansion:
    """Measures the model as it would be with its functions inlined, without inlining them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._functions = {
            (body.domain, body.name, body.overload): body for body in model.functions
        }
        self._sizes: dict[tuple[str, str, str], _Size | None] = {}

    def check(self) -> None:
        nodes = self._size(self._model.graph.node, 0).nodes
        for key in [key for key in self._functions if key not in self._sizes]:
            if (nodes := nodes + self._called(key, 0).nodes) > MOST_NODES:
                raise InputError(too_many_nodes())

    def _size(self, nodes: Sequence[onnx.NodeProto], level: int) -> _Size:
        if level > DEEPEST_NESTING:
            raise InputError(too_deep())
        count, depth, repeats = len(nodes), 0, 0
        for node in nodes:
            key, copies = (node.domain, node.op_type, node.overload), 1
            graphs = list(subgraphs(node.attribute))
            if function := self._functions.get(key):
                body = self._called(key, level + 1)
                count, depth = count + body.nodes, max(depth, body.depth + 1)
                copies = max(body.repeats, 1)
                graphs += subgraphs(function.attribute_proto)
            for graph in graphs:
                inner = self._size(graph.node, level + 1)
                count, depth = count + copies * inner.nodes, max(depth, inner.depth + 1)
                repeats += copies * inner.repeats
            given = [
                attribute
                for attribute in node.attribute
                if attribute.ref_attr_name and attribute.type == attribute.GRAPH
            ]
            repeats += copies * len(given)
            if count > MOST_NODES:
                raise InputError(too_many_nodes())
        if level + depth > DEEPEST_NESTING:
            raise InputError(too_deep())
        return _Size(count, depth, repeats)

    def _called(self, key: tuple[str, str, str], level: int) -> _Size:
        if key not in self._sizes:
            self._sizes[key] = None
            self._sizes[key] = self._size(self._functions[key].node, level)
        if (size := self._sizes[key]) is None:
            raise InputError(f"its function {key[1]} calls itself, which ONNX does not allow")
        return size


def _sort(body: _Body, outer: ChainMap[str, int | None]) -> set[str]:
    """Returns the names that it reads from `outer`, which gives each tensor's node, if any."""
    inputs, outputs = _interface(body)
    makers: dict[str, int | None] = dict.fromkeys(inputs)
    for index, node in enumerate(body.node):
        if not any(node.output):
            raise InputError(f"{_label(node)} has no output")
        for name in filter(None, node.output):
            if name in makers:
                raise InputError(f"the tensor {name} has two sources, one of them {_label(node)}")
            makers[name] = index
    _check_is_text(
        *makers, *(n for node in body.node for n in (node.name, node.op_type, node.domain))
    )

    visible, read = outer.new_child(makers), set(outputs)
    if absent := [name for name in outputs if name not in visible]:
        raise InputError(f"no node computes its output {absent[0]}")
    sources = []
    for node in body.node:
        names = set(filter(None, node.input))
        if absent := [name for name in names if name not in makers and name not in outer]:
            raise InputError(
                f"{_label(node)} reads {min(map(str, absent))}, which is no input, weight or "
                "output of a node"
            )
        for graph in subgraphs(node.attribute):
            names |= _sort(graph, visible)
        sources.append({maker for name in names if (maker := makers.get(name)) is not None})
        read |= names
    if any(source >= index for index, own in enumerate(sources) for source in own):
        ordered = type(body)(node=[body.node[index] for index in _order(body.node, sources)])
        body.ClearField("node")
        body.node.extend(ordered.node)
    return read.difference(makers)


def _check_is_text(*names: str | bytes) -> None:
    """Protobuf hands over as bytes what it cannot decode."""
    if damaged := next((name for name in names if isinstance(name, bytes)), None):
        raise InputError(f"it is damaged: the name {damaged[:60]!r} is not UTF-8")


def _interface(body: _Body) -> tuple[list[str], list[str]]:
    if isinstance(body, onnx.FunctionProto):
        return list(body.input), list(body.output)
    weights = (*body.initializer, *(sparse.values for sparse in body.sparse_initializer))
    inputs = [info.name for info in body.input] + [weight.name for weight in weights]
    return inputs, [info.name for info in body.output]


def _order(nodes: Sequence[onnx.NodeProto], sources: list[set[int]]) -> list[int]:
    readers: list[list[int]] = [[] for _ in sources]
    for index, own in enumerate(sources):
        for source in own:
            readers[source].append(index)
    ready, order = [index for index, own in enumerate(sources) if not own], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for reader in readers[index]:
            sources[reader].remove(index)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(order) == len(sources):
        return order
    index, seen = next(index for index, own in enumerate(sources) if own), set()
    while index not in seen:  # From a node that may only follow the cycle, to one within it.
        seen.add(index)
        index = min(sources[index])
    raise InputError(f"it has a cycle: {_label(nodes[index])} depends on its own output")


def _label(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')}".rstrip()
