"""Calibrates INT8, and writes its Q/DQ nodes."""
