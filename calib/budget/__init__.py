"""Holds INT8 to a budget of AP."""
