"""How an op is declared, and the checks and shapes that follow from a declaration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from boxforge.errors import InputError
from boxforge.rules import shortest_float32

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value

DOMAIN = "boxforge"

Values = Mapping[str, Any]
#: A dimension is a size, the name of one that is only known at run time, or unknown.
Shape = Sequence[int | str | None]


@dataclass(frozen=True)
class Attribute:
    """A typed attribute. One without a default is required."""

    name: str
    kind: Literal["int", "float", "floats", "choice"]
    doc: str
    default: Any = None
    low: float = 0
    high: float = 0
    choices: tuple[str, ...] = ()
    max_length: int = 1

    def allowed(self) -> str:
        if self.kind == "choice":
            return "one of " + ", ".join(self.choices)
        noun = {"int": "an integer", "float": "a number"}.get(
            self.kind, f"1 to {self.max_length} numbers"
        )
        return f"{noun} from {self.low:.10g} to {self.high:.10g}"

    def check(self, value: Any) -> Any:
        """The value in its stored form."""

        def in_range(number: Any, kind: Any) -> bool:
            return isinstance(number, kind) and self.low <= number <= self.high

        if self.kind == "choice" and isinstance(value, str) and value in self.choices:
            return value
        if self.kind == "int" and in_range(value, (Integral, np.bool_)):
            return int(value)
        if self.kind == "float" and in_range(value, Real):
            return shortest_float32(value)
        is_list = isinstance(value, (list, tuple)) and 1 <= len(value) <= self.max_length
        if self.kind == "floats" and is_list and all(in_range(item, Real) for item in value):
            return tuple(shortest_float32(item) for item in value)
        raise InputError(f"{self.name} must be {self.allowed()}, not {value!r}")


@dataclass(frozen=True)
class Symbol:
    """A size shared by every tensor that names it; `per_entry` gives each repeat its own."""

    name: str
    per_entry: bool = False


@dataclass(frozen=True)
class Multiple:
    """An integer attribute times a factor."""

    attribute: str
    factor: int = 1


@dataclass(frozen=True)
class ByChoice:
    """One size for each choice of an attribute, in the order of its choices."""

    attribute: str
    sizes: tuple[int, ...]


Dim = int | Symbol | Multiple | ByChoice


@dataclass(frozen=True)
class Tensor:
    """An input or output. A "float" is float16 or float32; a "map" may also be channel-last."""

    name: str
    dtype: Literal["map", "float", "float32", "int32"]
    dims: tuple[Dim, ...]
    doc: str
    #: Repeated once for each entry of this list attribute.
    each: str = ""
    #: Present only when this attribute has this choice.
    when: tuple[str, str] | None = None


@dataclass(frozen=True)
class Slot:
    """A tensor of one node, with the attributes filled in."""

    name: str
    dtype: str
    dims: tuple[int | str, ...]


@dataclass(frozen=True)
class Op:
    name: str
    version: int
    doc: str
    attributes: tuple[Attribute, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: The NumPy oracle.
    reference: Callable[[Values, Sequence[np.ndarray]], list[np.ndarray]]
    #: The op in standard ONNX operators. One without it is never a node or a plugin.
    body: Callable[[Builder, Values, Sequence[Value], Sequence[Shape]], list[Value]] | None = None
    #: These raise InputError where attributes, or attributes and input shapes, do not go together.
    check_together: Callable[[Values], None] | None = None
    check_shapes: Callable[[Values, Sequence[Shape]], None] | None = None

    def attribute(self, name: str) -> Attribute:
        for attribute in self.attributes:
            if attribute.name == name:
                return attribute
        raise InputError(f"{self.name} has no attribute {name!r}")

    def check_attributes(self, given: Values) -> dict[str, Any]:
        """Every attribute's value, checked, with the defaults filled in."""
        checked = {name: self.attribute(name).check(value) for name, value in given.items()}
        values = {one.name: checked.get(one.name, one.default) for one in self.attributes}
        for name, value in values.items():
            if value is None:
                raise InputError(f"{self.name} needs the attribute {name}")
        if self.check_together:
            self.check_together(values)
        return values

    def plugin_key(self) -> dict[str, str]:
        # TensorRT's parser prefers the plugin to the function only if both of these are present.
        return {"plugin_version": str(self.version), "plugin_namespace": ""}

    def node_attributes(self, given: Values) -> dict[str, Any]:
        return self.check_attributes(given) | self.plugin_key()

    def input_slots(self, values: Values) -> list[Slot]:
        return self._slots(self.inputs, values)

    def output_slots(self, values: Values) -> list[Slot]:
        return self._slots(self.outputs, values)

    def output_shapes(self, values: Values, input_shapes: Sequence[Shape]) -> list[Shape]:
        """Checks the input shapes against each other. Symbolic sizes stay symbolic."""
        slots = self.input_slots(values)
        if len(input_shapes) != len(slots):
            raise InputError(f"{self.name} takes {len(slots)} inputs, not {len(input_shapes)}")
        bound: dict[int | str, int | str | None] = {}
        for slot, shape in zip(slots, input_shapes, strict=True):
            wanted = [bound.get(dim, dim) for dim in slot.dims]
            clashes = (
                isinstance(want, int) and isinstance(size, int) and want != size
                for want, size in zip(wanted, shape, strict=True)
            )
            if len(shape) != len(wanted) or any(clashes):
                raise InputError(f"{slot.name} must have shape {wanted}, not {list(shape)}")
            for dim, size in zip(slot.dims, shape, strict=True):
                if isinstance(dim, str) and (dim not in bound or isinstance(size, int)):
                    bound[dim] = size
        if self.check_shapes:
            self.check_shapes(values, input_shapes)
        return [[bound.get(dim, dim) for dim in slot.dims] for slot in self.output_slots(values)]

    def _slots(self, tensors: Sequence[Tensor], values: Values) -> list[Slot]:
        slots = []
        for tensor in tensors:
            if tensor.when and values[tensor.when[0]] != tensor.when[1]:
                continue
            entries = range(len(values[tensor.each])) if tensor.each else []
            for suffix in [f"_{entry}" for entry in entries] or [""]:
                dims = tuple(self._size(dim, values, suffix) for dim in tensor.dims)
                slots.append(Slot(tensor.name + suffix, tensor.dtype, dims))
        return slots

    def _size(self, dim: Dim, values: Values, suffix: str) -> int | str:
        if isinstance(dim, Symbol):
            return dim.name + (suffix if dim.per_entry else "")
        if isinstance(dim, Multiple):
            return values[dim.attribute] * dim.factor
        if isinstance(dim, ByChoice):
            return dim.sizes[self.attribute(dim.attribute).choices.index(values[dim.attribute])]
        return dim
