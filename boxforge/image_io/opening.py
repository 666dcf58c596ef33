"""Moved to boxforge.images."""

# ruff: noqa: F401
from boxforge.images import UnreadableImageError, opened_image
