"""What a converted model should detect: the original's result, in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner

from boxforge.detections import Decoded, Detections
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.levels import joined
from boxforge.models import open_session, with_outputs
from boxforge.oracle.nms import NO_QUIRKS, candidates, nms
from boxforge.rules import NmsRules
from boxforge.verify.compare import compare
from boxforge.verify.tolerance import TOLERANCES


@dataclass(frozen=True)
class Expected:
    detections: Detections
    decoded: Decoded
    #: Detections that the export gets wrong through one of its quirks.
    export_faults: int = 0


class Reference:
    def __init__(self, original: onnx.ModelProto, found: Recognition, rules: NmsRules) -> None:
        self._view, self._rules = found.decoded, rules
        self._source = found.source_nms if rules == found.rules else None
        self.description = "the original in onnxruntime"
        if not self._source:
            self.description = "the original's pre-NMS tensors in onnxruntime, and the NumPy oracle"
        exposed = with_outputs(joined(original, found.joins), found.decoded.table.names)
        # Integer kernels round in their own way, and onnxruntime would not pick the same for both.
        session = open_session(exposed, fuse_quantisers=False)
        self.runner = OnnxrtRunner(session, name="original")

    def expected(self, tensors: Mapping[str, np.ndarray], image: int) -> Expected:
        decoded = self._view.read(tensors, image)
        if not self._source:
            return Expected(nms(candidates(decoded, self._rules), self._rules), decoded)
        exported, quirks = self._source.view.read(tensors, image), self._source.proven.quirks
        if quirks == NO_QUIRKS:
            return Expected(exported, decoded)

        # The clean result stands in only where the quirks account for the export's own.
        ordered = candidates(decoded, self._rules)
        clean, quirky = nms(ordered, self._rules), nms(ordered, self._rules, quirks)
        faults = len(_identities(clean) ^ _identities(quirky))
        exact, plain = TOLERANCES["fp32"], replace(decoded, extras=None)
        if faults and not compare(quirky, exported, plain, self._rules, exact).has_faults:
            return Expected(clean, decoded, faults)
        return Expected(exported, decoded)


def _identities(found: Detections) -> set[tuple[int, int]]:
    return set(zip(np.asarray(found.anchors), found.classes, strict=True))
