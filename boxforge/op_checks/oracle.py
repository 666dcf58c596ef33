"""The reference's results for a case, and how near another implementation must come."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from boxforge.native.user_op import run_reference
from boxforge.op_checks.case import Case
from boxforge.op_checks.faults import Cause, Fault, counted
from boxforge.ops.schema import Values

_FEW_VALUES, _OTHER_DRAWS = 8, 5


class Oracle:
    def __init__(self, case: Case, inputs: Sequence[np.ndarray] | None = None) -> None:
        self.case, self.inputs = case, case.inputs() if inputs is None else list(inputs)
        self.names = [one.name for one in case.op.output_slots(case.values)]
        self.outputs = reference_outputs(self.case, self.inputs)
        for name, output, declared in zip(
            self.names, self.outputs, case.output_shapes, strict=True
        ):
            if output.shape != declared:
                detail = f"{name} is declared as {list(declared)}, but the reference gives "
                raise Fault(Cause.WRONG_SHAPE, f"{detail}{list(output.shape)}", case)

    def difference(
        self, outputs: Sequence[np.ndarray], others: Sequence[np.ndarray] | None = None
    ) -> str | None:
        """The first one that matters, from `others` or else from the reference."""
        pairs = zip(outputs, self.outputs if others is None else others, strict=True)
        for index, (found, due) in enumerate(pairs):
            name, tolerance = self.names[index], self.case.op.tolerance
            if (found.shape, found.dtype) != (due.shape, due.dtype):
                return (
                    f"{name} is {found.dtype} {list(found.shape)}, "
                    f"not {due.dtype} {list(due.shape)}"
                )
            wrong = mismatches(found, due, tolerance, largest(self.outputs[index]))
            if wrong.any() and due.dtype.kind == "f" and due.size < _FEW_VALUES:
                wrong = mismatches(found, due, tolerance, self._usual_scales[index])
            if wrong.any():
                return describe(name, found, due, wrong)
        return None

    @functools.cached_property
    def _usual_scales(self) -> list[float]:
        """A lone sum may cancel to nearly 0. Its rounding follows its size on like inputs."""
        draws = [reference_outputs(self.case, self.case.inputs(n + 1)) for n in range(_OTHER_DRAWS)]
        usual = [np.median([largest(one) for one in drawn]) for drawn in zip(*draws, strict=True)]
        return [max(largest(own), 2 * float(n)) for own, n in zip(self.outputs, usual, strict=True)]


def reference_outputs(case: Case, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    def listed(values: Values, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        results, count = case.op.reference(values, arrays), len(case.output_shapes)
        if not isinstance(results, (list, tuple)) or len(results) != count:
            detail = f"the reference must return a list of {counted(count, 'array')}"
            raise Fault(Cause.PYTHON, detail, case)
        return results

    with case.blaming("the reference"):
        op = replace(case.op, reference=listed)
        return run_reference(op, case.values, [one.copy() for one in inputs])


def largest(array: np.ndarray) -> float:
    wide = np.abs(array.astype(np.float64))
    return float(wide.max(initial=0, where=np.isfinite(wide)))


def mismatches(found: np.ndarray, due: np.ndarray, tolerance: float, scale: float) -> np.ndarray:
    if due.dtype.kind != "f":
        return np.asarray(found != due)
    limits = np.finfo(due.dtype)
    top, is_half = float(limits.max), due.dtype == np.float16
    # Rounding may take a value at the top of the range either way.
    ours, theirs = (np.clip(one.astype(np.float64), -top, top) for one in (found, due))
    allowed = tolerance * scale + float(limits.smallest_subnormal if is_half else limits.tiny)
    rounding = float(limits.eps) * (np.abs(theirs) + scale) if is_half else 0
    is_near = np.abs(ours - theirs) <= allowed + rounding
    return np.asarray(~(is_near | (np.isnan(ours) & np.isnan(theirs))))


def describe(name: str, found: np.ndarray, due: np.ndarray, wrong: np.ndarray) -> str:
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{name}{list(first)} is {found[first]!s}, not {due[first]!s} "
        f"({int(wrong.sum()):,} of {wrong.size:,} differ)"
    )
