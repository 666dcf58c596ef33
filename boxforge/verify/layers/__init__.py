"""Finds the first tensors of a converted model that drift, and the nodes to keep in FP32."""

from boxforge.verify.layers.trace import LayerFault, LayerTrace, trace_layers

__all__ = ["LayerFault", "LayerTrace", "trace_layers"]
