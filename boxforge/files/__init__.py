"""Finds the user's files, and writes ours whole or not at all."""
