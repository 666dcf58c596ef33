"""Recognises a detector's post-processing by what it computes, and replaces it with one op."""

from boxforge.graph_rewrite.recognise import Recognition, recognise
from boxforge.graph_rewrite.replace import Interface, replace_tail

__all__ = ["Interface", "Recognition", "recognise", "replace_tail"]
