"""Lowers the layers to FP16, and simulates that."""
