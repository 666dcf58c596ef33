"""Moved to boxforge.boxes."""

# ruff: noqa: F401
from boxforge.boxes import as_rotated, corners, rotation, with_radians
