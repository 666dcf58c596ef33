"""Reads labels, and scores detections against them.

`label_formats` has a reader for each format. `scorer` is the way into the scoring.
"""

from boxforge.evaluation.label_formats import read_labels
from boxforge.evaluation.labels import Labels, Truth
from boxforge.evaluation.scorer import Change, ClassSummary, Scorer, Summary, paired_change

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
