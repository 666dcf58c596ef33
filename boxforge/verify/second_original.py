"""The second of two exports: read as the first one is if they are alike, or else on its own."""

from __future__ import annotations

from dataclasses import replace

import onnx

from boxforge.calib import precision_of
from boxforge.errors import InputError
from boxforge.graph_rewrite import Recognition, prepare, recognise
from boxforge.models import declared_shape
from boxforge.rules import NmsRules
from boxforge.verify.sides import OriginalSource, OtherExportSource, Source


class SecondOriginal:
    def __init__(self, stored: onnx.ModelProto, first: onnx.ModelProto, found: Recognition) -> None:
        """`found` is the first one's."""
        self._stored, self._own = stored, None
        prepared = prepare(stored)
        is_alike = _same_outputs(stored, first) and "lower_foreign_nms" not in prepared.passes
        try:
            own = recognise(prepared.model, prepared.described)
        except InputError:
            if is_alike:  # What is wrong with it is for the comparison to show.
                return
            raise
        # One exporter gives the output the same name, whatever is in it.
        if not is_alike or _kind(own) != _kind(found):
            self._own = prepared.model, own

    @property
    def own_rules(self) -> NmsRules | None:
        return self._own[1].rules if self._own and self._own[1].source_nms else None

    def source(self, first: OriginalSource, file: str) -> Source:
        if not self._own:
            return OtherExportSource(self._stored, first, file)
        second = OriginalSource(*self._own, self.own_rules or first.facts.rules, file=file)
        precision = precision_of(self._stored, first.model)
        second.names = ["second model"]
        second.facts = replace(second.facts, anchor_space=None, precision=precision)
        return second


def _kind(found: Recognition) -> tuple[object, ...]:
    return bool(found.source_nms), found.decoded.columns.rotated, found.class_count


def _same_outputs(first: onnx.ModelProto, second: onnx.ModelProto) -> bool:
    ours, theirs = ({n.name: declared_shape(n) for n in m.graph.output} for m in (first, second))
    return ours.keys() == theirs.keys() and not any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for name, shape in ours.items()
        for a, b in zip(shape, theirs[name], strict=False)
    )
