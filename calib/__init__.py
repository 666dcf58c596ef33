"""Reduced precision, written into the graph as TensorRT's strong typing wants it."""

from boxforge.calib.fp16.lowering import PinnedNode, to_fp16

__all__ = ["PinnedNode", "to_fp16"]
