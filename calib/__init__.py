"""Reduced precision, written into the graph as TensorRT's strong typing wants it."""

from boxforge.calib.fp16.lowering import PinnedNode, to_fp16
from boxforge.calib.fp16.simulate import precision_of, uses_fp16, with_explicit_rounding

__all__ = ["PinnedNode", "precision_of", "to_fp16", "uses_fp16", "with_explicit_rounding"]
