"""Sums up the walks of several inputs, in words and as JSON."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import onnx

from boxforge._util.validators import check_choice
from boxforge.errors import InputError
from boxforge.models import fed_inputs
from boxforge.verify.layers.measure import LIMIT, percent
from boxforge.verify.layers.steps import Steps
from boxforge.verify.layers.walk import InputWalk, LayerFault

_FINDINGS_SHOWN = 8


@dataclass(frozen=True)
class LayerTrace:
    precision: str
    #: In the order of the graph.
    findings: tuple[LayerFault, ...]
    #: Each compared tensor's largest error, as the model is stored and with the faults patched.
    errors: Mapping[str, float]
    errors_left: Mapping[str, float]
    #: The last of those tensors, ahead of the decode or the NMS.
    ends: tuple[str, ...]
    #: Tensors that drift, but to no effect on the last ones.
    faded: tuple[str, ...] = ()

    @property
    def suggestions(self) -> list[str]:
        """Names for `--keep-fp32`."""
        return list(dict.fromkeys(name for finding in self.findings for name in finding.pins))

    def lines(self) -> list[str]:
        if not self.errors:
            return ["the models share no tensor ahead of their NMS, so no layer was compared"]
        return list(self._of_the_findings() if self.findings else self._of_no_findings())

    def to_json(self) -> dict[str, Any]:
        return {
            "tensors": [
                asdict(finding)
                | {key: min(getattr(finding, key), sys.float_info.max) for key in ("error", "gain")}
                | {"pins": list(finding.pins)}
                for finding in self.findings
            ],
            "suggestions": self.suggestions,
            "summary": self.lines(),
        }

    def _at_the_ends(self, errors: Mapping[str, float]) -> str:
        return percent(max(errors[name] for name in self.ends))

    def _of_no_findings(self) -> Iterator[str]:
        worst, count = max(self.errors, key=self.errors.__getitem__), len(self.errors)
        if not self.errors[worst]:
            yield f"all {count} compared tensors equal the reference's: the largest drift is 0"
            return
        yield (
            f"no node stands out among {count} compared tensors: the largest drift is "
            f"{percent(self.errors[worst])}, in {worst}, and in the last tensors it is "
            f"{self._at_the_ends(self.errors)}"
        )
        if self.faded:
            yield f"the drift that arises in {self.faded[0]} fades before the last tensors"
        yield from self._of_gradual_drift(self.errors)

    def _of_gradual_drift(self, errors: Mapping[str, float]) -> Iterator[str]:
        if max(errors[name] for name in self.ends) > LIMIT[self.precision]:
            line = "no few nodes account for that drift"
            advice = "--max-drop ranks the layers, and returns the worst to FP16"
            yield f"{line}. {advice}" if self.precision == "int8" else line

    def _of_the_findings(self) -> Iterator[str]:
        yield from map(_described, self.findings[:_FINDINGS_SHOWN])
        if rest := self.findings[_FINDINGS_SHOWN:]:
            yield f"{len(rest)} later tensors have faults of their own, from {rest[0].name} on"
        if beyond_help := [finding.node for finding in self.findings if not finding.pins]:
            more = f" or at {len(beyond_help) - 1} more" if len(beyond_help) > 1 else ""
            yield f"pinning cannot mend the fault at {beyond_help[0]}{more}"
        if self.suggestions:
            flags = " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in self.suggestions)
            yield f"convert again with {flags}"
        yield (
            f"the drift in the last tensors is {self._at_the_ends(self.errors)}, and with "
            f"{'these faults' if len(self.findings) > 1 else 'this fault'} mended it is "
            f"{self._at_the_ends(self.errors_left)}"
        )
        yield from self._of_gradual_drift(self.errors_left)


def _described(finding: LayerFault) -> str:
    size = "is not finite, or has another shape" if finding.cause == "altered" else "is not finite"
    if np.isfinite(finding.error):
        size = f"is off by {percent(finding.error)}, a gain of {finding.gain:,.0f}"
    why = f"{finding.cause.capitalize()}: {finding.detail}"
    if finding.pins and finding.pins != (finding.node,):
        why += f". It comes of the rounding in {', '.join(finding.pins)}"
    if finding.heirs > 1:
        why += f". {finding.heirs} later tensors only inherit an error"
    return f"{finding.name}, from {finding.op_type} {finding.node}, {size}. {why}"


def trace_layers(
    reference: onnx.ModelProto,
    converted: onnx.ModelProto,
    feeds: Iterable[Mapping[str, np.ndarray]],
    precision: str,
) -> LayerTrace:
    """`reference` is the prepared original or another converted model.

    Each feed holds every input of both models. `precision` says what drift is no surprise.
    """
    check_choice("the precision", precision, tuple(LIMIT))
    steps, found, faded = Steps(reference, converted), dict[str, LayerFault](), dict[str, None]()
    inputs = [info.name for model in (reference, converted) for info in fed_inputs(model)]
    errors, errors_left, walk = dict[str, float](), dict[str, float](), None
    for feed in feeds:
        if missing := [name for name in inputs if name not in feed]:
            raise InputError(f"cannot compare the layers without the input {missing[0]}")
        walk = InputWalk(steps, {name: feed[name] for name in inputs}, precision)
        for worst, seen in (errors, walk.errors), (errors_left, walk.errors_left):
            worst.update({name: max(error, worst.get(name, 0)) for name, error in seen.items()})
        for finding in walk.findings:
            earlier = found.get(finding.name, finding)
            pins = tuple(dict.fromkeys((*earlier.pins, *finding.pins)))
            found[finding.name] = replace(max(earlier, finding, key=lambda f: f.error), pins=pins)
        faded.update(dict.fromkeys(walk.faded))
    if not walk:
        raise InputError("cannot compare the layers without an image")
    findings = tuple(found[name] for name in steps.by_name if name in found)
    return LayerTrace(precision, findings, errors, errors_left, tuple(walk.ends), tuple(faded))
