"""Recognises a detector's post-processing by what it computes, and replaces it with our ops."""

from boxforge.graph_rewrite.detector.recognise import Recognition, recognise
from boxforge.graph_rewrite.detector.replace.tail import Interface, replace_tail
from boxforge.graph_rewrite.prepared import Prepared

__all__ = ["Interface", "Prepared", "Recognition", "recognise", "replace_tail"]
