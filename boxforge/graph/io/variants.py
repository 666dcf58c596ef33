"""The stored names of an op's functions, where its nodes have different ones.

In memory those are ONNX overloads. TensorRT's parser knows a function by its name alone, and would
build every node from the first, so in a file each further one has a name of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import onnx

from boxforge.graph.domains import DOMAIN, USER_DOMAIN
from boxforge.graph.io.structure import subgraphs

_VARIANT = "variant_"
_MARK = f"__{_VARIANT}"
#: A domain, a name and an overload.
_Key = tuple[str, str, str]


def with_stored_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """One variant keeps the op's name, so that an op with only one still finds its plugin."""
    defined = _defined(model)
    if not any(overload for _, _, overload in defined):
        return model
    used = {*defined, *((node.domain, node.op_type, node.overload) for node in _nodes(model))}
    first = {key[:2]: key for key in sorted(used, reverse=True)}
    further = set(defined) - set(first.values())
    return _renamed(
        model, {key: (key[1] + _MARK + key[2].removeprefix(_VARIANT), "") for key in further}
    )


def with_overloads(model: onnx.ModelProto) -> onnx.ModelProto:
    parts = {key: key[1].partition(_MARK) for key in _defined(model) if _MARK in key[1]}
    return _renamed(model, {key: (name, _VARIANT + end) for key, (name, _, end) in parts.items()})


def _defined(model: onnx.ModelProto) -> list[_Key]:
    bodies = (body for body in model.functions if body.domain in (DOMAIN, USER_DOMAIN))
    return [(body.domain, body.name, body.overload) for body in bodies]


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            yield node
            for graph in subgraphs(node.attribute):
                yield from within(graph.node)

    return within([*model.graph.node, *(node for body in model.functions for node in body.node)])


def _renamed(model: onnx.ModelProto, names: Mapping[_Key, tuple[str, str]]) -> onnx.ModelProto:
    if not names:
        return model
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for field, parts in ("op_type", list(_nodes(result))), ("name", list(result.functions)):
        for part in parts:
            if new := names.get((part.domain, getattr(part, field), part.overload)):
                setattr(part, field, new[0])
                part.ClearField("overload")
                if new[1]:
                    part.overload = new[1]
    return result
