"""A small rotated detector, the scenes it was trained on and the tools to rebuild it."""
