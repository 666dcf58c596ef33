"""The invariants that need runs of their own: other batches, and other sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from boxforge.errors import BoxforgeError, InputError
from boxforge.feeding import ImageFeeder
from boxforge.verify.checks import Check
from boxforge.verify.feeding import Feeder, group_of
from boxforge.verify.judging import Judge
from boxforge.verify.sides import Observation, Source
from boxforge.verify.verdict import SideTotals

BATCHES, SIZES = "alone and in a batch", "other sizes"
#: Every stride in use divides it.
_SIZE_STEP = 64


class Probes:
    """They use the image with the most detections."""

    def __init__(self, judge: Judge, feeder: Feeder) -> None:
        self._judge, self._feeder = judge, feeder
        self.busiest, self._most = 0, 0

    def consider(self, index: int, detections: int) -> None:
        if detections > self._most:
            self.busiest, self._most = index, detections

    def batches(self, source: Source) -> Iterator[Check]:
        """An image alone, or first in a fixed batch of its copies, against last among others."""
        if not source.is_live or source.batch == 1:
            reason = "it takes one image at a time" if source.is_live else "its results are saved"
            yield from (Check.skipped(BATCHES, name, reason) for name in source.names)
            return
        own, size = group_of(self._feeder, [self.busiest]), source.batch or 3
        others = [n for n in range(min(len(self._feeder.names), 3)) if n != self.busiest][:2]
        items = list(group_of(self._feeder, others).items) if others else [_mirrored(own.items[0])]
        mixed = replace(own, items=[*(items * size)[: size - 1], *own.items])
        try:
            alone = source.observe(own, as_reference=True)[-1][0]
            together = [side[-1] for side in source.observe(mixed)]
        except BoxforgeError as error:
            yield Check.failed(BATCHES, source.names[0], f"in a batch of {size}, {error}")
            return
        for name, got in zip(source.names, together, strict=True):
            where = f"as image {size} of a batch, against its result alone"
            yield self._check(BATCHES, name, where, alone, got, source)

    def check_takes_sizes(self, reference: Source, others: Sequence[Source]) -> None:
        obstacles = [_why_one_size(reference, one, self._feeder) for one in others]
        if all(obstacles):
            raise InputError(f"--size cannot be tried: {(obstacles or ['there is one side'])[0]}")

    def sizes(
        self, reference: Source, source: Source, asked: Sequence[tuple[int, int]]
    ) -> Iterator[Check]:
        feeder = self._feeder
        if obstacle := _why_one_size(reference, source, feeder):
            yield from (Check.skipped(SIZES, name, obstacle) for name in source.names)
            return
        assert isinstance(feeder, ImageFeeder)
        limited = [one for one in (source, reference) if one.size_limits]
        for height, width in asked or (limited[0].size_limits if limited else _usual_sizes(feeder)):
            where = f"at {width}x{height}"
            if not all(_takes(one, height, width) for one in limited):
                yield Check.skipped(SIZES, None, f"the engine was not built to run {where}")
                continue
            group = group_of(feeder.resized((height, width), self.busiest), [0])
            try:
                due = reference.observe(group, as_reference=True)[-1][0]
            except BoxforgeError as error:
                if asked:
                    yield Check.failed(SIZES, None, f"nothing was checked {where}: {error}")
                    continue
                yield Check.skipped(SIZES, None, f"the reference does not run {where}")
                continue
            try:
                sides = source.observe(group)
            except BoxforgeError as error:
                yield Check.failed(SIZES, source.names[0], f"{where}, {error}")
                continue
            for name, (got,) in zip(source.names, sides, strict=True):
                yield self._check(SIZES, name, where, due, got, source)

    def _check(
        self, check: str, side: str, where: str, due: Observation, got: Observation, source: Source
    ) -> Check:
        if due.broken:
            return Check.failed(
                check, side, f"{where}, what it is held to is invalid: {due.broken}"
            )
        totals, limit = SideTotals(side), self._judge.tolerance
        self._judge(self._feeder.names[self.busiest], due, got, source.facts, totals)
        # One image says little of shares and medians, so only a plain fault counts.
        if failure := next(totals.faults(limit), None):
            return Check.failed(check, side, f"{where}, {failure}")
        return Check.passed(check, side, f"{where}, {totals.matched} detections match")


def _takes(source: Source, height: int, width: int) -> bool:
    least, most = source.size_limits
    return least[0] <= height <= most[0] and least[1] <= width <= most[1]


def _why_one_size(reference: Source, source: Source, feeder: Feeder) -> str | None:
    image = feeder.resolved.image if isinstance(feeder, ImageFeeder) else None
    if not image or not (image.is_dynamic(2) or image.is_dynamic(3)):
        return "the input has one size"
    if not (reference.is_resizable and source.is_resizable):
        return "a side has one size"
    assert isinstance(feeder, ImageFeeder)
    return "ready tensors have one size" if feeder.samples[0].columns else None


def _usual_sizes(feeder: ImageFeeder) -> list[tuple[int, int]]:
    """A quarter of the area and about twice it. Neither is square, which would hide a swap."""
    image = feeder.resolved.image
    assert image

    def side(axis: int, factor: float, extra: int) -> int:
        usual = image.shape[axis]
        steps = max(round(usual * factor / _SIZE_STEP), 1) + extra
        return min(steps * _SIZE_STEP, 8192) if image.is_dynamic(axis) else usual

    return [(side(2, 0.5, 0), side(3, 0.5, 1)), (side(2, 1.4, 1), side(3, 1.4, 0))]


def _mirrored(item: object) -> object:
    if isinstance(item, dict):
        return {name: np.flip(one) if one.ndim > 2 else one for name, one in item.items()}
    return np.flip(item, -1) if isinstance(item, np.ndarray) and item.ndim else np.array(99)
