"""Recognises rotated overlaps written in plain tensor ops, and replaces them with the op."""

from boxforge.graph_rewrite.overlaps.replace import replace_overlaps
from boxforge.graph_rewrite.overlaps.search import Overlap, OverlapSearch, find_overlaps

__all__ = ["Overlap", "OverlapSearch", "find_overlaps", "replace_overlaps"]
