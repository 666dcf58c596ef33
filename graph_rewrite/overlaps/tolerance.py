"""How far a subgraph may be from the oracle, and how to tell the user how far it is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from boxforge.graph_rewrite.overlaps.layout import MEASURES
from boxforge.graph_rewrite.overlaps.scenes import PIXELS

#: A constant up to this size guards against rounding; it is no rule.
TINY = 1.001e-4
#: A difference of this size is worth telling.
NOTABLE = 1e-3
#: The most that counts as an epsilon where it is added to the overlap itself.
_TINY_SHARE = 1.001e-5
_ROUNDING = float(np.finfo(np.float32).eps)


class Pairs(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    #: The overlap that the subgraph gave.
    got: np.ndarray


def joined(each: Iterable[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*each, strict=True)))


@np.errstate(all="ignore")
def faults(pairs: Pairs, measure: str, epsilon: float, dtype: np.dtype) -> np.ndarray:
    """The pairs that are further off than float32 and the subgraph's own epsilon can explain."""
    a, b, got = pairs
    due, both = MEASURES[measure](a, b), np.stack([a, b])
    short, long = both[..., 2:4].min(axis=2), both[..., 2:4].max(axis=2)
    area, shortest = short * long, short.min(axis=0)
    reach = np.abs(both[..., :2]).max(axis=(0, 2)) + long.max(axis=0)
    floor = 4 * min(epsilon, _TINY_SHARE) + float(np.finfo(dtype).eps)
    if measure == "iou":
        # The shoelace formula multiplies coordinates, and subtracts the products.
        rounding = 8 * _ROUNDING * (8 + reach**2 / area.max(axis=0))
        # An epsilon meets lengths, and the cross products of edges that may be near parallel.
        skew = np.maximum(np.abs(np.sin(2 * (a[:, 4] - b[:, 4]))), 1e-6)
        guard = 8 * epsilon * (1 / shortest + 1 / (shortest**2 * skew))
        return ~(np.abs(got - due) <= floor + rounding + guard)
    # A thin box's determinant cancels.
    rounding = 4 * _ROUNDING * (4 + (long / short).max(axis=0) ** 2 + reach / shortest)
    # An epsilon meets variances, determinants, and the product of two determinants.
    least = shortest**2 / 12, (area.min(axis=0) / 12) ** 2, (area.prod(axis=0) / 144) ** 2
    allowed = floor + rounding + 2 * epsilon * sum(1 / one for one in least)
    # Compared before the last square root, which magnifies every error near 1.
    got = np.where(np.isnan(got) & ((1 - due) ** 2 <= allowed), due, got)
    return ~(np.abs((1 - got) * np.abs(1 - got) - (1 - due) ** 2) <= allowed)


def departures(pairs: Pairs, without_area: Pairs, measure: str, epsilon: float) -> list[str]:
    a, b, got = pairs
    error = np.nan_to_num(np.abs(got - MEASURES[measure](a, b)), nan=1.0)
    both = np.stack([a, b])
    short, long = both[..., 2:4].min(axis=(0, 2)), both[..., 2:4].max(axis=(0, 2))
    # Thin and far boxes lose digits in any float32 subgraph, which is no news.
    ordinary = (long < 6 * short) & (np.abs(both[..., :2]).max(axis=(0, 2)) < 5 * long)
    in_pixels, parallel = short >= PIXELS[0], a[:, 4] == b[:, 4]

    usual = error[ordinary & in_pixels & ~parallel].max(initial=0)
    notes = [f"the two differ by up to {usual:.1g} on ordinary boxes"]
    notable = ordinary & (error > max(NOTABLE, 2 * usual))
    if epsilon and (spoilt := short[notable & ~parallel]).size:
        notes.append(
            f"the subgraph's epsilon of {epsilon:.2g} distorts boxes with a side under about "
            f"{spoilt.max():.1g}, and the op has none"
        )
    if (errors := error[notable & in_pixels & parallel]).size:
        notes.append(f"the subgraph errs by up to {errors.max():.1g} where edges are parallel")
    if not (np.abs(without_area.got) <= NOTABLE).all():
        notes.append("unlike the subgraph, the op gives 0 for a zero or negative size")
    return notes
