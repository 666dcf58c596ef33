"""ONNX operators, sorted by whether probing can vouch for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx
import onnx_graphsurgeon as gs

from boxforge.errors import InputError
from boxforge.ops import NMS


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


LEARNED = _ops("Conv ConvTranspose Gemm MatMul ConvInteger MatMulInteger QLinearConv QLinearMatMul")
#: They read a tensor's shape and not its values.
MEASURING = _ops("Shape Size")
#: They move values and never change them.
MOVING = _ops(
    "Cast Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterElements ScatterND Slice Split Squeeze Tile Transpose Trilu Unsqueeze"
)
ARITHMETIC = _ops("Add Sub Mul Div Neg Sum")
#: Analytic: two such functions that agree on random inputs agree on all inputs.
SMOOTH = ARITHMETIC | _ops("Conv Cos Exp MatMul ReduceMean ReduceSum Sigmoid Sin Softmax")
#: Analytic where they are defined. They belong to overlap measures and not to a decode.
CURVED = _ops("Log Pow Reciprocal Sqrt")

COMPARING = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")
BOUNDING = _ops("Abs Clip Max Min Relu")
RANKING = _ops("ArgMax ReduceMax ReduceMin TopK")
SUPPRESSING = frozenset({"NonMaxSuppression", NMS.name})
#: They have branches, and a probe that never takes one says nothing about it.
BRANCHING = COMPARING | BOUNDING | RANKING | SUPPRESSING
#: They only carry out what a branching node has decided.
FOLLOWING = _ops("And Compress ConstantOfShape CumSum NonZero Not Or Range Where Xor") | MEASURING
#: Their output's shape depends on the values.
FILTERING = _ops("Compress NonMaxSuppression NonZero")
#: They choose among the anchors. A model without any is raw.
CHOOSING = FILTERING | SUPPRESSING | _ops("TopK")
QUANTISING = _ops("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")


class UnrecognisedError(InputError):
    """The model's tail is not one that can be replaced with certainty."""

    def __init__(self, nearest_miss: str) -> None:
        super().__init__(f"cannot convert this model: {nearest_miss}")
        self.nearest_miss = nearest_miss


class UndecodedError(UnrecognisedError):
    """The model's outputs are not boxes and scores yet."""


def describe(node: gs.Node) -> str:
    return f"{node.op} node {node.name or node.outputs[0].name!r}"


def is_standard(node: gs.Node) -> bool:
    return node.domain in (None, "", "ai.onnx")


def rounds(node: gs.Node) -> bool:
    """Whether this is a Cast that loses something of a float32."""
    exact = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
    return node.op == "Cast" and node.attrs["to"] not in exact


def ancestors(
    tensors: Iterable[gs.Tensor], passes: Callable[[gs.Node], bool] = lambda node: True
) -> set[int]:
    """The ids of the nodes that lead to `tensors` through nodes that `passes` accepts."""
    found: set[int] = set()
    waiting = list(tensors)
    while waiting:
        for node in waiting.pop().inputs:
            if id(node) not in found and passes(node):
                found.add(id(node))
                waiting += node.inputs
    return found
