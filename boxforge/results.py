"""What `rewrite` and `convert` return, and how each reads as text."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from boxforge.calib import PinnedNode
from boxforge.engine import Engine
from boxforge.graph_rewrite import Recognition
from boxforge.rules import NmsRules
from boxforge.verify import Verdict
from boxforge.verify.verdict import SideTotals

#: A heading and its lines.
Section = tuple[str, list[str]]


@dataclass(frozen=True)
class Rewrite:
    source: Path
    model: onnx.ModelProto
    found: Recognition
    rules: NmsRules
    overrides: dict[str, Any]
    precision: str
    pinned: tuple[PinnedNode, ...]

    def sections(self) -> list[Section]:
        head, origin = self.found.head, f"from {self.found.rules_origin}"
        if self.overrides:
            origin += f", with your {', '.join(self.overrides)}"
        precision = "FP16, with decode and NMS in FP32" if self.precision == "fp16" else "FP32"
        pinned = [f"{node.name} stays FP32: {node.reason}" for node in self.pinned]
        classes = f"{head.class_count} class{'es' * (head.class_count > 1)}"
        return [
            ("Head", [f"{classes}, {head.coding.describe()}"]),
            ("Replaced", [f"{self.found.tail_nodes} nodes with one op"]),
            ("Rules", [self.rules.describe(), origin]),
            ("Departures", list(self.found.departures)),
            ("Precision", [precision, *pinned]),
        ]


@dataclass(frozen=True)
class Conversion:
    rewrite: Rewrite
    engine: Engine
    verdict: Verdict
    folder: Path

    @property
    def failures(self) -> list[str]:
        return [*filter(None, [self.engine.error]), *self.verdict.failures]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def engine_ran(self) -> bool:
        return self.engine.runs_here and not self.verdict.sides[-1].error

    def sections(self) -> list[Section]:
        engine = [("Engine", list(self.engine.notes))]
        return self.rewrite.sections() + engine + verdict_sections(self.verdict)


def verdict_sections(verdict: Verdict) -> list[Section]:
    reference = [f"{verdict.reference}: {verdict.reference_detections} detections"]
    if verdict.export_faults:
        reference.append(f"{verdict.export_faults} corrected for faults of the export's own NMS")
    compared = [_totals(side) for side in verdict.sides]
    if verdict.precision == "fp16":
        compared.append("on the CPU, FP16 is simulated by rounding after every node")
    return [
        ("Images", [f"{verdict.images}, {verdict.preprocessing}"]),
        ("Reference", reference),
        ("Compared", compared),
    ]


def _totals(side: SideTotals) -> str:
    counts = [f"{side.matched} matched", *(f"{n} {cause}" for cause, n in side.causes.items())]
    if side.error:
        return f"{side.name}: did not run"
    if side.overflowed_images:
        counts.append(f"over its cap on candidates in {side.overflowed_images} images")
    drift = f"{side.largest_box_drift:.2g} px and {side.largest_score_drift:.2g} in score"
    return f"{side.name}: {', '.join(counts)}" + (f"; matches within {drift}" * bool(side.matched))
