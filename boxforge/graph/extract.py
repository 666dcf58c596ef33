"""Cuts a part out of a stored model, to run it. Passes use `edit.model_for` instead."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from boxforge.graph.protos import names_read


def needed_nodes(
    nodes: Iterable[onnx.NodeProto], wanted: Iterable[str], given: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """Those that compute `wanted` from `given`, in their own order as far as that is valid."""
    listed = list(nodes)
    makers = {name: index for index, node in enumerate(listed) for name in node.output}
    sources: dict[int, list[int]] = {}

    def makers_of(names: Iterable[str]) -> list[int]:
        return [makers[name] for name in names if name in makers and name not in given]

    waiting = makers_of(wanted)
    while waiting:
        if (index := waiting.pop()) not in sources:
            sources[index] = makers_of(names_read(listed[index]))
            waiting += sources[index]

    ordered: dict[int, None] = {}
    waiting = sorted(sources, reverse=True)
    while waiting:
        if earlier := sources.pop(waiting[-1], None):
            waiting += [index for index in earlier if index in sources]
        else:
            ordered.setdefault(waiting.pop())
    return [listed[index] for index in ordered]


def part_of(
    model: onnx.ModelProto, wanted: Iterable[str], given: Mapping[str, np.ndarray] | None = None
) -> onnx.ModelProto:
    """A model that computes `wanted`, from its own inputs and from tensors like those `given`."""
    wanted, given, graph = list(dict.fromkeys(wanted)), given or {}, model.graph
    part = onnx.ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    part.graph.name = graph.name or "part"
    part.graph.node.extend(needed_nodes(graph.node, wanted, given))
    for node in part.graph.node:
        node.output[:] = [f"{name}_replaced" if name in given else name for name in node.output]
    read = {name for node in part.graph.node for name in names_read(node)}.union(wanted)
    weights = {weight.name: weight for weight in graph.initializer if weight.name in read}
    part.graph.initializer.extend(weights.values())
    part.graph.input.extend(
        info for info in graph.input if info.name in read and info.name not in {*given, *weights}
    )
    part.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in given.items()
        if name in read
    )
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    return part
