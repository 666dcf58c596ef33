"""What an op's declaration would do to the sizes that a model leaves open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from boxforge.ops.chains import Decline
from boxforge.ops.dimensions import LARGEST_SIZE
from boxforge.ops.schema import Op, Shape, Sizes, Values


def limits_on(op: Op, values: Values, shapes: Sequence[Shape]) -> Iterator[str]:
    """What the user should be told. Raises Decline if a dynamic size would become a number."""
    sizes = _bound(op, values, shapes)
    for name, (low, high) in op.size_ranges(values).items():
        if isinstance(size := sizes.bound.get(name), int):
            continue
        if low == high:
            sizes.bound[name] = low
        elif low > 1 or high < LARGEST_SIZE:
            label = f"{size} (its {name})" if _is_named(size) and size != name else name
            span = f"at least {low}" if high == LARGEST_SIZE else f"from {low} to {high}"
            yield f"{label} must be {span}"
    for slot, shape in zip(op.input_slots(values), shapes, strict=True):
        for axis, (wanted, size) in enumerate(zip(sizes.shape_of(slot), shape, strict=True)):
            if isinstance(wanted, int) and not isinstance(size, int):
                label = f" ({size})" * _is_named(size)
                raise Decline(
                    f"axis {axis} of its {slot.name} is dynamic{label}, and the op would fix it "
                    f"at {wanted}"
                )
            if _is_named(wanted) and _is_named(size) and wanted != size:
                yield f"{size} must equal {wanted}"
    if op.check_shapes and not all(isinstance(size, int) for shape in shapes for size in shape):
        yield "the sizes must pass its check_shapes"


def is_in_range(op: Op, values: Values, shapes: Sequence[Shape]) -> bool:
    bound = _bound(op, values, shapes).bound
    return all(
        not isinstance(size := bound.get(name), int) or low <= size <= high
        for name, (low, high) in op.size_ranges(values).items()
    )


def _bound(op: Op, values: Values, shapes: Sequence[Shape]) -> Sizes:
    sizes = Sizes()
    for slot, shape in zip(op.input_slots(values), shapes, strict=True):
        sizes.bind(slot, shape)
    return sizes


def _is_named(size: int | str | None) -> bool:
    """By the model's author, rather than by ONNX's inference."""
    return isinstance(size, str) and "unk__" not in size
