"""Reads an export's epsilon and class offset from its graph. The proof has the last word."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from boxforge.graph_rewrite import node_kinds as kinds
from boxforge.graph_rewrite.accounting import TINY, Trace
from boxforge.rules import ExportQuirks


def suspected_quirks(trace: Trace, pixels_per_unit: float) -> ExportQuirks:
    # The factor by which each tensor is a multiple of the boxes in pixels, or of the class ids.
    factors = dict.fromkeys(trace.span.starts, 1 / pixels_per_unit)
    class_offset, epsilon, scale = 0.0, 0.0, None
    for node in trace.span.nodes:
        real = trace.real_inputs(node)
        known = [tensor.name for tensor in node.inputs if tensor.name in factors]
        constant = _scalar_constant(trace, node)
        factor = None
        if node.op == "ArgMax":
            factor = 1.0
        elif node.op in kinds.MOVING:
            factor = factors.get(node.inputs[0].name)
        elif node.op in ("Mul", "Div") and known and constant:
            factor = factors[known[0]] * (constant if node.op == "Mul" else 1 / constant)
        elif node.op == "Add" and len(known) == 2 and len(real) == 1:
            factor = factors[real[0]]
            class_offset = factors[next(name for name in known if name != real[0])] / factor
        elif node.op == "Add" and real and 0 < constant <= TINY:
            epsilon = max(epsilon, constant)
        elif scale is None and (node.op == "Pow" or len(real) == 2) and real[:1] == known[:1] != []:
            scale = factors[real[0]]
        if node.op in ("Add", "Sub") and len(real) == 2 and real == known:
            factor = max(factors[name] for name in real)  # A centre becomes a corner.
        if factor:
            factors |= {tensor.name: factor for tensor in node.outputs}
    return ExportQuirks(epsilon / (scale or 1.0) ** 4, class_offset)


def _scalar_constant(trace: Trace, node: gs.Node) -> float:
    constants = trace.constants(node)
    return float(constants[0].flat[0]) if constants and constants[0].size == 1 else 0.0
