"""Moved to boxforge.cli.run."""

# ruff: noqa: F401
from boxforge.cli.run import bench
