"""How a comparison is to be made, beyond its two sides and its images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from boxforge._util.validators import check_choice
from boxforge.errors import InputError
from boxforge.files.writing import StrPath
from boxforge.preprocessing import Preprocessing
from boxforge.verify.sides.converted import RUNNERS
from boxforge.verify.tolerance import TOLERANCES, Tolerance, changed, parse_tolerance

ToleranceLike = str | Sequence[str] | Mapping[str, float] | None
Size = int | str | Sequence[int]


@dataclass(frozen=True)
class Settings:
    #: The precision whose tolerances apply, if not that of the sides, and changes to them.
    precision: str | None = None
    changes: Mapping[str, float] = field(default_factory=dict)
    layers: bool = False
    #: Heights and widths to try a dynamic model at, besides the usual one.
    sizes: tuple[tuple[int, int], ...] = ()
    runner: str = "both"
    save_reference: Path | None = None
    save_results: Path | None = None

    @classmethod
    def checked(
        cls,
        tolerance: ToleranceLike = None,
        layers: bool = False,
        sizes: Sequence[Size] | None = None,
        runner: str = "both",
        save_reference: StrPath | None = None,
        save_results: StrPath | None = None,
    ) -> Settings:
        if isinstance(sizes, (int, str)):
            raise InputError(f"sizes must be a list, such as [{sizes!r}]")
        checked = [Preprocessing.from_dict({"size": size}).size for size in sizes or ()]
        precision, changes = parse_tolerance(tolerance)
        return cls(
            precision=precision,
            changes=changes,
            layers=layers,
            sizes=tuple(filter(None, checked)),
            runner=check_choice("--runner", runner, RUNNERS),
            save_reference=None if save_reference is None else Path(save_reference),
            save_results=None if save_results is None else Path(save_results),
        )

    def tolerance_for(self, precision: str) -> Tolerance:
        return changed(TOLERANCES[self.precision or precision], self.changes)
