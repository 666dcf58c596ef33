"""The precision that each part of a model was given, as text and as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from boxforge.calib.budget.recall import LEAST_RECALL, Recall, ask_for_images
from boxforge.calib.fp16.lowering import GEOMETRY, PinnedNode
from boxforge.calib.int8.cache import CLASSIC, Calibration
from boxforge.feeding import Sample

RETURNED = "the budget returned it"
_REASONS_SHOWN = 8


@dataclass(frozen=True)
class PlannedLayer:
    name: str
    op_type: str
    precision: str
    multiply_adds: int
    #: Why it is not INT8.
    reason: str | None
    #: Its distortion of the detections when it alone is INT8, if the layers were ranked.
    effect: float | None


@dataclass(frozen=True)
class Budget:
    """How it held on images that neither the calibration nor the search saw."""

    max_drop: float
    images: int
    drop: float
    drop_error: float
    recall: Recall

    def describe(self) -> str:
        return (
            f"an estimated AP drop of {self.drop:.4f} +- {self.drop_error:.4f} on {self.images} "
            f"unseen images, against a budget of {self.max_drop:g}"
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"recall": self.recall.to_json()}


@dataclass(frozen=True)
class Plan:
    precision: str = "fp32"
    pinned: tuple[PinnedNode, ...] = ()
    #: What the ranges were observed on, in words.
    ranges_from: str | None = None
    layers: tuple[PlannedLayer, ...] = ()
    method: str | None = None
    calibration: Calibration | None = None
    max_drop: float | None = None
    budget: Budget | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    #: The samples that may judge it, where those are not all.
    unseen: tuple[Sample, ...] | None = None

    @property
    def int8_share(self) -> float:
        """Of the layers' multiply-adds."""
        in_int8 = sum(one.multiply_adds for one in self.layers if one.precision == "int8")
        return in_int8 / max(sum(one.multiply_adds for one in self.layers), 1)

    @property
    def failures(self) -> list[str]:
        if self.max_drop is not None and self.layers and not self.int8_share:
            return [f"no layer can be INT8 within a budget of {self.max_drop:g}"]
        if not (budget := self.budget):
            return []
        if budget.drop > budget.max_drop:
            return [f"the budget does not hold: {budget.describe()}"]
        if not budget.recall.holds():
            return [
                f"the budget does not hold: INT8 finds only {budget.recall.describe()}, "
                f"under {LEAST_RECALL:.0%}"
            ]
        if shortfall := budget.recall.shortfall(budget.images):
            return [f"too little evidence to judge the budget: {shortfall}"]
        if budget.drop_error > budget.max_drop > 0:
            more = budget.images * ((budget.drop_error / budget.max_drop) ** 2 - 1)
            doubt = f"{budget.describe()}. {ask_for_images(more)}"
            return [f"too little evidence to judge the budget: {doubt}"]
        return []

    def lines(self, has_nms: bool = True) -> list[str]:
        return [
            *self._int8_lines(", with decode and NMS in FP32" * has_nms),
            *self._pin_lines(),
            *self.notes,
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "ranges_from": self.ranges_from,
            "method": self.method,
            "int8_share": self.int8_share,
            "layers": [asdict(one) for one in self.layers],
            "budget": self.budget and self.budget.to_json(),
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def _int8_lines(self, tail: str) -> Iterator[str]:
        if not self.layers:
            yield f"FP16{tail}"
            yield from [f"ranges from {self.ranges_from}"] * bool(self.ranges_from)
            return
        count = sum(one.precision == "int8" for one in self.layers)
        yield (
            f"INT8 in {count} of {len(self.layers)} layers, {self.int8_share:.1%} of the "
            f"multiply-adds; FP16 elsewhere{tail}"
        )
        by = "" if self.method == CLASSIC else f" by {self.method}"
        yield f"ranges{by} from {self.ranges_from}"
        left = [(one.name, one.reason) for one in self.layers if one.precision == "fp16"]
        yield from _grouped(left, "FP16")
        yield from [self.budget.describe()] if self.budget else []

    def _pin_lines(self) -> Iterator[str]:
        return _grouped([(n.name, n.reason) for n in self.pinned if n.reason != GEOMETRY], "FP32")


def _grouped(nodes: list[tuple[str, Any]], precision: str) -> Iterator[str]:
    counts, firsts = Counter(reason for _, reason in nodes), {why: n for n, why in nodes[::-1]}
    for reason, count in list(counts.items())[:_REASONS_SHOWN]:
        more = f", like {count - 1} more" * (count > 1)
        yield f"{firsts[reason]} stays {precision}{more}: {reason}"
    if rest := sum(list(counts.values())[_REASONS_SHOWN:]):
        yield f"{rest} more stay {precision}"
