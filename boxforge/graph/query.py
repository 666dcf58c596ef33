"""Questions about a graph-surgeon graph. A Loop or an If reads all that its bodies read.

graph-surgeon's nodes compare by value and cannot be hashed, so sets hold their ids.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import onnx_graphsurgeon as gs

from boxforge.graph import op_kinds


def is_standard(node: gs.Node) -> bool:
    return node.domain in (None, "", "ai.onnx")


def is_op(node: gs.Node | None, *ops: str) -> bool:
    """Another domain's Conv may mean anything."""
    return node is not None and node.op in ops and is_standard(node)


def label(node: gs.Node) -> str:
    return node.name or node.outputs[0].name


def describe(node: gs.Node) -> str:
    return f"{node.op} node {label(node)!r}"


def bodies(node: gs.Node) -> list[gs.Graph]:
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def walk(nodes: Iterable[gs.Node]) -> Iterator[gs.Node]:
    """Each node, and then those of its bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.nodes)


def graphs_in(graph: gs.Graph) -> list[gs.Graph]:
    """Itself, and its bodies at any depth."""
    return [graph, *(body for node in walk(graph.nodes) for body in bodies(node))]


def reads(node: gs.Node) -> list[gs.Tensor]:
    """Its inputs that are given, and what its bodies take from outside."""
    found = [tensor for tensor in node.inputs if tensor.name]
    for body in bodies(node):
        own = outputs_of(body.nodes).union(tensor.name for tensor in body.inputs)
        used = [*(tensor for inner in body.nodes for tensor in reads(inner)), *body.outputs]
        found += [tensor for tensor in used if tensor.name not in own]
    return found


def outputs_of(nodes: Iterable[gs.Node]) -> set[str]:
    return {tensor.name for node in nodes for tensor in node.outputs if tensor.name}


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def only_consumer(graph: gs.Graph, tensor: gs.Tensor) -> gs.Node | None:
    """None unless the tensor can go when that node of `graph` does."""
    if len(tensor.outputs) != 1 or any(output.name == tensor.name for output in graph.outputs):
        return None
    return tensor.outputs[0] if id(tensor.outputs[0]) in map(id, graph.nodes) else None


def ancestors(
    tensors: Iterable[gs.Tensor],
    passes: Callable[[gs.Node], bool] = lambda node: True,
    stop: Collection[str] = (),
) -> set[int]:
    """The nodes that lead to `tensors` from those named in `stop`, through nodes that `passes`."""
    found: set[int] = set()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        for node in () if tensor.name in stop else tensor.inputs:
            if id(node) not in found and passes(node):
                found.add(id(node))
                waiting += reads(node)
    return found


def upstream(
    graph: gs.Graph,
    tensors: Iterable[gs.Tensor],
    passes: Callable[[gs.Node], bool] = lambda node: True,
    stop: Collection[str] = (),
) -> list[gs.Node]:
    """The `ancestors`, in the graph's order."""
    found = ancestors(tensors, passes, stop)
    return [node for node in graph.nodes if id(node) in found]


def data_tensors(
    nodes: Sequence[gs.Node], sources: Collection[str], counts: bool = True
) -> set[str]:
    """The tensors that depend on the values in `sources`, not just on their shapes.

    With `counts`, so does the shape of what a NonZero or the like has left of them.
    """
    data, filtered = set(sources), set[str]()
    for node in nodes:
        inputs = {tensor.name for tensor in reads(node)}
        if inputs & (filtered if node.op in op_kinds.MEASURING else data):
            data |= (outputs := outputs_of([node]))
            if counts and (node.op in op_kinds.FILTERING or inputs & filtered):
                filtered |= outputs
    return data


def activations(graph: gs.Graph) -> set[str]:
    """The tensors that the values of the graph's inputs flow through."""
    return data_tensors(graph.nodes, [tensor.name for tensor in graph.inputs], counts=False)
