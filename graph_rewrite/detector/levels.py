"""Joins the outputs of a raw model that has one for each level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from boxforge.graph.extract import unused_prefix
from boxforge.models import copy_of
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nodes import standard_opset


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
        counts = [{outputs[name][0].size // one.columns for name in one.names} for one in joins]
        # Outputs that only share their anchors would pass for levels with that many columns.
        are_levels = all(max(sizes) > one.columns for sizes, one in zip(counts, joins, strict=True))
        if joins and are_levels and all(one == counts[0] for one in counts) and len(counts[0]) > 1:
            # YOLOv5 may return its levels' maps beside the table that already joins them.
            return () if any(sum(counts[0]) in one.shape for one in outputs.values()) else (*joins,)
    return ()


def joined(model: onnx.ModelProto, joins: Sequence[Join]) -> onnx.ModelProto:
    if not joins:
        return model
    result = copy_of(model)
    g = Builder(standard_opset(model), unused_prefix(model.graph, "levels_"))
    used = {name for join in joins for name in join.names}
    del result.graph.output[:]
    result.graph.output.extend(one for one in model.graph.output if one.name not in used)
    for join in joins:
        shape, axis = ((0, -1, join.columns), 1) if join.columns_last else ((0, 0, -1), 2)
        parts = [Value(g, name).reshape(*shape) for name in join.names]
        result.graph.output.add(name=g.op("Concat", *parts, axis=axis).name)
    result.graph.node.extend(g.nodes)
    return result
