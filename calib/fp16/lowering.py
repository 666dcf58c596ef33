"""Lowers the layers that work on the image to FP16.

Inputs and outputs keep their types. The decode op reads FP16 maps and computes in FP32. Arithmetic
on shapes and constants, such as Resize's scales, never sees FP16.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from boxforge.calib.fp16.casts import drop_needless_casts
from boxforge.calib.fp16.constants import LARGEST_HALF as LARGEST_HALF
from boxforge.calib.fp16.constants import fits_half
from boxforge.calib.typed_graph import (
    FLOAT,
    HALF,
    MEASURING,
    NodeList,
    constant_tensors,
    from_inputs,
    label_of,
    op_types,
    tensor_types,
)
from boxforge.graph.io.weights import values_of, weight_for
from boxforge.graph.protos import names_read
from boxforge.models import copy_of
from boxforge.ops import DECODE_NMS, DOMAIN, USER_DOMAIN
from boxforge.ops.nodes import attach_function, function_for, read_node, standard_opset, typed_for
from boxforge.ops.registry import user_ops
from boxforge.ops.user_nodes import drop_unused_functions, user_nodes

GEOMETRY = "it works on boxes or scores"
_QUANTISERS = ("DequantizeLinear", "QuantizeLinear")
_COPYING = op_types(
    "Cast Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice Split "
    "Squeeze Tile Transpose Unsqueeze"
)


@dataclass(frozen=True)
class PinnedNode:
    """A node that stays in FP32."""

    name: str
    reason: str
    #: Its first output, which unlike its name is unique.
    output: str = field(default="", compare=False)


def to_fp16(
    model: onnx.ModelProto,
    geometry: Collection[str] = (),
    pins: Mapping[str, str] | None = None,
    lower_quantisers: bool = False,
) -> tuple[onnx.ModelProto, list[PinnedNode]]:
    """The nodes that make the tensors in `geometry` or `pins` stay in FP32. `pins` says why."""
    reasons = {**(pins or {}), **dict.fromkeys(geometry, GEOMETRY)}
    choice, result = _Choice(model, reasons, lower_quantisers), copy_of(model)
    lowering = _Lowering(result, choice)
    for node in model.graph.node:
        lowering.add(node)
    lowering.finish()
    drop_needless_casts(result)
    pinned = [
        PinnedNode(label_of(node), choice.pinned[node.output[0]], node.output[0])
        for node in model.graph.node
        if node.output[0] in choice.pinned and node.op_type != "Cast"
    ]
    return result, pinned


class _Choice:
    """By each node's first output: the inputs and outputs that are FP16, or why none is."""

    def __init__(
        self, model: onnx.ModelProto, reasons: Mapping[str, str], lower_quantisers: bool
    ) -> None:
        self.types, self.constants = tensor_types(model), constant_tensors(model)
        self.pinned: dict[str, str] = {}
        self.slots: dict[str, tuple[list[int], list[int]]] = {}
        self._reasons, self._opset, self._data = reasons, standard_opset(model), from_inputs(model)
        for node in model.graph.node:
            if lower_quantisers and node.op_type in _QUANTISERS:
                self.slots[node.output[0]] = (
                    self._float_slots(node.input),
                    self._float_slots(node.output),
                )
            elif self._is_on_the_path(node):
                try:
                    self.slots[node.output[0]] = self._lowerable_slots(node)
                except _MustStay as reason:
                    self.pinned[node.output[0]] = str(reason)
        self._pin_needless_copies(model.graph)

    def _is_on_the_path(self, node: onnx.NodeProto) -> bool:
        if node.domain == DOMAIN or node.op_type in MEASURING:
            return False
        return node.output[0] in self._data and bool(self._float_slots(list(names_read(node))))

    def _float_slots(self, names: Sequence[str]) -> list[int]:
        return [index for index, name in enumerate(names) if self.types.get(name) == FLOAT]

    def _lowerable_slots(self, node: onnx.NodeProto) -> tuple[list[int], list[int]]:
        """The positions of the inputs and outputs that would be FP16."""
        if reason := next(filter(None, map(self._reasons.get, node.output)), None):
            raise _MustStay(reason)
        if node.op_type == "Cast":
            if not self._float_slots(node.output):
                raise _MustStay("Cast fixes its own types")
            return [0], [0]
        if node.domain == USER_DOMAIN:
            return self._slots_of_user_op(node)
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        is_fixed = node.op_type in ("CastLike", *_QUANTISERS)
        if node.domain not in ("", "ai.onnx") or has_subgraph or is_fixed:
            raise _MustStay(f"{node.op_type} fixes its own types")
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        allowed = {one.type_param_str: one.allowed_type_strs for one in schema.type_constraints}

        def kinds(
            names: Sequence[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
        ) -> dict[int, str]:
            last = len(formals) - 1
            return {index: formals[min(index, last)].type_str for index in self._float_slots(names)}

        inputs, outputs = kinds(node.input, schema.inputs), kinds(node.output, schema.outputs)
        variables = {kind for index, kind in inputs.items() if node.input[index] in self._data}
        if node.op_type == "BatchNormalization" or not variables:
            variables = set(inputs.values())  # TensorRT wants statistics in the data's type.
        if any("tensor(float16)" not in allowed.get(one, ()) for one in variables):
            raise _MustStay(f"{node.op_type} has no FP16 form")
        if any(name and not self.types.get(name) for name in (*node.input, *node.output)):
            raise _MustStay("the type of one of its tensors is not known")
        lowered = [index for index, kind in inputs.items() if kind in variables]
        self._check_constants(node, lowered)
        return lowered, [index for index, kind in outputs.items() if kind in variables]

    def _slots_of_user_op(self, node: onnx.NodeProto) -> tuple[list[int], list[int]]:
        if not (op := user_ops().get(node.op_type)):
            raise _MustStay(f"{node.op_type} is not loaded: give --ops")
        values = read_node(op, node)
        inputs, outputs = (
            [index for index, slot in enumerate(slots) if slot.dtype == "float"]
            for slots in (op.input_slots(values), op.output_slots(values))
        )
        if not inputs or any(self.types.get(node.input[index]) != FLOAT for index in inputs):
            raise _MustStay(f"{node.op_type} fixes its own types")
        self._check_constants(node, inputs)
        return inputs, outputs

    def _check_constants(self, node: onnx.NodeProto, lowered: Sequence[int]) -> None:
        for index in lowered:
            name = node.input[index]
            if name in self.constants and not fits_half(node, index, self.constants[name]):
                raise _MustStay(f"its constant {name} does not fit FP16")

    def _pin_needless_copies(self, graph: onnx.GraphProto) -> None:
        """Copies from FP32 to FP32 would gain two casts and lose bits."""
        halves, candidates = set[str](), []
        for node in graph.node:
            if node.output[0] in self.slots or node.op_type == "Cast":
                reads_half = any(n in halves or self.types.get(n) == HALF for n in node.input)
                if node.op_type not in _COPYING or reads_half:
                    halves.update(node.output)
                elif node.output[0] in self.slots:
                    candidates.append(node)
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in names_read(node):
                readers.setdefault(name, []).append(node)
        for node in reversed(candidates):
            served = [one for name in node.output for one in readers.get(name, ())]
            if not any(one.output[0] in self.slots for one in served):
                del self.slots[node.output[0]]
                self.pinned[node.output[0]] = "it only copies values between FP32 nodes"


class _Lowering:
    def __init__(self, model: onnx.ModelProto, choice: _Choice) -> None:
        self._model = model
        self._graph, self._choice, self._written = model.graph, choice, NodeList(model.graph)
        # Each tensor keeps its name in FP32. If it is computed in FP16, its twin is listed here,
        # and the cast back is dropped at the end if nothing reads it.
        self._halves: dict[str, str] = {}
        #: FP16 copies of the tensors that are not computed in FP16.
        self._lowered_copies: dict[str, str] = {}

    def add(self, original: onnx.NodeProto) -> None:
        node, types = onnx.NodeProto(), self._choice.types
        node.CopyFrom(original)
        if slots := self._choice.slots.get(node.output[0]):
            return self._add_lowered(node, *slots)
        if node.op_type == "Cast" and types.get(node.output[0]) == FLOAT:
            if types.get(node.input[0]) == HALF:
                self._halves[node.output[0]] = node.input[0]
        elif node.op_type in MEASURING or self._takes_half_maps(node):
            node.input[:] = [self._halves.get(name, name) for name in node.input]
        self._written.nodes.append(node)

    def finish(self) -> None:
        described = {info.name for info in (*self._graph.value_info, *self._graph.input)}
        # Nothing else tells the type of a user's node that has no function.
        theirs = {name for node in user_nodes(self._model) for name in node.output}
        results = [info for info in self._graph.output if info.name in theirs - described]
        described.update(info.name for info in results)
        for info in [*self._graph.value_info, *results]:
            if self._halves.get(info.name, info.name) not in described:
                twin = self._graph.value_info.add(name=self._halves[info.name], type=info.type)
                twin.type.tensor_type.elem_type = HALF
                described.add(twin.name)
        self._written.commit()
        drop_unused_functions(self._model, {USER_DOMAIN})

    def _takes_half_maps(self, node: onnx.NodeProto) -> bool:
        """The op takes its maps in one type."""
        fed = any(one.name == "thresholds" and one.s == b"inputs" for one in node.attribute)
        maps = node.input[: -2 if fed else None]
        return node.op_type == DECODE_NMS.name and all(name in self._halves for name in maps)

    def _add_lowered(self, node: onnx.NodeProto, inputs: list[int], outputs: list[int]) -> None:
        if node.op_type == "Cast":
            next(one for one in node.attribute if one.name == "to").i = HALF
        if node.domain == USER_DOMAIN and (function := function_for(self._model, node)):
            op, dtypes = user_ops()[node.op_type], ["float16"] * len(node.input)
            attach_function(self._model, node, typed_for(function, op, read_node(op, node), dtypes))
        for index in inputs:
            node.input[index] = self._half_of(node.input[index])
        self._written.nodes.append(node)
        for index in outputs:
            name = node.output[index]
            node.output[index] = self._halves[name] = self._written.fresh_name(f"{name}_fp16")
            self._written.cast(node.output[index], name, FLOAT)

    def _half_of(self, name: str) -> str:
        if name in self._halves:
            return self._halves[name]
        if name not in self._lowered_copies:
            twin = self._lowered_copies[name] = self._written.fresh_name(f"{name}_fp16")
            if name in self._choice.constants:
                values = values_of(self._choice.constants[name]).astype(np.float16)
                self._graph.initializer.append(weight_for(self._graph, values, twin))
            else:
                self._written.cast(name, twin, HALF)
        return self._lowered_copies[name]


class _MustStay(Exception):
    """Carries the reason why a node stays in FP32."""
