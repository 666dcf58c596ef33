"""Takes one input through both models a step at a time, and patches each fault that it meets.

Three runs go side by side: the reference, the converted model as it is stored, and the converted
model with the faults so far patched. An error in the third is therefore never an inherited fault.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from boxforge._util.types import Arrays
from boxforge.calib.options import PRECISIONS
from boxforge.verify.layers.alteration import alteration
from boxforge.verify.layers.measure import LIMIT, UNIT, error_of
from boxforge.verify.layers.pinning import SHARE_LEFT, Cause, StepWindow, of_fp16, of_quantising
from boxforge.verify.layers.steps import Step, Steps

#: An error that is this many times another is a different one.
_JUMP, _INHERITED = 1.5, 1.25
#: What a fault must leave in the last tensors, as a share of the limit.
_FELT = 0.2


@dataclass(frozen=True)
class LayerFault:
    """A tensor whose error arises at its own node, or just ahead of it."""

    name: str
    node: str
    op_type: str
    #: The norm of its difference over the norm of the reference's. It may be infinite.
    error: float
    #: That error over the largest of its inputs', or over one rounding's if that is larger.
    gain: float
    cause: str
    detail: str
    #: The nodes to keep in FP32. There are none if that cannot mend it.
    pins: tuple[str, ...] = ()
    #: How many later tensors only inherit an error.
    heirs: int = 0


class InputWalk:
    def __init__(self, steps: Steps, feed: Arrays, precision: str) -> None:
        self._steps, self._feed = steps, feed
        self._limit, self._unit = LIMIT[precision], UNIT[precision]
        #: Each tensor's error as the model is stored, and with the faults patched.
        self.errors, self.errors_left = dict[str, float](), dict[str, float]()
        self._expected, self._stored, self._patched = dict(feed), dict(feed), dict(feed)
        #: The steps that the third run takes the reference's way, each with its finding's tensor.
        self._owners: dict[str, str] = {}
        self._found: dict[str, LayerFault] = {}

        last_readers = {name: step for step in steps.by_name.values() for name in step.reads}
        for step in steps.by_name.values():
            self._take(step)
            for name in (*step.reads, step.name):
                if last_readers.get(name, step) is step and name not in feed:
                    del self._expected[name], self._stored[name], self._patched[name]
        #: The tensors that no step reads: as a rule, what the decode or the NMS takes.
        self.ends = [name for name in steps.by_name if name not in last_readers]
        traced = [self._with_downstream(finding) for finding in self._found.values()]
        self.findings = [finding for finding in traced if finding]
        self.faded = [name for name, kept in zip(self._found, traced, strict=True) if not kept]

    def _take(self, step: Step) -> None:
        name, steps = step.name, self._steps
        expected = steps.run([step.reference], [name], self._expected)[name]
        run = steps.compiled([step.converted], [name], self._stored)
        stored = patched = run(self._stored)[name]
        self.errors[name] = error = error_of(stored, expected)
        if any(self._patched[read] is not self._stored[read] for read in step.converted.reads):
            error = error_of(patched := run(self._patched)[name], expected)
        self._expected[name], self._stored[name], self._patched[name] = expected, stored, patched
        self.errors_left[name] = error
        inherited = max((self.errors_left.get(read, 0) for read in step.reads), default=0)
        if not error or math.isinf(inherited):
            return
        if detail := alteration(steps, step, self._expected):
            self._record(step, inherited, ("altered", detail))
            if patched.shape == expected.shape:
                self._owners[name] = name
                self._set(
                    name, steps.compiled([step.reference], [name], self._patched)(self._patched)
                )
        elif self._is_suspect(step, error, inherited):
            self._look_into(step, error, inherited)

    def _is_suspect(self, step: Step, error: float, inherited: float) -> bool:
        """The reader of a patched tensor rounds it again, and is held to a stricter limit."""
        limit = self._limit / (2 if any(name in self._owners for name in step.reads) else 1)
        return error > limit and (inherited <= limit or error > _JUMP * inherited)

    def _look_into(self, step: Step, error: float, inherited: float) -> None:
        window, name = StepWindow(self._steps, step), step.name
        at_the_edge = max((self.errors_left.get(read, 0) for read in window.edge), default=0)
        if error < SHARE_LEFT * min(inherited, at_the_edge):
            return
        window.load({n: array for n, array in self._patched.items() if n != name}, self._owners)
        if pins := window.pins(self._expected[name], error, self._limit, self._owners):
            self._pin(step, window, pins, inherited)
        elif math.isinf(error):
            detail = "drift from many earlier nodes leaves it without a finite result"
            self._record(step, inherited, ("not finite", detail))
            self._set(name, self._expected)

    def _pin(self, step: Step, window: StepWindow, pins: list[str], inherited: float) -> None:
        steps = [self._steps.by_name[name] for name in pins]
        touched = [name for pin in steps for name in (pin.name, *pin.reads)]
        alive = [name for name in window.names if name in self._patched]
        patched = {*self._owners, *pins}
        exact = window.values(dict.fromkeys([*touched, *alive]), patched)
        coarser = {pin.name for pin in steps if _rounds_more(pin)}
        nodes = tuple(
            node.name
            for pin in self._steps.by_name.values()
            if pin.name in coarser
            for node in pin.converted.operations
        )

        def share_due_to(reader: Step, changed: Arrays) -> float:
            given = {name: exact[name] for name in reader.reads} | dict(changed)
            planted = self._steps.run([reader.reference], [reader.name], given)
            result = window.values([step.name], patched, planted)[step.name]
            return error_of(result, exact[step.name]) / self.errors_left[step.name]

        sources = [self._found[self._owners[n]] for n in step.reads if n in self._owners]
        earlier = next((source for source in sources if source.pins), None)
        if earlier and pins == [step.name] and step.converted.precision == "fp16":
            owner = earlier.name
            self._found[owner] = replace(earlier, pins=(*earlier.pins, *nodes))
        else:
            owner, cause = step.name, ("reference", "the reference rounds here at least as much")
            if coarser:
                own = {name: exact[name] for name in touched}
                cause = of_quantising(steps, own, share_due_to) or of_fp16(
                    steps, own, step, self._patched[step.name]
                )
            self._record(step, inherited, cause, nodes)
        self._owners.update(dict.fromkeys(pins, owner))
        for name in alive:
            self._set(name, exact)

    def _record(
        self, step: Step, inherited: float, cause: Cause, pins: tuple[str, ...] = ()
    ) -> None:
        error, node = self.errors_left[step.name], step.node
        gain = error / max(inherited, self._unit)
        self._found[step.name] = LayerFault(
            step.name, node.name, node.op, error, gain, *cause, pins
        )

    def _set(self, name: str, tensors: Arrays) -> None:
        self._patched[name] = np.asarray(tensors[name])
        if name in self._expected:
            self.errors_left[name] = error_of(tensors[name], self._expected[name])

    def _with_downstream(self, finding: LayerFault) -> LayerFault | None:
        """None if it is rounding that does no harm, as in a mean that is nearly zero."""
        later = {finding.name, *(n for n, owner in self._owners.items() if owner == finding.name)}
        for step in self._steps.by_name.values():
            if not later.isdisjoint(step.reads):
                later.add(step.name)
        worse = {n for n in later if self.errors[n] > _INHERITED * self.errors_left[n]}
        is_felt = any(self.errors[n] > _FELT * self._limit for n in worse.intersection(self.ends))
        if not is_felt and finding.cause != "altered":
            return None
        return replace(finding, heirs=len(worse.difference(self._owners, self._found)))


def _rounds_more(step: Step) -> bool:
    return PRECISIONS.index(step.converted.precision) > PRECISIONS.index(step.reference.precision)
