"""Moved to boxforge.images."""

# ruff: noqa: F401
from boxforge.images import check_images, warn_of
