"""Holds a gradient op's reference against finite differences of the op that it differentiates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from boxforge.op_checks.case import Case
from boxforge.op_checks.faults import Cause, Fault, counted
from boxforge.ops.schema import Op

_STEP, _TOLERANCE, _MOST_ELEMENTS, _MOST_PLACES = 1e-6, 1e-4, 2000, 64


def check_gradient(forward: Op, cases: Sequence[Case]) -> str:
    """On the smallest case, and for each setting of the attributes on one of some size."""
    usable = [one for one in cases if not (one.is_empty or one.is_extreme)]
    chosen = {one.attributes: one for one in reversed(usable)}
    chosen |= {one.attributes: one for one in usable if one.elements <= _MOST_ELEMENTS // 8}
    counts = [_check(forward, one) for one in dict.fromkeys([usable[0], *chosen.values()])]
    smooth, kinks = np.sum(counts, axis=0)
    return (
        f"agrees with central differences of {forward.name} at {counted(int(smooth), 'point')}, "
        f"and lies between the one-sided ones at {counted(int(kinks), 'kink')}"
    )


def _check(forward: Op, case: Case) -> tuple[int, int]:
    arrays = [one.astype(np.float64) if one.dtype.kind == "f" else one for one in case.inputs()]
    with case.blaming(f"the reference of {forward.name}, with this op's attributes and inputs,"):
        own = {one.name for one in forward.attributes}
        given = {name: value for name, value in case.exact_values.items() if name in own}
        values = forward.check_attributes(given) | given
        slots = forward.input_slots(values)
        inputs, weights = arrays[: len(slots)], arrays[len(slots) :]

        def outputs(index: int = 0, place: int = 0, step: float = 0) -> list[np.ndarray]:
            moved = [one.copy() for one in inputs]
            if step:
                moved[index].flat[place] += step
            results = map(np.asarray, forward.reference(values, moved))
            return [one for one in results if one.dtype.kind == "f"]

        middle = outputs()

        def slope(index: int, place: int, step: float) -> float:
            parts = zip(weights, outputs(index, place, step), middle, strict=True)
            # An output that does not move adds nothing, even where it is not finite.
            changes = (np.where(new == old, 0, weight * (new - old)) for weight, new, old in parts)
            return float(sum(np.sum(one) for one in changes)) / step

        floats = [index for index, one in enumerate(inputs) if one.dtype.kind == "f"]
        gradients = case.op.reference(case.exact_values, [one.copy() for one in arrays])
        noise = 1e-7 * max(np.abs(one).max(initial=0) for one in [*middle, *weights])
        rng, smooth, kinks = np.random.default_rng(case.seed), 0, 0
        for index, gradient in zip(floats, map(np.asarray, gradients), strict=True):
            for place in sorted(rng.permutation(gradient.size)[:_MOST_PLACES]):
                at, found = inputs[index].flat[place], gradient.flat[place]
                step = _STEP * max(1.0, abs(at))
                sides = slope(index, place, -step), slope(index, place, step)
                if not np.isfinite(sides).all():
                    continue
                low, high = sorted(sides)
                allowed = _TOLERANCE * max(abs(low), abs(high)) + noise
                is_kink = high - low > 10 * allowed
                smooth, kinks = smooth + (not is_kink), kinks + is_kink
                if not low - allowed <= found <= high + allowed:
                    where = [int(one) for one in np.unravel_index(place, gradient.shape)]
                    due = f"{low:.6g} to {high:.6g}" if is_kink else f"{(low + high) / 2:.6g}"
                    detail = (
                        f"where {slots[index].name}{where} is {at:.6g}, the reference gives "
                        f"{found:.6g}, but the differences of {forward.name} give {due}"
                    )
                    raise Fault(Cause.GRADIENT, detail, case)
    return smooth, kinks
