"""Writes our op, and the nodes around it."""
