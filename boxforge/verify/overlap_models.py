"""Moved to `judge.overlap_models`."""

from boxforge.verify.judge.overlap_models import compare_on_random_boxes

__all__ = ["compare_on_random_boxes"]
