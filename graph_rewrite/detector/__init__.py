"""Recognises a detector's decode and selection, and replaces them with our op."""
