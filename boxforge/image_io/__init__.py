"""Moved to boxforge.images."""
