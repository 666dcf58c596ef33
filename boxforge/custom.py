"""What a user's op.py imports. docs/custom-ops.md walks through it."""

from boxforge.errors import InputError
from boxforge.ops.builder import Builder, Value
from boxforge.ops.chains import Decline, Node, Rule
from boxforge.ops.registry import load_ops, using_ops
from boxforge.ops.schema import Attribute, ByChoice, Multiple, Op, Shape, Symbol, Tensor, Values

__all__ = [
    "Attribute",
    "Builder",
    "ByChoice",
    "Decline",
    "InputError",
    "Multiple",
    "Node",
    "Op",
    "Rule",
    "Shape",
    "Symbol",
    "Tensor",
    "Value",
    "Values",
    "load_ops",
    "using_ops",
]
