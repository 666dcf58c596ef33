"""Finds the caps on a selection's candidates, and the limits that only a larger input reaches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from boxforge.graph.op_kinds import MEASURING
from boxforge.graph.query import ancestors
from boxforge.graph_rewrite.detector.nms.accounting import Findings
from boxforge.graph_rewrite.detector.nms.probe import NmsProbe
from boxforge.graph_rewrite.unrecognised import UnrecognisedError
from boxforge.rules import NmsRules

_STEP = 2.0**-24


@dataclass(frozen=True)
class Caps:
    """0 is no cap."""

    candidates: int = 0
    #: By their best score, where every class of an anchor is a candidate.
    anchors: int = 0
    each_class: int = 0


def read_caps(probe: NmsProbe, rankings: Sequence[gs.Node]) -> Caps:
    """What each TopK ahead of suppression limits, from a run in which everything passes."""
    if not rankings:
        return Caps()
    maker, columns = probe.maker, probe.maker.columns
    # Each score says which anchor and class it belongs to.
    ranks = maker.rng.permutation(np.arange(maker.anchors * maker.class_count, dtype=np.int32))
    owners, table = np.empty_like(ranks), maker.table(maker.scattered(0))
    owners[ranks] = np.arange(len(ranks), dtype=np.int32)
    table[:, columns.score_columns] = (
        1 - (ranks.reshape(maker.anchors, -1) + 1).astype("f4") * _STEP
    )
    del ranks
    if columns.objectness is not None:
        table[:, columns.objectness] = 1
    names = [tensor.name for node in rankings for tensor in node.inputs]
    values = probe.span.run(names, probe.feeds([table]))

    candidates, anchors, each_class = list[int](), list[int](), dict[int, int]()
    for node in rankings:
        kept = int(node.attrs.get("k") or values[node.inputs[1].name].item())
        scores = np.moveaxis(values[node.inputs[0].name], node.attrs.get("axis", -1), -1)
        if kept >= scores.shape[-1]:
            continue
        lanes = scores.reshape(-1, scores.shape[-1])
        for lane in lanes[: maker.class_count]:
            positions = np.rint((1 - lane[lane > 0].astype(np.float64)) / _STEP).astype(int) - 1
            rows, classes = np.divmod(owners[positions.clip(0, len(owners) - 1)], maker.class_count)
            distinct_rows = np.count_nonzero(np.bincount(rows))
            if min(maker.class_count, len(rows)) > 1 and (classes == classes[0]).all():
                each_class[classes[0]] = min(kept, each_class.get(classes[0], kept))
            elif distinct_rows > 1:
                once_each = maker.multi_label and distinct_rows == len(rows)
                (anchors if once_each else candidates).append(kept)
    if each_class and (len(set(each_class.values())) > 1 or len(each_class) < maker.class_count):
        raise UnrecognisedError("its classes have different caps on their candidates")
    return Caps(*(min(caps, default=0) for caps in (candidates, anchors, each_class.values())))


def unreached_limit(probe: NmsProbe, findings: Findings, is_unlimited: bool) -> int:
    """0 if there is none. A length such as min(anchors, 3000) hides one among its constants."""
    span, limits = probe.span, set(findings.limits)
    fixed = [
        tensor for node in span.nodes for tensor in node.inputs if tensor.name not in span.data
    ]
    makers = ancestors(fixed, lambda node: node.op not in MEASURING)
    for node in span.tail.graph.nodes:
        if id(node) in makers and node.op != "Constant":
            limits.update(number for tensor in node.inputs for number in _whole_numbers(tensor))
    if not is_unlimited:  # What NMS keeps beyond the limit on detections makes no difference.
        limits.discard(findings.kept_limit)
    return max((n for n in limits if probe.maker.anchors <= n < NmsRules.max_candidates), default=0)


def _whole_numbers(tensor: gs.Tensor) -> list[int]:
    if tensor.inputs and tensor.inputs[0].op == "Constant":
        tensor = tensor.inputs[0].attrs.get("value")
    is_a_length = isinstance(tensor, gs.Constant) and np.prod(tensor.shape) <= 8
    return [int(n) for n in tensor.values.flat if n % 1 == 0] if is_a_length else []
