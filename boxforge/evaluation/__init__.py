"""Reads labels, and scores detections against them."""

from boxforge.evaluation.bootstrap import Change, paired_change
from boxforge.evaluation.reading import read_labels
from boxforge.evaluation.scorer import Scorer
from boxforge.evaluation.source import Labels
from boxforge.evaluation.summary import ClassSummary, Summary
from boxforge.evaluation.truth import Truth

__all__ = [
    "Change",
    "ClassSummary",
    "Labels",
    "Scorer",
    "Summary",
    "Truth",
    "paired_change",
    "read_labels",
]
