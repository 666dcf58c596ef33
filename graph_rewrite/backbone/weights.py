"""The weights that may be folded, and the signs of a layer that is quantised."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge.graph.constants import Constants, new_weight
from boxforge.graph.io.weights import is_at_hand
from boxforge.graph.op_kinds import op_set
from boxforge.graph.query import is_op, producer

#: What unsimplified exports put between a stored weight and its layer.
_PREPARING = op_set(
    "Constant ConstantOfShape Identity Cast Reshape Squeeze Unsqueeze Transpose Concat Slice Pad "
    "Add Sub Mul Div Neg Sqrt Reciprocal"
)
_QUANTISED_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


class Weights(Constants):
    def __init__(self, graph: gs.Graph, model: onnx.ModelProto) -> None:
        # A caller may override a weight that is listed as an input.
        self._unusable = {info.name for info in model.graph.input}
        self._unusable.update(
            tensor.name
            for tensor in model.graph.initializer
            if tensor.data_type in _QUANTISED_TYPES or not is_at_hand(tensor)
        )
        super().__init__(graph, model, through=_PREPARING)

    def __contains__(self, tensor: gs.Tensor) -> bool:
        return tensor.name not in self._unusable and super().__contains__(tensor)

    def value(self, tensor: gs.Tensor) -> np.ndarray | None:
        """As float64. None unless it is a float32 constant."""
        value = super().value(tensor)
        return value.astype(np.float64) if value is not None and value.dtype == np.float32 else None

    def new(self, name: str, values: np.ndarray) -> gs.Constant:
        return new_weight(name, values.astype(np.float32), self._model)


def is_dequantised(tensor: gs.Tensor) -> bool:
    while (node := producer(tensor)) and is_op(node, "Identity"):
        tensor = node.inputs[0]
    return node is not None and node.op.endswith("DequantizeLinear")


def feeds_quantiser(tensor: gs.Tensor) -> bool:
    return any(node.op.endswith("QuantizeLinear") for node in tensor.outputs)
