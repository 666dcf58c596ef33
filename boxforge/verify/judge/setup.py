"""What must hold of a converted model before any image is run."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from boxforge.artifact.model import (
    DETECTION_OUTPUTS,
    ConvertedModel,
    OpNode,
)
from boxforge.errors import InputError
from boxforge.graph.edit import to_graph
from boxforge.graph.inference import HALF, tensor_types
from boxforge.graph.protos import walk
from boxforge.graph.query import data_tensors
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.replace.tail import op_for
from boxforge.models import ImageInput, ModelOrInterface
from boxforge.ops import NMS
from boxforge.rules import NmsRules


def the_nms_op(converted: ConvertedModel, found: Recognition | None) -> OpNode:
    if len(ops := converted.nms_ops) != 1:
        raise InputError(f"the converted model has {len(ops)} NMS ops, not one")
    needed, keep_outputs = list(DETECTION_OUTPUTS), converted.record.keep_outputs
    if keep_outputs and not found:
        needed = []
    if keep_outputs and found and found.source_nms:
        view = found.source_nms.view
        needed = [output.name for output in (*view.lists, view.count) if output]
    names = converted.interface.output_names
    if absent := [name for name in needed if name not in names]:
        raise InputError(f"the converted model has no output {absent[0]}")
    return ops[0]


def check_same_input(
    original: ImageInput | None, converted: ModelOrInterface, any_batch: bool = False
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
    following = data_tensors(to_graph(converted).nodes, op.node.output, counts=False)
    after = [name for node in converted.graph.node for name in node.output if name in following]
    boxes = op.node.input[:1] if op.op is NMS else []
    halves = [name for name in (*boxes, *after) if types.get(name) == HALF]
    bodies = (one.node for one in converted.functions if one.name == op.op.name)
    halves += [node.output[0] for body in bodies for node in walk(body) if _casts_to_half(node)]
    return [f"the converted model does geometry in FP16, in {name}" for name in halves[:1]]


def _casts_to_half(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(n.name == "to" and n.i == HALF for n in node.attribute)


def _is_same(name: str, stored: Any, expected: Any) -> bool:
    """A head's numbers are fitted, so another machine may round them differently."""
    if isinstance(expected, str) or hasattr(NmsRules, name):
        return stored == expected
    return np.shape(stored) == np.shape(expected) and np.allclose(stored, expected, 1e-5, 1e-5)
