"""Moved to boxforge.evaluation.label_formats.coco."""

# ruff: noqa: F401
from boxforge.evaluation.label_formats.coco import (
    LARGEST_FILE,
    CocoLabels,
    categories_in,
    images_in,
    parsed,
    read_coco_labels,
)
