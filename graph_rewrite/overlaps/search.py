"""Finds the subgraphs that compute a rotated overlap."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import inliner

from boxforge._util.types import Tensors
from boxforge.errors import InputError
from boxforge.graph import protos
from boxforge.graph.edit import to_graph
from boxforge.graph.query import ancestors, bodies, describe, reads
from boxforge.graph_rewrite.overlaps.cuts import TURNING, Cut, CutFinder
from boxforge.graph_rewrite.overlaps.fit import fit
from boxforge.graph_rewrite.overlaps.layout import OverlapLayout
from boxforge.graph_rewrite.overlaps.oracle_proof import MismatchError, OverlapProof
from boxforge.graph_rewrite.overlaps.probe import CutProbe, readings, settle_sizes
from boxforge.graph_rewrite.overlaps.rare_branches import check_branches, check_known
from boxforge.graph_rewrite.overlaps.samples import sample_tensors
from boxforge.ops import DOMAIN

_NAMES = {
    ("iou", "overlap"): "exact IoU",
    ("iou", "distance"): "1 - exact IoU",
    ("iou", "area"): "intersection area",
    ("probiou", "overlap"): "ProbIoU",
    ("probiou", "distance"): "1 - ProbIoU",
}
#: Bounds the time spent on a graph that holds no overlap.
_MOST_FAILURES = 24
_COST_OF_A_PROOF = 4


@dataclass(frozen=True)
class Overlap:
    """A tensor that the rotated IoU op can compute."""

    result: str
    dtype: np.dtype
    layout: OverlapLayout
    #: How many nodes it replaces.
    nodes: int
    #: Where the subgraph and the op differ.
    departures: tuple[str, ...]

    def describe(self) -> str:
        departures = "; ".join(self.departures)
        return f"{_title(self.result, self.layout)}, {self.nodes} nodes; {departures}"


@dataclass(frozen=True)
class OverlapSearch:
    found: tuple[Overlap, ...] = ()
    #: Why something that looked like an overlap stays as it is.
    misses: tuple[str, ...] = ()


def find_overlaps(model: onnx.ModelProto, sample_feeds: Tensors | None = None) -> OverlapSearch:
    """`sample_feeds` run the whole model. They are needed only if plain values cannot."""
    model = with_turns_inlined(model)
    if not any(node.op_type in TURNING for node in protos.walk(model.graph.node)):
        return OverlapSearch()
    finder = CutFinder(to_graph(model))
    if not (suspects := finder.regions()):
        return OverlapSearch()
    search = _Search(model, finder)
    try:
        while search.find_next(sample_feeds):
            pass
    except InputError as error:
        seed = describe(finder.graph.nodes[suspects[0].seeds[0]])
        return OverlapSearch(misses=(f"cannot probe what follows {seed}: {error}",))
    return OverlapSearch(tuple(search.found), search.misses())


def with_turns_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless an exporter has put a Sin or Cos into a function."""
    foreign = [function for function in model.functions if function.domain != DOMAIN]
    if not any(node.op_type in TURNING for f in foreign for node in protos.walk(f.node)):
        return model
    return inliner.inline_selected_functions(model, [(f.domain, f.name) for f in foreign])


def _title(result: str, layout: OverlapLayout) -> str:
    other = "itself" if layout.is_with_itself else layout.b.describe()
    pairing = "aligned" if layout.is_aligned else "pairwise"
    name = _NAMES[layout.measure, layout.form]
    return f"{result!r} as the {pairing} {name} of {layout.a.describe()} with {other}"


class _Search:
    """Sets of nodes hold their ids."""

    def __init__(self, model: onnx.ModelProto, finder: CutFinder) -> None:
        self._model, self._finder, self._graph = model, finder, finder.graph
        self.found: list[Overlap] = []
        self._replaced: set[int] = set()
        self._tried: set[tuple[tuple[str, ...], str]] = set()
        self._failures = 0
        #: By seeds: the tensor of the nearest miss, and why it missed.
        self._refused: dict[tuple[int, ...], tuple[str, str]] = {}
        self._unmatched: list[tuple[int, ...]] = []

    def find_next(self, sample_feeds: Tensors | None) -> bool:
        finder = self._finder
        regions = finder.regions([overlap.result for overlap in self.found])
        if names := finder.ahead_of(regions).difference(finder.samples):
            finder.samples |= sample_tensors(self._model, names, sample_feeds)
        for cut in finder.cuts(r for r in regions if not self._is_replaced(r.sinks[-1])):
            sinks = [name for name in cut.sinks if not self._is_replaced(name)]
            sinks = [name for name in sinks if (cut.roots, name) not in self._tried]
            self._tried.update((cut.roots, name) for name in sinks)
            if sinks and (overlap := self._try(cut._replace(sinks=tuple(sinks)))):
                self.found.append(overlap)
                self._replaced |= self._between(overlap.result, overlap.layout)
                self._failures = 0
                return True
        return False

    def misses(self) -> tuple[str, ...]:
        nodes = self._graph.nodes
        replaced = {at for at, node in enumerate(nodes) if id(node) in self._replaced}
        texts = [
            reason
            for seeds, (result, reason) in self._refused.items()
            if not replaced.issuperset(seeds) and not self._is_replaced(result)
        ]
        explained = replaced.union(*self._refused)
        for seeds in self._unmatched:
            if explained.isdisjoint(seeds):
                explained.update(seeds)
                subject = "no output of" if bodies(seed := nodes[seeds[0]]) else "no tensor after"
                texts.append(f"{subject} {describe(seed)} equals an exact IoU or a ProbIoU")
        return tuple(dict.fromkeys(texts))

    def _maker(self, name: str) -> int:
        return id(self._finder.tensors[name].inputs[0])

    def _is_replaced(self, name: str) -> bool:
        return self._maker(name) in self._replaced

    def _between(self, result: str, layout: OverlapLayout) -> set[int]:
        return ancestors([self._finder.tensors[result]], stop=layout.roots)

    def _freed_by(self, result: str, layout: OverlapLayout) -> int:
        """How many nodes nothing needs once `result` is computed straight from the boxes."""
        graph, tensors = self._graph, self._finder.tensors
        inside = ancestors([tensors[result]])
        others = ancestors(graph.outputs) - inside
        wanted = [*graph.outputs, *(tensors[name] for name in layout.roots)]
        wanted += [tensor for node in graph.nodes if id(node) in others for tensor in reads(node)]
        return len(inside - ancestors(wanted, stop=[result]))

    def _try(self, cut: Cut) -> Overlap | None:
        seeds, probe = [self._graph.nodes[at] for at in cut.seeds], None
        if any(map(bodies, seeds)):
            self._unmatched.append(cut.seeds)
        for reading in readings(cut, self._finder.samples):
            if self._failures >= _MOST_FAILURES:
                break
            probe, matches = (
                probe or CutProbe(self._model, self._finder, cut.roots, cut.sinks),
                None,
            )
            inside = set(map(id, probe.nodes))
            angles = [n.inputs[0].name for n in seeds if id(n) in inside and n.op in TURNING]
            with contextlib.suppress(InputError):  # A wrong guess need not even run.
                matches = fit(probe, *settle_sizes(probe, reading, cut.sinks), angles)
            if matches is not None:
                self._unmatched.append(cut.seeds)
            if matches and (overlap := self._best(cut, matches)):
                return overlap
            self._failures += 1
            if matches:
                break
        return None

    def _best(self, cut: Cut, matches: dict[str, OverlapLayout]) -> Overlap | None:
        """The proven tensor that frees the most nodes. A later clip or gate then stays."""
        freed = {name: self._freed_by(name, layout) for name, layout in matches.items()}
        plain = {self._maker(name) for name, layout in matches.items() if layout.form == "overlap"}
        places = {id(node): at for at, node in enumerate(self._graph.nodes)}
        for name in sorted(matches, key=lambda name: (-freed[name], places[self._maker(name)])):
            layout = matches[name]
            if layout.form == "distance" and plain & self._between(name, layout):
                continue
            try:
                return self._prove(name, layout, freed[name])
            except (MismatchError, InputError) as error:
                reason = f"cannot replace {_title(name, layout)}: {error}"
                self._refused.setdefault(cut.seeds, (name, reason))
                self._failures += _COST_OF_A_PROOF
                if self._failures >= _MOST_FAILURES:
                    break
        return None

    def _prove(self, name: str, layout: OverlapLayout, freed: int) -> Overlap:
        probe = CutProbe(self._model, self._finder, layout.roots, [name])
        fed = {*layout.roots, *probe.measured}
        for tensor in (tensor for node in probe.nodes for tensor in reads(node)):
            if isinstance(tensor, gs.Variable) and not tensor.inputs and tensor.name not in fed:
                raise MismatchError(f"it also depends on {tensor.name!r}")
        sizes = {size for source in layout.sources for size in source.full_shape}
        for other, sample in probe.measured.items():
            if not sizes.issuperset(np.compress(sample.free, sample.shape)):
                raise MismatchError(f"it also depends on the size of {other!r}")
        check_known(probe.nodes)
        proof = OverlapProof(probe, name, layout)
        check_branches(proof)
        return Overlap(name, proof.dtype, layout, freed, tuple(proof.check()))
