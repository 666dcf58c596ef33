"""Gives every selecting node a role, since a rarely active clip or filter hides from probes.

A node that branches on real values must rank scores, threshold scores, threshold the overlap, or
guard the overlap's arithmetic. What its operands are is read from a traced run, not from names.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from boxforge.graph_rewrite import node_kinds as kinds
from boxforge.graph_rewrite.node_kinds import UnrecognisedError, ancestors, describe
from boxforge.graph_rewrite.tail import Arrays, Span
from boxforge.ops import NMS
from boxforge.rules import NmsRules, shortest_float32

#: A constant this small guards against rounding; it is no rule.
TINY = 1e-5
_KNOWN = kinds.MOVING | kinds.SMOOTH | kinds.CURVED | kinds.BRANCHING | kinds.FOLLOWING
#: Known only where they work on counts and indices.
_COUNTING = {"Floor", "Mod", "ReduceProd"}
_ELEMENTWISE = kinds.ARITHMETIC | kinds.COMPARING | kinds.BOUNDING | {"And", "Or", "Where", "Xor"}
_DECIDING = kinds.COMPARING | kinds.MEASURING | {"ArgMax", "NonMaxSuppression", "NonZero"}
_REAL_OUTPUTS = {"TopK": slice(1), NMS.name: slice(1, 3)}
_SMALLEST_MATRIX = 8
_SCORE_MARGINS = np.array([[-1e-6], [1e-6]])


@dataclass
class Findings:
    score_thresholds: set[float] = field(default_factory=set)
    iou_threshold: float = 0.0
    #: The nodes that compare overlaps: none, one, or one for each image of an unrolled batch.
    tests: list[gs.Node] = field(default_factory=list)
    #: The TopK nodes that scores go through ahead of those.
    rankings: list[gs.Node] = field(default_factory=list)
    #: The most boxes that a NonMaxSuppression node returns for what it takes as one class.
    kept_limit: int = 0
    #: Whether a score or overlap that equals its threshold goes the other way than ours.
    inclusive: bool = False
    #: The constants that counts, ranks and ids are compared with, and a node that does so.
    count_limits: dict[float, gs.Node] = field(default_factory=dict)


class Trace:
    """The constants of the selecting nodes, and the operands of those that branch."""

    def __init__(self, span: Span, feeds: Arrays, scores: np.ndarray | None = None) -> None:
        """Without the scene's `scores`, it holds only the constants, which is much quicker."""
        self.span, self._scores = span, np.unique([] if scores is None else scores)
        wanted = [
            tensor.name
            for node in span.nodes
            for tensor in node.inputs
            if tensor.name
            and (tensor.name not in span.data or (scores is not None and _is_watched(node)))
        ]
        self.values = span.run(wanted, feeds)
        #: The tensors that hold scores or geometry, as opposed to masks, counts and indices.
        self.real = set(span.starts)
        for node in span.nodes:
            if self.real_inputs(node) and node.op not in _DECIDING:
                outputs = node.outputs[_REAL_OUTPUTS.get(node.op, slice(None))]
                self.real.update(tensor.name for tensor in outputs)

    def real_inputs(self, node: gs.Node) -> list[str]:
        return [tensor.name for tensor in node.inputs if tensor.name in self.real]

    def constants(self, node: gs.Node) -> list[np.ndarray]:
        names = [tensor.name for tensor in node.inputs if tensor.name]
        return [self.values[name] for name in names if name not in self.span.data]

    def holds_scores(self, name: str) -> bool:
        """Whether all that is positive in it is one of the scene's scores."""
        values = self.values[name]
        positive = values[values > 1e-6]
        # The first few settle it for a matrix of overlaps, which may hold millions.
        return positive.size > 0 and all(map(self._are_scores, (positive[:1000], positive)))

    def _are_scores(self, values: np.ndarray) -> bool:
        below, above = (np.searchsorted(self._scores, values + step) for step in _SCORE_MARGINS)
        return bool((below < above).all())

    def is_matrix(self, name: str) -> bool:
        sizes = [size for size in self.values[name].shape if size >= _SMALLEST_MATRIX]
        return len(set(sizes)) < len(sizes)


def _is_watched(node: gs.Node) -> bool:
    return node.op in kinds.BRANCHING or kinds.rounds(node)


def check_known(span: Span) -> None:
    for node in span.nodes:
        if node.op not in _KNOWN | _COUNTING or not (
            kinds.is_standard(node) or node.op == NMS.name
        ):
            raise UnrecognisedError(f"{describe(node)} has no place in a decode or an NMS")


def check_anchors_alike(span: Span, feeds: Arrays, anchors: int) -> None:
    """Until scores have chosen among the anchors, no fixed index may single some of them out."""
    chosen: set[str] = set()
    picking = []
    for node in span.nodes:
        if node.op in kinds.CHOOSING or any(t.name in chosen for t in node.inputs):
            chosen.update(tensor.name for tensor in node.outputs)
        elif node.op.startswith(("Gather", "Scatter", "Slice", "Split")):
            picking.append(node)
    names = [one.name for node in picking for one in (*node.inputs, *node.outputs) if one.name]
    values = span.run(names, feeds) if names else {}

    def holds_all(tensor: gs.Tensor) -> bool:
        return max(values[tensor.name].shape, default=0) >= anchors

    for node in (node for node in picking if holds_all(node.inputs[0])):
        parts = node.inputs[2:] if node.op.startswith("Scatter") else node.outputs
        alike = all(map(holds_all, parts))
        if node.op not in ("Slice", "Split") and node.inputs[1].name not in span.data:
            used = np.unique(values[node.inputs[1].name])
            alike &= not holds_all(node.inputs[1]) or len(used) == 1 or len(used) >= anchors
        if not alike:
            raise UnrecognisedError(f"{describe(node)} singles out some of the anchors")


def account(trace: Trace, class_count: int) -> Findings:
    findings, on_geometry, rankings = Findings(), [], []
    for node in trace.span.nodes:
        _check_constants(trace, node)
        operands = trace.real_inputs(node)
        whole = operands and kinds.rounds(node) and not (trace.values[operands[0]] % 1).any()
        if operands and not whole and (kinds.rounds(node) or node.op in _COUNTING):
            raise UnrecognisedError(f"{describe(node)} rounds boxes or scores")
        if node.op == "Mod" and any((one != class_count).any() for one in trace.constants(node)):
            raise UnrecognisedError(f"{describe(node)} singles out some of the candidates")
        if not operands:
            if node.op in kinds.COMPARING:
                limits = [one for one in trace.constants(node) if _is_uniform(one)]
                findings.count_limits |= {_number(limit): node for limit in limits}
        elif node.op in kinds.SUPPRESSING or (
            node.op in kinds.BRANCHING and not all(map(trace.holds_scores, operands))
        ):
            on_geometry.append(node)
        elif node.op in kinds.COMPARING and len(operands) == 1:
            findings.score_thresholds.add(_threshold(trace, node, findings))
        elif node.op in kinds.BOUNDING:
            _check_guard(trace, node, is_pairwise=False)
        elif node.op == "TopK":
            rankings.append(node)

    findings.tests = _account_for_geometry(trace, on_geometry, findings)
    early = ancestors(tensor for test in findings.tests for tensor in test.inputs)
    findings.rankings = [node for node in rankings if id(node) in early or not findings.tests]
    return findings


def check_count_limits(findings: Findings, max_det: int) -> None:
    """Beyond telling none from some, the only count that an NMS needs is its limit."""
    for limit, node in findings.count_limits.items():
        if abs(limit) > 1 and abs(limit - max_det) > 1:
            raise UnrecognisedError(f"{describe(node)} singles out the index or count {limit:g}")


def _account_for_geometry(trace: Trace, nodes: list[gs.Node], findings: Findings) -> list[gs.Node]:
    """Returns the overlap tests."""
    pairwise: set[str] = set()
    branching = set(map(id, nodes))
    for node in trace.span.nodes:
        operands = trace.real_inputs(node)
        if id(node) in branching:
            pairwise.update(filter(trace.is_matrix, operands))
        if pairwise.intersection(operands):
            pairwise.update(tensor.name for tensor in node.outputs)

    tests = [node for node in nodes if node.op in kinds.COMPARING]
    tests = [node for node in tests if pairwise.intersection(trace.real_inputs(node))]
    earlier = ancestors(tensor for node in tests for tensor in node.inputs)
    tests = [node for node in tests if id(node) not in earlier]
    tests += [node for node in nodes if node.op in kinds.SUPPRESSING]

    test_ids = set(map(id, tests))
    reach_outputs = ancestors(
        [trace.span.tail.tensors[name] for name in trace.span.ends],
        lambda node: id(node) not in test_ids and node.op not in kinds.MEASURING,
    )
    for node in nodes:
        if id(node) in reach_outputs:
            raise UnrecognisedError(f"{describe(node)} clips or filters the boxes")
        if id(node) not in test_ids:
            _check_guard(trace, node, bool(pairwise.intersection(trace.real_inputs(node))))
    thresholds = {_overlap_threshold(trace, test, findings) for test in tests}
    if len(thresholds) > 1:
        raise UnrecognisedError(f"it has several overlap thresholds, {sorted(thresholds)}")
    findings.iou_threshold = min(thresholds, default=NmsRules.iou_threshold)
    return tests


def _overlap_threshold(trace: Trace, test: gs.Node, findings: Findings) -> float:
    if test.op == NMS.name:
        findings.score_thresholds.add(shortest_float32(test.attrs["score_threshold"]))
        findings.kept_limit = test.attrs["max_per_class"]
        return shortest_float32(test.attrs["iou_threshold"])
    if test.op != "NonMaxSuppression":
        return _threshold(trace, test, findings)
    limits = [tensor.name for tensor in test.inputs[2:]] + ["", "", ""]
    if trace.span.data.intersection(limits) or not trace.holds_scores(test.inputs[1].name):
        raise UnrecognisedError(f"{describe(test)} has computed thresholds or altered scores")
    overlap, score = (_number(trace.values[name]) if name else 0.0 for name in limits[1:3])
    findings.score_thresholds.add(score)
    findings.kept_limit = int(trace.values[limits[0]].item()) if limits[0] else 0
    return overlap


def _threshold(trace: Trace, node: gs.Node, findings: Findings) -> float:
    constants = trace.constants(node)
    if node.op == "Equal" or not constants or not _is_uniform(constants[0]):
        raise UnrecognisedError(f"{describe(node)} does not compare with one fixed threshold")
    value_first = node.inputs[0].name in trace.real
    strict = ("Greater", "LessOrEqual") if value_first else ("Less", "GreaterOrEqual")
    findings.inclusive |= node.op not in strict
    return _number(constants[0])


def _check_guard(trace: Trace, node: gs.Node, is_pairwise: bool) -> None:
    """A fixed bound must be one that no box can pass, or one that the probes cross."""
    bounds = [float(bound) for one in trace.constants(node) for bound in np.unique(one)]
    if node.op in kinds.RANKING:
        return
    values = trace.values[trace.real_inputs(node)[0]]
    low, high = np.nanmin(values, initial=np.inf), np.nanmax(values, initial=-np.inf)
    for bound in [0.0] if node.op in ("Abs", "Relu") else bounds:
        if is_pairwise:
            harmless = abs(bound) <= TINY or abs(bound - 1) <= TINY or low < bound < high
        else:
            harmless = abs(bound) <= TINY and low >= -TINY * abs(high)
        if not harmless and abs(bound) < 1e30:
            raise UnrecognisedError(f"{describe(node)} bounds boxes or scores at {bound:g}")


def _check_constants(trace: Trace, node: gs.Node) -> None:
    """A table could treat any one anchor, class or rank differently."""
    tables = trace.constants(node) if node.op in _ELEMENTWISE else []
    if node.op.startswith("Gather") and node.inputs[0].name not in trace.span.data:
        tables = [trace.values[node.inputs[0].name]]
    for table in tables:
        per_column = table.size < _SMALLEST_MATRIX and node.op in kinds.ARITHMETIC
        if not (per_column or _is_uniform(table) or _encodes_order(table)):
            raise UnrecognisedError(f"{describe(node)} applies a table of {table.size} values")


def _encodes_order(table: np.ndarray) -> bool:
    """A run of ranks, or a triangular mask."""
    table = table.squeeze().astype(np.float64)
    if table.ndim == 1:
        return abs(table[1] - table[0]) == 1 and _is_uniform(np.diff(table))
    if table.ndim != 2 or len(table) != table.shape[1]:
        return False
    upper = np.triu(np.ones(table.shape, bool), 1)
    return all(map(_is_uniform, (table[upper], table[upper.T], table.diagonal())))


def _is_uniform(array: np.ndarray) -> bool:
    return array.size == 0 or bool((array == array.flat[0]).all())


def _number(array: np.ndarray) -> float:
    return shortest_float32(array.flat[0]) if array.size else 0.0
