"""Counts the images that filled a limit, beyond which objects are lost on both sides alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from boxforge.detections import Decoded
from boxforge.rules import NmsRules


@dataclass
class Filled:
    """The number of images that filled each of one side's limits."""

    max_det: int = 0
    max_candidates: int = 0
    #: The most candidates that an image had, as far as a side shows them.
    most_candidates: int = 0

    def add(self, detections: int, candidates: int, overflowed: bool, rules: NmsRules) -> None:
        self.max_det += detections >= rules.max_det
        self.most_candidates = max(self.most_candidates, candidates)
        # Without suppression, a cap that leaves max_det of them loses nothing.
        can_lose = rules.suppression != "none" or rules.max_candidates < rules.max_det
        self.max_candidates += can_lose and (overflowed or candidates >= rules.max_candidates)

    def sentences(self, images: int) -> Iterator[str]:
        for name, count in ("max_det", self.max_det), ("max_candidates", self.max_candidates):
            if count:
                yield (
                    f"{count} of {images} images filled {name}, so objects may be missing: "
                    f"raise --{name.replace('_', '-')} or --score-threshold"
                )


def count_candidates(decoded: Decoded | None, rules: NmsRules) -> int:
    """0 where they are not shown."""
    if not decoded:
        return 0
    passing = decoded.scores > np.float32(rules.score_threshold)
    if rules.multi_label:
        of_class = passing.sum(axis=0)
    else:
        of_class = np.bincount(decoded.scores[passing.any(axis=1)].argmax(axis=1))
    return int(of_class.clip(0, decoded.class_cap or None).sum())
