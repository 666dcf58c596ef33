"""What `convert` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from boxforge._util.types import Section
from boxforge.artifact.manifest import Engine
from boxforge.engine.targets import Target
from boxforge.report.sections import verdict_sections
from boxforge.rewriting import Rewrite
from boxforge.verify.verdict import ENGINE_SIDE, FAILED, Verdict


@dataclass(frozen=True)
class Conversion:
    rewrite: Rewrite
    engine: Engine
    verdict: Verdict
    #: Where its files are: a subfolder of the one asked for, if it failed and that had passed.
    folder: Path
    target: Target | None = None

    @property
    def failures(self) -> list[str]:
        return [
            *filter(None, [self.engine.error]),
            *self.rewrite.failures,
            *self.verdict.failures,
        ]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def model_passed(self) -> bool:
        """Whether the checks on the CPU did."""
        failed = [check for check in self.verdict.checks if check.status == FAILED]
        return self.rewrite.passed and all(check.side == ENGINE_SIDE for check in failed)

    @property
    def engine_ran(self) -> bool:
        return self.engine.runs_here and self.verdict.engine_ran

    def sections(self) -> list[Section]:
        engine = [("Engine", list(self.engine.notes))]
        return self.rewrite.sections() + engine + verdict_sections(self.verdict)
