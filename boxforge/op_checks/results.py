"""What `check_op` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from boxforge.op_checks.faults import Cause


class Failure(NamedTuple):
    cause: Cause
    #: The cause, the evidence and the smallest case.
    message: str


@dataclass
class Subject:
    """An op, or the whole model. Its check ends at the first failure."""

    name: str
    #: What has passed, each with a heading.
    lines: list[tuple[str, str]] = field(default_factory=list)
    failure: Failure | None = None


@dataclass(frozen=True)
class OpCheck:
    subjects: list[Subject]
    #: What ran on what, and what did not run.
    notes: list[tuple[str, str]]

    @property
    def failures(self) -> list[str]:
        return [f"{one.name}: {one.failure.message}" for one in self.subjects if one.failure]

    @property
    def passed(self) -> bool:
        return not self.failures

    def sections(self) -> list[tuple[str, list[str]]]:
        sections: list[tuple[str, list[str]]] = []
        rows = [row for one in self.subjects for row in (("Checking", one.name), *one.lines)]
        for heading, line in (*rows, *self.notes):
            if not sections or sections[-1][0] != heading:
                sections.append((heading, []))
            sections[-1][1].append(line)
        return sections
