"""A user's rewrite rule, and what it sees of a chain of standard nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_REQUIRED: Any = object()


class Decline(Exception):
    """Raised by a rule to leave a chain alone. Its text is shown as the reason."""


@dataclass(frozen=True)
class Rule:
    """Replaces nodes of the types in `chain`, each of which reads the one before it.

    A type may list alternatives: "Gemm|MatMul". `fuse` gets a `Node` for each, and returns the op's
    attributes. If the op takes more than the chain's input, it returns (attributes, inputs), where
    an input is `node.input(...)`, or a NumPy array to store in the model.
    """

    chain: Sequence[str]
    fuse: Callable[..., Any]

    def __post_init__(self) -> None:
        chain = (self.chain,) if isinstance(self.chain, str) else tuple(self.chain)
        are_types = chain and all(isinstance(op_type, str) for op_type in chain)
        if not (are_types and callable(self.fuse)):
            raise TypeError('a Rule takes node types and a function: Rule(("Clip", "Mul"), fuse)')
        object.__setattr__(self, "chain", chain)


@dataclass(frozen=True)
class Operand:
    """A tensor of the model. A size that is not fixed is a name or None."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Node:
    """A `key` is an input's position, or the name that ONNX gives an input or an attribute.

    If the operands may be swapped, as in Add or Mul, input 0 is the one that the chain runs
    through. Asking for what the node does not have declines the chain, unless there is a default.
    """

    op_type: str
    #: With ONNX's defaults, and under their names the defaults of omitted inputs.
    attributes: Mapping[str, Any]
    #: By position and by name, without those that are omitted.
    _operands: Mapping[int | str, Operand] = field(repr=False)
    _names: Sequence[str] = field(repr=False)
    _constant_of: Callable[[str], np.ndarray | None] = field(repr=False)
    _maker_of: Callable[[str], Node | None] = field(repr=False)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        return self.attributes[name] if name in self.attributes else self._omitted(name, default)

    def input(self, key: int | str = 0) -> Operand:
        """To be passed on as an input of the op."""
        return self._operands[key] if key in self._operands else self._omitted(key, _REQUIRED)

    def array(self, key: int | str, default: Any = _REQUIRED) -> np.ndarray:
        """A constant, whether it is stored or computed from stored ones."""
        if key not in self._operands:
            value = self.attribute(self._name(key), default)
            return default if value is None else np.asarray(value)
        if (array := self._constant_of(self._operands[key].name)) is None:
            raise Decline(f"input {self._name(key)} of {self.op_type} is not a constant")
        return array.copy()

    def scalar(self, key: int | str, default: Any = _REQUIRED) -> Any:
        """A constant whose values are all one number."""
        if (array := self.array(key, default)) is None:
            return None
        if len(values := np.unique(array)) != 1:
            shape = list(array.shape)
            raise Decline(f"{self._name(key)} of {self.op_type} is not a scalar: it is {shape}")
        if self.op_type == "Clip" and np.isinf(values[0]):  # An attribute has to be finite.
            values = np.nan_to_num(values.astype(np.float32))
        return values[0].item()

    def source(self, key: int | str, op_type: str) -> Node:
        """The node that makes this input, such as the DequantizeLinear of a layer's weights."""
        maker = self._maker_of(self.input(key).name)
        if maker is None or maker.op_type not in op_type.split("|"):
            raise Decline(f"input {self._name(key)} of {self.op_type} does not come from {op_type}")
        return maker

    def has(self, key: int | str) -> bool:
        """Whether the input is given."""
        return key in self._operands

    def _name(self, key: int | str) -> str:
        return self._names[key] if isinstance(key, int) and key < len(self._names) else str(key)

    def _omitted(self, key: int | str, default: Any) -> Any:
        if default is _REQUIRED:
            raise Decline(f"this {self.op_type} has no {self._name(key)}")
        return default
