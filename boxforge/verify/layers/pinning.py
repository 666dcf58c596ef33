"""Finds the fewest steps whose rounding accounts for an error, by trying them in FP32, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from boxforge._util.types import Arrays
from boxforge.calib.fp16.ranges import LARGEST_HALF
from boxforge.calib.int8.histogram import LEVELS
from boxforge.graph.constants import stored
from boxforge.graph.io.weights import values_of
from boxforge.graph.op_kinds import op_set
from boxforge.verify.layers.instrumenting import QUANTISE
from boxforge.verify.layers.measure import error_of, percent, rms
from boxforge.verify.layers.steps import Route, Step, Steps

#: How many steps are tried, and how many of them may be needed, before drift counts as gradual.
_WINDOW, _MOST_PINS = 16, 10
#: A cause accounts for all but one part in this many.
SHARE_LEFT = 3
#: A short name for the kind of fault, and the facts.
Cause = tuple[str, str]
_SMALLEST_NORMAL_HALF = float(np.finfo(np.float16).tiny)
_SUMMING = op_set(
    "Add BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool GroupNormalization "
    "InstanceNormalization LayerNormalization MatMul ReduceMean ReduceSum Sub Sum"
)
#: A sum this many times smaller than its operands has lost three bits.
_CANCELLING = 8


class StepWindow:
    """A step and its nearest ancestors, the nearest first."""

    def __init__(self, steps: Steps, last: Step) -> None:
        self._steps, self.names = steps, [last.name]
        for name in self.names:
            reads = (read for read in steps.by_name[name].reads if read in steps.by_name)
            self.names += [read for read in reads if read not in self.names]
            del self.names[_WINDOW:]
        reads = (read for name in self.names for read in steps.by_name[name].reads)
        self.edge = [name for name in dict.fromkeys(reads) if name not in self.names]
        self._given: Arrays = {}

    def load(self, at_hand: Arrays, patched: Collection[str]) -> None:
        """Computes anew those of its inputs that have been freed."""
        routes = self._steps.routes(self.edge, at_hand, patched)
        self._given = self._steps.run(routes, self.edge, at_hand)

    def values(
        self, wanted: Collection[str], patched: Collection[str], planted: Arrays | None = None
    ) -> Arrays:
        given = {**self._given, **(planted or {})}
        return self._steps.run(self._steps.routes(wanted, given, patched), wanted, given)

    def pins(
        self, expected: np.ndarray, error: float, limit: float, patched: Collection[str]
    ) -> list[str]:
        """Empty if no few steps account for `error`."""
        last = self.names[0]

        def error_with(pins: Collection[str]) -> float:
            return error_of(self.values([last], {*patched, *pins})[last], expected)

        possible = [n for n in self.names if n not in patched and self._steps.by_name[n].rounds]
        best = error_with(possible) if possible else error
        if not math.isfinite(best) or best * SHARE_LEFT > error:
            return []
        goal = max(1.5 * best, min(limit / 2, error / SHARE_LEFT))
        counts = range(1, len(possible))
        pins = possible[: next((n for n in counts if error_with(possible[:n]) <= goal), None)]
        for name in pins[-2::-1]:
            if error_with(fewer := [pin for pin in pins if pin != name]) <= goal:
                pins = fewer
        return pins if len(pins) <= _MOST_PINS else []


def of_fp16(pinned: Sequence[Step], exact: Arrays, last: Step, actual: np.ndarray) -> Cause:
    """`exact` is what `pinned` read and make. Rounded, they make `last` give `actual`."""
    sizes = {name: np.abs(array[np.isfinite(array)]) for name, array in exact.items()}
    for name, size in sizes.items():
        if (peak := size.max(initial=0)) > LARGEST_HALF:
            return "overflow", f"{name} reaches {peak:.3g}, and FP16 ends at {LARGEST_HALF:.0f}"
    for name, size in sizes.items():
        if size.any() and (usual := np.median(size[size > 0])) < _SMALLEST_NORMAL_HALF:
            return "underflow", f"{name} is about {usual:.2g}, where FP16 has few digits or none"
    for step in pinned:
        operands = max((rms(exact[name]) for name in step.reads), default=0)
        if step.node.op in _SUMMING and operands > _CANCELLING * rms(exact[step.name]):
            return "cancellation", (
                f"{step.node.name} makes values of about {rms(exact[step.name]):.2g} from rounded "
                f"ones of about {operands:.3g}"
            )
    if not np.isfinite(actual).all():
        return "not finite", f"{last.node.op} has no finite result for a rounded input"
    return "amplification", f"{last.node.op} magnifies the rounding of its operands"


def of_quantising(
    pinned: Sequence[Step], exact: Arrays, share_due_to: Callable[[Step, Arrays], float]
) -> Cause | None:
    """`share_due_to` tells what share of the error a step causes with only these inputs changed."""
    quantised = [step for step in pinned if step.converted.precision == "int8"]
    coarsest = 1 / _CANCELLING, "INT8 is too coarse for the weights, or the terms cancel"
    for step in quantised:
        for name, scale in _scales(step.converted).items():
            values, reach = exact[name], LEVELS * scale
            sizes, clipped = np.abs(values), values.clip(-reach, reach)
            if sizes.max(initial=0) > reach and share_due_to(step, {name: clipped}) ** 2 > 0.5:
                return "clipped range", (
                    f"{name} reaches {sizes.max():.3g}, and {percent((sizes > reach).mean())} of "
                    f"it lies beyond {reach:.3g}, where its INT8 range ends"
                )
            spread = _usual_spread(values, 1 if values.ndim > 3 else -1)
            facts = (
                f"{name} is quantised in steps of {scale:.2g} up to {reach:.3g}, and its median "
                f"channel varies by {spread:.2g}"
            )
            coarsest = max(coarsest, (scale / (spread or scale), facts))
    return ("coarse range", coarsest[1]) if quantised else None


def _scales(route: Route) -> dict[str, float]:
    """Of the tensors that it reads through a symmetric quantiser."""
    sources, scales = {name: name for name in route.reads}, {}
    for node in route.nodes:
        source = sources.get(node.inputs[0].name) if node.inputs else None
        if source and node.op in ("Cast", "Identity"):
            sources[node.outputs[0].name] = source
        elif source and node.op == QUANTISE:
            coding = [tensor for tensor in node.inputs[1:] if isinstance(tensor, gs.Constant)]
            if len(coding) == 2 and coding[1].dtype == np.int8:
                scales[source] = float(values_of(stored(coding[0])).max())
    return scales


def _usual_spread(values: np.ndarray, axis: int) -> float:
    values = np.atleast_2d(values)
    return float(np.median(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).std(1)))
