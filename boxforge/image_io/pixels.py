"""Moved to boxforge.images."""

# ruff: noqa: F401
from boxforge.images import as_displayed, eight_bit, is_deep, orientation
