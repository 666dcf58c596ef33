"""The builder's nested phases as one percentage."""

from __future__ import annotations

from collections.abc import Callable


class Phases:
    """It has the methods of TensorRT's IProgressMonitor. The percentage never goes back."""

    def __init__(self, report: Callable[[int], None]) -> None:
        self._report, self._reported = report, -1
        #: For each open phase: where it starts, the width of a step, and the steps done.
        self._open: dict[str, tuple[float, float, int]] = {}

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        start, width, done = self._open.get(parent_phase or "", (0.0, 100.0, 0))
        self._open[phase_name] = start + width * done, width / max(num_steps, 1), 0

    def step_complete(self, phase_name: str, step: int) -> bool:
        start, width, _ = self._open.get(phase_name, (0.0, 0.0, 0))
        self._open[phase_name] = start, width, step + 1
        if (percent := min(int(start + width * (step + 1)), 99)) > self._reported:
            self._reported = percent
            self._report(percent)
        return True

    def phase_finish(self, phase_name: str) -> None:
        self._open.pop(phase_name, None)
