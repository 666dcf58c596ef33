"""Moved to boxforge.evaluation.classes."""

# ruff: noqa: F401
from boxforge.evaluation.classes import CATEGORIES, coco_names, is_coco_list, map_categories
