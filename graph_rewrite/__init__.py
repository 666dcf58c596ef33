"""Recognises a detector's post-processing by what it computes, and replaces it with our ops."""

from boxforge.graph_rewrite.prepare import Prepared, prepare
from boxforge.graph_rewrite.recognise import Recognition, recognise
from boxforge.graph_rewrite.replace import Interface, replace_tail

__all__ = ["Interface", "Prepared", "Recognition", "prepare", "recognise", "replace_tail"]
