"""Reduced precision, written into the graph's types as TensorRT's strong typing wants it."""

from boxforge.calib.fp16 import PinnedNode, to_fp16
from boxforge.calib.simulate import uses_fp16, with_explicit_rounding

__all__ = ["PinnedNode", "to_fp16", "uses_fp16", "with_explicit_rounding"]
