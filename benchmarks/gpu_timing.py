"""Times the sides of a piece of work on a GPU, in each form in which they may be called."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import OURS, measure, wall_clock
from boxforge.errors import reason_of

Run = Callable[[], Any]

#: A graph's own launch takes microseconds, which a layer of an engine shares with all the others.
CALLS_IN_A_GRAPH = 10
#: In milliseconds. A side that takes longer gets few runs.
_SLOW = 2
_AS_A_LAYER, _ALONE, _EAGER, _HOST = _FORMS = ("As a layer", "Graph alone", "Eager", "Host")


def print_header() -> None:
    print("\nMedians in microseconds. Ratios are as a layer, or else eager.\n")
    print("| Work | Side |", *(f"{form} |" for form in _FORMS), "Over ours |")
    print("|---" * (len(_FORMS) + 3) + "|")


def _event_clock(run: Run) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _host_clock(run: Run) -> float:
    """Until the call returns, for a GPU that is idle."""
    torch.cuda.synchronize()
    return wall_clock(run)


def _captured(run: Run, calls: int) -> Run:
    """Replays `run` as a CUDA graph, and returns the tensors that the graph writes."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # torch.cuda.graph would collect garbage each time.
        graph.capture_begin()
        try:
            for _ in range(calls):
                outputs = run()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


class Work:
    """The rows of one piece of work. Each side is checked, in every form in which it is timed."""

    def __init__(self, title: str, device: torch.device) -> None:
        self._title, self._on_gpu = title, device.type == "cuda"
        self._runs: dict[str, dict[str, Run]] = {form: {} for form in _FORMS}
        torch.cuda.empty_cache()  # Of the earlier work's graphs.

    def add(self, name: str, run: Run, is_right: Callable[[Any], bool], graph: bool = True) -> None:
        """A peer that fails is named and left out; a failure of ours ends the benchmark."""
        try:
            forms = {_EAGER: run}
            if is_right(run()) and graph and self._on_gpu:
                forms |= {_AS_A_LAYER: _captured(run, CALLS_IN_A_GRAPH), _ALONE: _captured(run, 1)}
            if not all(is_right(timed()) for timed in forms.values()):
                raise RuntimeError("it gives a wrong result")
        except RuntimeError as error:
            print(f"{self._title}: {name}: {reason_of(error)}", file=sys.stderr)
            if name.startswith(OURS):
                raise
            return
        if self._on_gpu and name.startswith(OURS):
            forms[_HOST] = run
        for form, timed in forms.items():
            self._runs[form][name] = timed

    def report(self) -> None:
        """The first side is the one that the others are divided by."""
        times = {}
        for form, runs in self._runs.items():
            clock = _host_clock if form == _HOST else _event_clock if self._on_gpu else wall_clock
            calls = CALLS_IN_A_GRAPH if form == _AS_A_LAYER else 1
            for name, taken in measure(runs, clock, _SLOW).items():
                times[name, form] = taken.p50 * 1000 / calls
        ours, *_ = names = list(self._runs[_EAGER])
        for name in names:
            cells = [f"{times[name, form]:.1f}" if (name, form) in times else "" for form in _FORMS]
            form = _AS_A_LAYER if (name, _AS_A_LAYER) in times else _EAGER
            ratio = "" if name == ours else f"{times[name, form] / times[ours, form]:.2f}"
            title = self._title if name == ours else ""
            print("|", " | ".join([title, name, *cells, ratio]), "|", flush=True)
