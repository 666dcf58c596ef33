"""Counts the images whose detections a limit may have cut short."""

from __future__ import annotations

from dataclasses import dataclass, field

from boxforge.detecting.results import ImageDetections
from boxforge.rules import NmsRules


@dataclass
class _Images:
    count: int = 0
    first: str = ""

    def add(self, name: str) -> None:
        self.count, self.first = self.count + 1, self.first or name


@dataclass
class FilledLimits:
    rules: NmsRules
    #: An engine's limits rise only when it is converted again.
    is_built_in: bool
    _full: _Images = field(default_factory=_Images)
    _overflowed: _Images = field(default_factory=_Images)

    def add(self, found: ImageDetections) -> None:
        if found.full:
            self._full.add(found.name)
        if found.overflowed:
            self._overflowed.add(found.name)

    def warnings(self) -> list[str]:
        how = "convert with a higher" if self.is_built_in else "raise"
        cap = f"had more candidates than the cap of {self.rules.max_candidates}"
        return [
            f"{images.count} of the images {what}, such as {images.first}, so objects may be "
            f"missing: {how} {flag}"
            for images, what, flag in [
                (self._overflowed, cap, "--max-candidates"),
                (self._full, f"filled the limit of {self.rules.max_det} detections", "--max-det"),
            ]
            if images.count
        ]
