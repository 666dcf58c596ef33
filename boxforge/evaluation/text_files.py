"""Moved to boxforge.files.text."""

# ruff: noqa: F401
from boxforge.files.text import (
    MEBIBYTE,
    decode_text,
    faults_in,
    quoted,
    read_lines,
    read_start,
    read_text,
)
