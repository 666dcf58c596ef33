"""What a converted model should detect: the original's result, in onnxruntime."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner

from boxforge import arrays
from boxforge.detections import Decoded, Detections
from boxforge.graph_rewrite import Recognition
from boxforge.graph_rewrite.detector.levels import joined
from boxforge.models import open_session, with_outputs
from boxforge.oracle.nms import NO_QUIRKS, candidates, nms
from boxforge.rules import ExportQuirks, NmsRules
from boxforge.verify.before_nms import Anchors
from boxforge.verify.compare import compare
from boxforge.verify.tolerance import TOLERANCES


@dataclass(frozen=True)
class Expected:
    detections: Detections
    decoded: Decoded
    #: Detections that the export gets wrong through one of its quirks.
    export_faults: int = 0
    every_anchor: Anchors | None = None


class Reference:
    def __init__(
        self,
        original: onnx.ModelProto,
        found: Recognition,
        rules: NmsRules,
        exposed: Iterable[str] = (),
        lowest: float = -np.inf,
    ) -> None:
        """The anchors that score no more than `lowest` are left out of `Expected.decoded`."""
        self._view, self._rules, self._lowest = found.decoded, rules, lowest
        self._source = found.source_nms if rules == found.rules else None
        self.description = "the original in onnxruntime"
        if not self._source:
            self.description = "the original's pre-NMS tensors in onnxruntime, and the NumPy oracle"
        opened = with_outputs(joined(original, found.joins), [*found.decoded.table.names, *exposed])
        # Integer kernels round in their own way, and onnxruntime would not pick the same for both.
        session = open_session(opened, fuse_quantisers=False)
        self.runner = OnnxrtRunner(session, name="original")

    def expected(self, tensors: Mapping[str, np.ndarray], image: int) -> Expected:
        whole = self._view.read(tensors, image)
        best = np.fmax.reduce(whole.scores, axis=1)
        rows = np.flatnonzero(best > self._lowest)
        extras = None if whole.extras is None else whole.extras[rows]
        decoded = replace(whole, boxes=whole.boxes[rows], scores=whole.scores[rows], extras=extras)
        every = Anchors(np.arange(len(best)), whole.boxes, best)
        expected = self._after_nms(tensors, image, decoded)
        kept = expected.detections
        if extras is not None and kept.anchors is not None:
            kept = replace(kept, extras=extras[kept.anchors])
        return replace(expected, detections=kept, every_anchor=every)

    def _after_nms(
        self, tensors: Mapping[str, np.ndarray], image: int, decoded: Decoded
    ) -> Expected:
        if not self._source:
            return Expected(nms(candidates(decoded, self._rules), self._rules), decoded)
        exported, quirks = self._source.view.read(tensors, image), self._source.proven.quirks
        return corrected(exported, decoded, self._rules, quirks)


def corrected(
    exported: Detections, decoded: Decoded, rules: NmsRules, quirks: ExportQuirks
) -> Expected:
    """The clean result stands in only where the quirks account for the export's own."""
    if quirks == NO_QUIRKS:
        return Expected(exported, decoded)
    ordered = candidates(decoded, rules)
    if _is_unharmed(exported, ordered, rules):
        return Expected(exported, decoded)
    clean = nms(ordered, rules)
    exact, plain = TOLERANCES["fp32"], replace(decoded, extras=None)
    for seen in _as_the_export_sees(ordered, quirks):
        quirky = nms(seen, rules, quirks)
        quirky = replace(quirky, boxes=decoded.boxes[np.asarray(quirky.anchors)])
        faults = len(_identities(clean) ^ _identities(quirky))
        if faults and not compare(quirky, exported, plain, rules, exact).has_faults:
            return Expected(clean, decoded, faults)
    return Expected(exported, decoded)


def _as_the_export_sees(ordered: Detections, quirks: ExportQuirks) -> Iterator[Detections]:
    """The candidates, and then with the digits that float32 leaves beside a class's offset."""
    yield ordered
    if quirks.class_offset:
        shifted = [1, 1, 0, 0, 0] if ordered.boxes.shape[1] == 5 else [1, 1, 1, 1]
        offsets = np.outer(ordered.classes * quirks.class_offset, shifted)
        yield replace(ordered, boxes=(ordered.boxes + offsets).astype(np.float32) - offsets)


def _is_unharmed(exported: Detections, ordered: Detections, rules: NmsRules) -> bool:
    """The quick kernels may say so, since the export's own result is then the reference."""
    if rules.max_per_class:
        return False
    kept = arrays.nms(
        ordered.boxes, ordered.scores, rules.iou_threshold, max_det=rules.max_det,
        classes=None if rules.class_agnostic else ordered.classes, overlap=rules.overlap,
        suppression=rules.suppression,
    )  # fmt: skip
    return len(kept) == len(exported) and np.array_equal(ordered.scores[kept], exported.scores)


def _identities(found: Detections) -> set[tuple[int, int]]:
    return set(zip(np.asarray(found.anchors), found.classes, strict=True))
