"""Passes that bring a model to the form that the recogniser reads.

Each takes a model and returns a new one, with notes for the user. With nothing to do, it returns
its argument and no notes.
"""

from boxforge.graph_rewrite.passes.quantised import dequantise
from boxforge.graph_rewrite.passes.widen import widen_fp16

__all__ = ["dequantise", "widen_fp16"]
