"""Removes the casts that change nothing, repeat another, or only undo a widening."""

from __future__ import annotations

import onnx
from onnx import TensorProto

from boxforge.calib.typed_graph import FLOAT, HALF, tensor_types
from boxforge.graph.extract import prune
from boxforge.graph.protos import names_read

#: FP32 holds every value of these.
_NARROW = (HALF, TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16)


def drop_needless_casts(model: onnx.ModelProto) -> None:
    graph, types = model.graph, tensor_types(model)
    named = {one.name for one in graph.output}
    named.update(name for node in graph.node for name in set(names_read(node)) - set(node.input))
    same: dict[str, str] = {}
    widened_from: dict[str, str] = {}
    made: dict[tuple[str, int], str] = {}
    for node in graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
        if node.op_type != "Cast" or not (to := types.get(result := node.output[0])):
            continue
        source = node.input[0]
        # An integer that FP32 rounds is far beyond FP16 either way.
        if source in widened_from and (to == HALF or types.get(widened_from[source]) in _NARROW):
            source = node.input[0] = widened_from[source]
        equal = source if types.get(source) == to else made.setdefault((source, to), result)
        if equal != result and result not in named:
            same[result] = equal
        elif equal != result:
            node.op_type, node.input[0] = "Identity", equal
            del node.attribute[:]
        elif to == FLOAT:
            widened_from[result] = source
    prune(graph)
