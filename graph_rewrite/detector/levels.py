"""Joins the outputs of a raw model that has one for each level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from boxforge.graph.edit import Names, import_nodes, to_graph, to_model
from boxforge.ops.builder import Builder, Value


@dataclass(frozen=True)
class Join:
    """Outputs that hold the same columns, from the finest level to the coarsest."""

    names: tuple[str, ...]
    columns: int
    columns_last: bool


def find_joins(outputs: Mapping[str, np.ndarray]) -> tuple[Join, ...]:
    for axis in (-1, 1):
        groups: dict[tuple[int, int, int], list[str]] = {}
        seen: list[tuple[int, ...]] = []
        for name, array in outputs.items():
            if array.ndim > 2 and array.dtype == np.float32:
                # Four class scores have the shape of the boxes: the order of outputs pairs them.
                key = array.ndim, array.shape[axis], seen.count(array.shape)
                groups.setdefault(key, []).append(name)
                seen.append(array.shape)
        joins = [
            Join(tuple(sorted(names, key=lambda name: -outputs[name].size)), columns, axis == -1)
            for (_, columns, _), names in groups.items()
            if len(names) > 1
        ]
        counts = [{outputs[name][0].size // join.columns for name in join.names} for join in joins]
        # Outputs that only share their anchors would pass for levels with that many columns.
        are_levels = all(
            max(sizes) > join.columns for sizes, join in zip(counts, joins, strict=True)
        )
        if (
            joins
            and are_levels
            and all(sizes == counts[0] for sizes in counts)
            and len(counts[0]) > 1
        ):
            # YOLOv5 may return its levels' maps beside the table that already joins them.
            return (
                ()
                if any(sum(counts[0]) in array.shape for array in outputs.values())
                else (*joins,)
            )
    return ()


def joined(model: onnx.ModelProto, joins: Sequence[Join]) -> onnx.ModelProto:
    if not joins:
        return model
    graph = to_graph(model)
    g, results = Builder(graph.opset, Names(graph).prefix("levels_")), []
    for join in joins:
        shape, axis = ((0, -1, join.columns), 1) if join.columns_last else ((0, 0, -1), 2)
        parts = [Value(g, name).reshape(*shape) for name in join.names]
        results.append(g.op("Concat", *parts, axis=axis).name)
    graph.nodes += import_nodes(graph, g.nodes)
    tensors, used = graph.tensors(), {name for join in joins for name in join.names}
    graph.outputs = [tensor for tensor in graph.outputs if tensor.name not in used]
    graph.outputs += [tensors[name] for name in results]
    return to_model(graph, model)
