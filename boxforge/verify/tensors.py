"""Compares the outputs that hold no detections, such as mask prototypes, value by value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from boxforge.graph_rewrite.overlaps import OutputComparison

_MOST_SAVED = 1 << 14


def thinned(tensor: np.ndarray) -> np.ndarray:
    """The values that saved results hold: all, or a fixed draw of them."""
    flat = tensor.reshape(-1)
    if len(flat) <= _MOST_SAVED:
        return flat
    return flat[np.arange(_MOST_SAVED) * 2_654_435_761 % len(flat)]


def compare_tensors(
    original: Mapping[str, np.ndarray], found: Mapping[str, np.ndarray], share: float, thin: bool
) -> list[OutputComparison]:
    if thin:
        original, found = ({n: thinned(a) for n, a in one.items()} for one in (original, found))
    return [compare_tensor(name, due, found.get(name), share) for name, due in original.items()]


def compare_tensor(
    name: str, original: np.ndarray, found: np.ndarray | None, share: float
) -> OutputComparison:
    """A value may differ by `share` of the largest. Of labels, that share may differ at all."""
    if found is None or found.shape != original.shape:
        return OutputComparison(name, np.inf, 0.0, original.size, False)
    if original.dtype.kind != "f":
        differing = float((original != found).sum() / max(original.size, 1))
        return OutputComparison(name, differing, share, original.size, differing <= share)
    with np.errstate(invalid="ignore"):
        is_same = (original == found) | (np.isnan(original) & (found != found))
        gaps = np.where(is_same, 0, np.abs(original - found))
    largest = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
    allowed = share * float(np.abs(original[np.isfinite(original)]).max(initial=1))
    return OutputComparison(name, largest, allowed, original.size, largest <= allowed)


def totals(comparisons: Iterable[OutputComparison]) -> list[OutputComparison]:
    """One for each output: its worst, with the number of values of them all."""
    groups: dict[str, list[OutputComparison]] = {}
    for one in comparisons:
        groups.setdefault(one.name, []).append(one)
    worst = [
        max(group, key=lambda c: (not c.passed, c.largest_difference)) for group in groups.values()
    ]
    return [replace(one, compared=sum(c.compared for c in groups[one.name])) for one in worst]
