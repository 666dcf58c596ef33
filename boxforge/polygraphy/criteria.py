"""What a comparison of detections goes by: taken from a model, or given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boxforge.artifact.model import Record, checked_overrides
from boxforge.calib import precision_of
from boxforge.calib.detecting import nms_op_of
from boxforge.ops.nms_common import rules_of
from boxforge.polygraphy.sources import ModelLike, engine_at, model_from
from boxforge.preprocessing import check_choice
from boxforge.rules import NmsRules
from boxforge.verify.tolerance import TOLERANCES, Tolerance, changed, parse_tolerance

#: Or what `--tolerance` takes: a precision and KEY=VALUE, as words or as a mapping of the keys.
ToleranceLike = Tolerance | str | Sequence[str] | Mapping[str, float] | None


@dataclass(frozen=True)
class Criteria:
    precision: str
    tolerance: Tolerance
    #: Without them, no difference can be told to be borderline.
    rules: NmsRules | None
    #: From the units of det_boxes to pixels, along x and along y.
    to_pixels: tuple[float, float]

    @classmethod
    def of(
        cls,
        model: ModelLike | None,
        precision: str | None,
        tolerance: ToleranceLike,
        rules: NmsRules | Mapping[str, Any] | None,
    ) -> Criteria:
        own_precision, own_rules, units = "fp32", None, None
        if model is not None and (engine := engine_at(model)):
            own_precision, own_rules = engine.precision, engine.rules
            units = Record.of(engine.model).box_units
        elif model is not None:
            op = nms_op_of(model := model_from(model))
            own_precision = precision_of(model, model)
            own_rules, units = rules_of(op.values) if op else None, Record.of(model).box_units
        named, changes = parse_tolerance(None if isinstance(tolerance, Tolerance) else tolerance)
        precision = check_choice("the precision", named or precision or own_precision, TOLERANCES)
        if isinstance(rules, Mapping):
            rules = replace(own_rules or NmsRules(), **checked_overrides(rules))
        if not isinstance(tolerance, Tolerance):
            tolerance = changed(TOLERANCES[precision], changes)
        x, y = units or (1, 1)
        return cls(precision, tolerance, rules or own_rules, (1 / x, 1 / y))
