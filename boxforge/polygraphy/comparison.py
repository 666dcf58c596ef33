"""Compares two runners' detections as sets, for Polygraphy's `compare_func`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from polygraphy.logger import G_LOGGER, LogMode

from boxforge._util.types import Tensors
from boxforge.artifact.model import (
    DETECTION_OUTPUTS,
    NUM_DETS,
    NUM_OVERFLOW,
)
from boxforge.files.writing import StrPath
from boxforge.polygraphy.runner_pair import (
    ROWS,
    RunnerPair,
    arrays_of,
    log_result,
)
from boxforge.polygraphy.sources import Criteria, ModelLike, reported
from boxforge.rules import NmsRules
from boxforge.verify.judge.tensors import compare_output, describe_output
from boxforge.verify.settings import ToleranceLike
from boxforge.verify.tolerance import Tolerance

#: The keys of the result for the detections. They name no output, or Polygraphy would plot it.
THIS_ITERATION, ALL_ITERATIONS = "det_* as sets", "det_* over all iterations"
_for_scripts: dict[str, CompareDetections] = {}


class CompareDetections:
    """The first result is the reference. An instance keeps totals, so it serves one comparison.

    The NMS rules, the precision and the units of the boxes are those of `model`, a converted model
    or an engine. `tolerance` and `rules` may be mappings of only the fields to change.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        precision: str | None = None,
        tolerance: Tolerance | ToleranceLike = None,
        rules: NmsRules | Mapping[str, Any] | None = None,
    ) -> None:
        with reported():
            self._criteria = Criteria.of(model, precision, tolerance, rules)
        self._pairs: dict[tuple[Any, ...], RunnerPair] = {}

    def __call__(self, reference: Any, found: Any) -> OrderedDict[str, Any]:
        """Of two IterationResults. Each value is true if what it stands for passes."""
        names = tuple(getattr(result, "runner_name", None) for result in (reference, found))
        first, second = arrays_of(reference), arrays_of(found)
        results = OrderedDict[str, Any]()
        if any(name in side for side in (first, second) for name in DETECTION_OUTPUTS):
            pair = self._pairs.setdefault(names, RunnerPair(self._criteria))
            results[THIS_ITERATION] = pair.compare(first, second)
            results[ALL_ITERATIONS] = pair.verdict
        else:
            G_LOGGER.warning("No det_* outputs: comparing value by value", mode=LogMode.ONCE)
        for name in {**first, **second}:
            if name in (NUM_DETS, *ROWS) and THIS_ITERATION in results:
                continue
            if name in first and name in second:
                results[name] = self._values_agree(name, first, second)
            else:
                G_LOGGER.warning(f"Only one side has the output {name}", mode=LogMode.ONCE)
        if not results:
            G_LOGGER.error("FAILED | The runners share no output, so nothing was checked")
            results[THIS_ITERATION] = False
        return results

    def _values_agree(self, name: str, first: Tensors, second: Tensors) -> bool:
        expected, found = first[name], second[name]
        if name == NUM_OVERFLOW:  # A candidate at the score threshold changes the count.
            expected, found = expected > 0, found > 0
        result = compare_output(name, expected, found, self._criteria.tolerance)
        line = describe_output(result)
        if expected.shape != found.shape:
            line = f"output {name} has shape {list(found.shape)}, not {list(expected.shape)}"
        log_result(result.passed, line)
        return bool(result.passed)


def for_script(
    model: StrPath | None = None,
    precision: str | None = None,
    tolerance: Tolerance | ToleranceLike = None,
    rules: NmsRules | Mapping[str, Any] | None = None,
) -> CompareDetections:
    """One instance for equal arguments, as Polygraphy imports a script anew for each iteration."""
    arguments = model, precision, tolerance, rules
    if (key := repr(arguments)) not in _for_scripts:
        _for_scripts[key] = CompareDetections(*arguments)
    return _for_scripts[key]
