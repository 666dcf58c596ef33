"""The values of a graph's constants, worked out on demand."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.ir.tensor import LazyValues

from boxforge.errors import InputError
from boxforge.graph.edit import submodel
from boxforge.graph.io.sessions import in_onnxruntime, run_session
from boxforge.graph.io.weights import values_of, weight_for
from boxforge.graph.query import ancestors, is_op, is_standard, producer, reads, walk

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
#: As `through`, for the constants whose values stand in the file.
LITERAL = ("Constant", "Identity")
_LITERAL_TYPES = dict.fromkeys(["value_float", "value_floats"], "float32")
_LITERAL_TYPES |= dict.fromkeys(["value_int", "value_ints"], "int64")


def stored(constant: gs.Constant) -> onnx.TensorProto:
    """Use this or `Constants`, since `constant.values` cannot read a large model's weights."""
    is_stored = isinstance(constant._values, LazyValues)
    return constant._values.tensor if is_stored else OnnxExporter.export_tensor_proto(constant)


def new_weight(name: str, values: np.ndarray, model: onnx.ModelProto) -> gs.Constant:
    """For the main graph of `model`. If its weights stay out of the message, so does this one."""
    return gs.Constant(name, LazyValues(weight_for(model.graph, values, name)))


class Constants:
    """Weights, and what nodes make of weights alone: any node, or only those in `through`."""

    def __init__(
        self, graph: gs.Graph, model: onnx.ModelProto, through: Collection[str] | None = None
    ) -> None:
        self._graph, self._model = graph, model
        # By id, since sibling bodies may use the same names.
        self._computed: dict[int, np.ndarray | None] = {}
        self._made: dict[int, gs.Tensor] = {}
        for node in walk(graph.nodes):
            is_fixed = node.op in through if through else not node.op.startswith(_RANDOM)
            if is_fixed and is_standard(node) and all(tensor in self for tensor in reads(node)):
                self._made.update((id(tensor), tensor) for tensor in node.outputs)

    def __contains__(self, tensor: gs.Tensor) -> bool:
        return isinstance(tensor, gs.Constant) or id(tensor) in self._made

    def value(self, tensor: gs.Tensor) -> np.ndarray | None:
        """None unless it is a constant tensor that can be worked out."""
        if tensor not in self:
            return None
        while (node := producer(tensor)) and is_op(node, "Identity"):
            tensor = node.inputs[0]
        if node and is_op(node, "Constant"):
            for kind in node.attrs.keys() & _LITERAL_TYPES:
                return np.array(node.attrs[kind], _LITERAL_TYPES[kind])
            tensor = node.attrs.get("value", tensor)
        if isinstance(tensor, gs.Constant):
            proto = stored(tensor)
            return values_of(proto) if isinstance(proto, onnx.TensorProto) else None
        if id(tensor) not in self._computed:
            self._computed[id(tensor)] = self._compute(tensor)
        return self._computed[id(tensor)]

    def _compute(self, tensor: gs.Tensor) -> np.ndarray | None:
        if (node := producer(tensor)) and is_op(node, "Reshape") and len(node.inputs) == 2:
            # Some exporters reshape every bias, and a session for each would be slow.
            values, shape = map(self.value, node.inputs)
            if values is not None and shape is not None and shape.all():
                with contextlib.suppress(TypeError, ValueError):
                    return values.reshape(shape)
        needed = ancestors([tensor])
        nodes = [node for node in self._graph.nodes if id(node) in needed]
        if len(nodes) < len(needed):
            nodes = [node for node in walk(self._graph.nodes) if id(node) in needed]
        like = onnx.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import
        )
        try:
            session = in_onnxruntime(submodel(nodes, [], [tensor], like), optimise=False)
            value = run_session(session, {})[tensor.name]
        except InputError:
            return None
        return value if isinstance(value, np.ndarray) else None
