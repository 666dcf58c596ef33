"""What must hold of a converted model before any image is run."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from boxforge.artifact.model import OpNode, is_converted, op_nodes
from boxforge.calib.typed_graph import HALF, from_inputs, tensor_types
from boxforge.errors import InputError
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.replace.tail import op_for
from boxforge.graph_rewrite.normalise.editing import nested_nodes
from boxforge.models import ImageInput
from boxforge.ops import DECODE_NMS, NMS
from boxforge.rules import NmsRules


def check_is_converted(model: onnx.ModelProto) -> None:
    if not is_converted(model):
        raise InputError("the second model was not converted by boxforge: give the original first")


def the_nms_op(converted: onnx.ModelProto, found: Recognition | None, keep_outputs: bool) -> OpNode:
    ops = [one for one in op_nodes(converted) if one.op in (DECODE_NMS, NMS)]
    if len(ops) != 1:
        raise InputError(f"the converted model has {len(ops)} NMS ops, not one")
    needed = [one.name for one in NMS.outputs[:4]]
    if keep_outputs and not found:
        needed = []
    if keep_outputs and found and found.source_nms:
        view = found.source_nms.view
        needed = [one.name for one in (*view.lists, view.count) if one]
    names = {output.name for output in converted.graph.output}
    if absent := [name for name in needed if name not in names]:
        raise InputError(f"the converted model has no output {absent[0]}")
    return ops[0]


def check_same_input(
    original: ImageInput | None, converted: onnx.ModelProto, any_batch: bool = False
) -> None:
    if not original:
        return
    other = ImageInput.of(converted)
    sizes = list(zip(other.declared, original.shape, strict=True))[any_batch:]
    clash = any(isinstance(declared, int) and declared != size for declared, size in sizes)
    if original.name != other.name or clash:
        raise InputError(
            f"the models take different inputs: {original.name} {list(original.declared)} and "
            f"{other.name} {list(other.declared)}"
        )


def wrong_attributes(op: OpNode, found: Recognition, rules: NmsRules) -> list[str]:
    """These fail the check even where the images happen not to show them."""
    expected = op_for(found, rules)[1]
    del expected["max_candidates"]  # Any cap is right as long as it loses nothing.
    del expected["thresholds"]
    return [
        f"the converted model has {name} = {op.values[name]}, where {value} is expected"
        for name, value in expected.items()
        if name in op.values and not _is_same(name, op.values[name], value)
    ]


def geometry_in_fp16(converted: onnx.ModelProto, op: OpNode) -> list[str]:
    """Small boxes near the origin would not show it."""
    types = tensor_types(converted)
    after = list(from_inputs(converted, op.node.output))
    boxes = op.node.input[:1] if op.op is NMS else []
    halves = [name for name in (*boxes, *after) if types.get(name) == HALF]
    bodies = (one.node for one in converted.functions if one.name == op.op.name)
    halves += [
        node.output[0] for body in bodies for node in nested_nodes(body) if _casts_to_half(node)
    ]
    return [f"the converted model does geometry in FP16, in {name}" for name in halves[:1]]


def _casts_to_half(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(n.name == "to" and n.i == HALF for n in node.attribute)


def _is_same(name: str, stored: Any, expected: Any) -> bool:
    """A head's numbers are fitted, so another machine may round them differently."""
    if isinstance(expected, str) or hasattr(NmsRules, name):
        return stored == expected
    return np.shape(stored) == np.shape(expected) and np.allclose(stored, expected, 1e-5, 1e-5)
