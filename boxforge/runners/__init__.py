"""Runs an original, a converted model or an engine."""
