"""Recovers the rules of a model's own selection, and proves them."""
