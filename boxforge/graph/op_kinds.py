"""ONNX operators, sorted by whether probing can vouch for them."""

from __future__ import annotations

import onnx
import onnx_graphsurgeon as gs


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


LEARNED = op_set(
    "Conv ConvTranspose Gemm MatMul ConvInteger MatMulInteger QLinearConv QLinearMatMul"
)
#: They read a tensor's shape and not its values.
MEASURING = op_set("Shape Size")
#: They move values and never change them.
MOVING = op_set(
    "Cast Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterElements ScatterND Slice Split Squeeze Tile Transpose Trilu Unsqueeze"
)
ARITHMETIC = op_set("Add Sub Mul Div Neg Sum")
#: Analytic: two such functions that agree on random inputs agree on all inputs.
SMOOTH = ARITHMETIC | op_set("Conv Cos Exp MatMul ReduceMean ReduceSum Sigmoid Sin Softmax")
#: Analytic where they are defined. They belong to overlap measures and not to a decode.
CURVED = op_set("Log Pow Reciprocal Sqrt")

COMPARING = op_set("Equal Greater GreaterOrEqual Less LessOrEqual")
BOUNDING = op_set("Abs Clip Max Min Relu")
RANKING = op_set("ArgMax ReduceMax ReduceMin TopK")
SUPPRESSING = frozenset({"NonMaxSuppression", "BoxforgeNMS"})
#: They have branches, and a probe that never takes one says nothing about it.
BRANCHING = COMPARING | BOUNDING | RANKING | SUPPRESSING
#: They only carry out what a branching node has decided.
FOLLOWING = op_set("And Compress ConstantOfShape CumSum NonZero Not Or Range Where Xor") | MEASURING
#: Their output's shape depends on the values.
FILTERING = op_set("Compress NonMaxSuppression NonZero")
#: They choose among the anchors. A model without any is raw.
CHOOSING = FILTERING | SUPPRESSING | op_set("TopK")
QUANTISING = op_set("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")


def rounds(node: gs.Node) -> bool:
    """Whether this is a Cast that loses something of a float32."""
    exact = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
    return node.op == "Cast" and node.attrs["to"] not in exact
