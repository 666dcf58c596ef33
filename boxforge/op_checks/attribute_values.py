"""The attribute values to try."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxforge._util.spelling import hint
from boxforge.errors import InputError
from boxforge.ops.schema import Attribute, Op, Values

#: A bound beyond these only says "any", and is not tried.
_WIDEST_FLOAT, _WIDEST_INT = 1e6, 2**31 - 2
_USUAL_SPAN, _RANDOM_SETTINGS, _ATTEMPTS = 8, 4, 500


def fixed_values(ops: Sequence[Op], given: Values) -> dict[str, dict[str, Any]]:
    """For each op, those of `given` that it has. Text is read as the attribute's kind."""
    known = {one.name for op in ops for one in op.attributes}
    if unknown := sorted(set(given) - known):
        names = ", ".join(sorted(known)) or "none"
        raise InputError(
            f"no op here has the attribute {unknown[0]!r}. They have: {names}"
            + hint(unknown[0], known)
        )
    return {
        op.name: {
            one.name: one.check(_parsed(one, given[one.name]))
            for one in op.attributes
            if one.name in given
        }
        for op in ops
    }


def _parsed(attribute: Attribute, value: Any) -> Any:
    if isinstance(value, str) and attribute.kind != "choice":
        with contextlib.suppress(ValueError):
            numbers = [(int if "int" in attribute.kind else float)(one) for one in value.split(",")]
            return numbers if attribute.kind.endswith("s") or len(numbers) > 1 else numbers[0]
    return value


def draw_values(op: Op, fixed: Values, rng: np.random.Generator) -> list[dict[str, Any]]:
    """The defaults first, then each notable value of each attribute, then random ones."""
    free, refusals = [one for one in op.attributes if one.name not in fixed], []

    def completed(start: Values, chosen: Values) -> dict[str, Any] | None:
        """What `start` lacks is random. So is the rest of it, if the op refuses that."""
        for attempt in range(_ATTEMPTS):
            drawn = {one.name: _random(one, rng) for one in free}
            kept = start if attempt < _ATTEMPTS // 2 else {}
            try:
                return op.check_attributes({**drawn, **kept, **chosen, **fixed})
            except InputError as error:
                refusals.append(error)
        return None

    usual = completed({one.name: one.default for one in free if one.default is not None}, {})
    if usual is None:
        raise InputError(
            f"{op.name} accepts no attributes that were tried: {refusals[0]}. Use --set"
        )
    found = [usual]
    found += filter(None, (completed(usual, {a.name: v}) for a in free for v in _notable(a)))
    found += filter(None, (completed({}, {}) for _ in range(_RANDOM_SETTINGS)))
    return list({tuple(one.items()): one for one in found}.values())


def _notable(attribute: Attribute) -> list[Any]:
    if attribute.kind == "choice":
        return list(attribute.choices)
    kind, widest = (int, _WIDEST_INT) if "int" in attribute.kind else (float, _WIDEST_FLOAT)
    numbers = [
        kind(one)
        for one in dict.fromkeys([attribute.low, attribute.high, 0, 1, -1])
        if attribute.low <= one <= attribute.high and abs(one) <= widest
    ]
    if not attribute.kind.endswith("s"):
        return numbers
    lengths = 1, min(attribute.max_length, _USUAL_SPAN)
    return [(one,) * lengths[index % 2] for index, one in enumerate(numbers)]


def _random(attribute: Attribute, rng: np.random.Generator) -> Any:
    if attribute.kind == "choice":
        return attribute.choices[rng.integers(len(attribute.choices))]
    low, high, is_whole = attribute.low, attribute.high, "int" in attribute.kind
    if high - low > 32 * _USUAL_SPAN:
        middle = np.clip(np.mean(attribute.default or 0), low, high)
        span = max(_USUAL_SPAN, abs(middle) / 2)
        low, high = max(low, middle - span), min(high, middle + span)
    count = rng.integers(min(attribute.max_length, _USUAL_SPAN)) + 1
    if is_whole:
        numbers = rng.integers(np.ceil(low), np.floor(high) + 1, count).tolist()
    else:
        numbers = [min(max(float(f"{n:.3g}"), low), high) for n in rng.uniform(low, high, count)]
    return numbers if attribute.kind.endswith("s") else numbers[0]
