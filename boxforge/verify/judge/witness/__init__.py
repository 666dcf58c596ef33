"""Finds the move of a score, an overlap or an order that turns one result into another."""

from boxforge.verify.judge.witness.finding import Finding, Witnesses

__all__ = ["Finding", "Witnesses"]
