"""Lowers the layers that work on the image to FP16.

Inputs and outputs keep their types. The decode op reads FP16 maps and computes in FP32. Arithmetic
on shapes and constants, such as Resize's scales, never sees FP16.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from boxforge.calib.typed_graph import FLOAT, HALF, NodeList, tensor_types
from boxforge.models import copy_of, fed_inputs
from boxforge.ops import DECODE_NMS, DOMAIN
from boxforge.ops.nodes import standard_opset
from boxforge.subgraphs import names_read

_LARGEST_HALF = float(np.finfo(np.float16).max)
GEOMETRY = "it works on boxes or scores"
#: Their result's type is given by an attribute or is FP32 by convention.
_FIXED_TYPE = {"Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}


@dataclass(frozen=True)
class PinnedNode:
    """A node that stays in FP32."""

    name: str
    reason: str


def to_fp16(
    model: onnx.ModelProto, geometry: Collection[str] = ()
) -> tuple[onnx.ModelProto, list[PinnedNode]]:
    """The nodes that make the tensors in `geometry` stay in FP32."""
    result = copy_of(model)
    lowering = _Lowering(result, geometry)
    for node in model.graph.node:
        lowering.add(node)
    lowering.finish()
    return result, lowering.pinned


class _Lowering:
    def __init__(self, model: onnx.ModelProto, geometry: Collection[str]) -> None:
        self.pinned: list[PinnedNode] = []
        self._geometry = geometry
        self._graph, self._opset = model.graph, standard_opset(model)
        self._types = tensor_types(model)
        self._written = NodeList(model.graph)
        self._from_pixels = {one.name for one in fed_inputs(model)}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        # Each tensor keeps its name in FP32. Its FP16 twin is listed here, and whichever of the
        # two is a cast of the other is dropped at the end if nothing reads it.
        self._halves: dict[str, str] = {}

    def add(self, original: onnx.NodeProto) -> None:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        self._note_constant(node)
        reads_pixels = bool(self._from_pixels.intersection(names_read(node)))
        measures = node.op_type in ("Shape", "Size")
        if reads_pixels and not measures:
            self._from_pixels.update(filter(None, node.output))
        if node.op_type == "Cast" and self._widens(node):
            self._halves[node.output[0]] = node.input[0]
        elif node.domain == DOMAIN or measures:
            if measures or (node.op_type == DECODE_NMS.name and self._has_half_maps(node)):
                node.input[:] = [self._halves.get(name, name) for name in node.input]
        elif reads_pixels and any(self._types.get(name) == FLOAT for name in node.input):
            try:
                inputs, outputs = self._lowerable_slots(node)
            except _MustStay as reason:
                self.pinned.append(PinnedNode(node.name or node.output[0], str(reason)))
            else:
                self._add_lowered(node, inputs, outputs)
                return
        self._written.nodes.append(node)

    def finish(self) -> None:
        for info in list(self._graph.value_info):
            if info.name in self._halves:
                twin = self._graph.value_info.add(name=self._halves[info.name], type=info.type)
                twin.type.tensor_type.elem_type = HALF
        self._written.commit()

    def _widens(self, cast: onnx.NodeProto) -> bool:
        return (self._types.get(cast.input[0]), self._types.get(cast.output[0])) == (HALF, FLOAT)

    def _has_half_maps(self, node: onnx.NodeProto) -> bool:
        """The op takes its maps in one type."""
        fed = any(one.name == "thresholds" and one.s == b"inputs" for one in node.attribute)
        return all(name in self._halves for name in node.input[: -2 if fed else None])

    def _note_constant(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in self._constants:
            self._constants[node.output[0]] = self._constants[node.input[0]]

    def _lowerable_slots(self, node: onnx.NodeProto) -> tuple[list[int], list[int]]:
        """The positions of the inputs and outputs that would be FP16."""
        if any(name in self._geometry for name in node.output):
            raise _MustStay(GEOMETRY)
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if node.domain not in ("", "ai.onnx") or has_subgraph or node.op_type in _FIXED_TYPE:
            raise _MustStay(f"{node.op_type} fixes its own types")
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        allowed = {one.type_param_str: one.allowed_type_strs for one in schema.type_constraints}

        def float_slots(
            names: list[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
        ) -> dict[int, str]:
            floats = (index for index, name in enumerate(names) if self._types.get(name) == FLOAT)
            return {index: formals[min(index, len(formals) - 1)].type_str for index in floats}

        inputs = float_slots(list(node.input), schema.inputs)
        outputs = float_slots(list(node.output), schema.outputs)
        variables = {
            kind for index, kind in inputs.items() if node.input[index] in self._from_pixels
        }
        if node.op_type == "BatchNormalization":
            variables = set(inputs.values())  # TensorRT wants its statistics in the data's type.
        if not variables or any("tensor(float16)" not in allowed.get(one, ()) for one in variables):
            raise _MustStay(f"{node.op_type} has no FP16 form")
        if any(name and not self._types.get(name) for name in (*node.input, *node.output)):
            raise _MustStay("the type of one of its tensors is not known")
        lowered = [index for index, kind in inputs.items() if kind in variables]
        for name in (node.input[index] for index in lowered):
            if name in self._constants and not _fits_half(self._constants[name]):
                raise _MustStay(f"its constant {name} does not fit FP16")
        return lowered, [index for index, kind in outputs.items() if kind in variables]

    def _add_lowered(self, node: onnx.NodeProto, inputs: list[int], outputs: list[int]) -> None:
        for index in inputs:
            node.input[index] = self._half_of(node.input[index])
        self._written.nodes.append(node)
        for index in outputs:
            name = node.output[index]
            node.output[index] = self._halves[name] = self._written.fresh_name(f"{name}_fp16")
            self._written.cast(node.output[index], name, FLOAT)

    def _half_of(self, name: str) -> str:
        if name not in self._halves:
            twin = self._halves[name] = self._written.fresh_name(f"{name}_fp16")
            if name in self._constants:
                values = numpy_helper.to_array(self._constants[name]).astype(np.float16)
                self._graph.initializer.append(numpy_helper.from_array(values, twin))
            else:
                self._written.cast(name, twin, HALF)
        return self._halves[name]


class _MustStay(Exception):
    """Carries the reason why a node stays in FP32."""


def _fits_half(tensor: onnx.TensorProto) -> bool:
    """Whether it neither overflows nor, like an epsilon, vanishes altogether."""
    values = np.abs(numpy_helper.to_array(tensor))
    peak = float(values[np.isfinite(values)].max(initial=0))
    return peak == 0 or (peak <= _LARGEST_HALF and bool(np.float16(peak) > 0))
