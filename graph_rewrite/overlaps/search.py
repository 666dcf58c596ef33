"""Finds the subgraphs that compute a rotated overlap."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx

from boxforge.errors import InputError
from boxforge.graph_rewrite.overlaps.branches import check_branches, check_known
from boxforge.graph_rewrite.overlaps.cuts import Cut, cuts, regions, upstream
from boxforge.graph_rewrite.overlaps.fit import fit
from boxforge.graph_rewrite.overlaps.layout import Layout
from boxforge.graph_rewrite.overlaps.probe import Probe, readings, settle_sizes
from boxforge.graph_rewrite.overlaps.proof import MismatchError, Proof
from boxforge.graph_rewrite.overlaps.samples import Arrays, Sample, sample_tensors
from boxforge.graph_rewrite.overlaps.wiring import (
    TURNING,
    Wiring,
    bodies,
    describe,
    with_turns_inlined,
)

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
    layout: Layout
    #: How many nodes it replaces.
    nodes: int
    #: Where the subgraph and the op differ.
    departures: tuple[str, ...]

    def describe(self) -> str:
        return f"{_title(self.result, self.layout)}, {self.nodes} nodes; " + "; ".join(
            self.departures
        )


@dataclass(frozen=True)
class OverlapSearch:
    found: tuple[Overlap, ...] = ()
    #: Why something that looked like an overlap stays as it is.
    misses: tuple[str, ...] = ()


def find_overlaps(model: onnx.ModelProto, sample_feeds: Arrays | None = None) -> OverlapSearch:
    """`sample_feeds` run the whole model. They are needed only if plain values cannot."""
    wiring = Wiring(with_turns_inlined(model))
    if not (suspects := regions(wiring)):
        return OverlapSearch()
    try:
        samples = sample_tensors(wiring.model, upstream(wiring, suspects), sample_feeds)
        search = _Search(wiring, samples)
        while search.find_next():
            known = [one.result for one in search.found]
            names = upstream(wiring, regions(wiring, known)).difference(samples)
            samples |= sample_tensors(wiring.model, names, sample_feeds) if names else {}
    except InputError as error:
        seed = describe(wiring.nodes[suspects[0].seeds[0]])
        return OverlapSearch(misses=(f"cannot probe what follows {seed}: {error}",))
    return OverlapSearch(tuple(search.found), search.misses())


def _title(result: str, layout: Layout) -> str:
    other = "itself" if layout.is_with_itself else layout.b.describe()
    pairing = "aligned" if layout.is_aligned else "pairwise"
    name = _NAMES[layout.measure, layout.form]
    return f"{result!r} as the {pairing} {name} of {layout.a.describe()} with {other}"


class _Search:
    def __init__(self, wiring: Wiring, samples: dict[str, Sample]) -> None:
        self.wiring, self.samples = wiring, samples
        self.found: list[Overlap] = []
        self._tried: set[tuple[tuple[str, ...], str]] = set()
        self._failures = 0
        #: By seeds: the tensor of the nearest miss, and why it missed.
        self._refused: dict[tuple[int, ...], tuple[str, str]] = {}
        self._unmatched: list[tuple[int, ...]] = []

    def find_next(self) -> bool:
        known = [one.result for one in self.found]
        inside = {at for one in self.found for at in self._region(one.result, one.layout)}
        maker = self.wiring.maker
        left = [one for one in regions(self.wiring, known) if maker[one.sinks[-1]] not in inside]
        for cut in cuts(self.wiring, left, self.samples):
            sinks = [name for name in cut.sinks if maker[name] not in inside]
            sinks = [name for name in sinks if (cut.roots, name) not in self._tried]
            self._tried.update((cut.roots, name) for name in sinks)
            if sinks and (overlap := self._try(cut._replace(sinks=tuple(sinks)))):
                self.found.append(overlap)
                self._failures = 0
                return True
        return False

    def misses(self) -> tuple[str, ...]:
        replaced = {at for one in self.found for at in self._region(one.result, one.layout)}
        texts = [
            reason
            for seeds, (result, reason) in self._refused.items()
            if not replaced.issuperset(seeds) and self.wiring.maker[result] not in replaced
        ]
        explained = replaced.union(*self._refused)
        for seeds in self._unmatched:
            if explained.isdisjoint(seeds):
                explained.update(seeds)
                seed = self.wiring.nodes[seeds[0]]
                subject = "no output of" if bodies(seed) else "no tensor after"
                texts.append(f"{subject} {describe(seed)} equals an exact IoU or a ProbIoU")
        return tuple(dict.fromkeys(texts))

    def _region(self, result: str, layout: Layout) -> list[int]:
        return self.wiring.ancestors([result], stop=[one.name for one in layout.sources])

    def _try(self, cut: Cut) -> Overlap | None:
        seeds = [self.wiring.nodes[at] for at in cut.seeds]
        if any(map(bodies, seeds)):
            self._unmatched.append(cut.seeds)
        for reading in readings(cut, self.samples):
            if self._failures >= _MOST_FAILURES:
                break
            probe, matches = Probe(self.wiring, self.samples, cut.roots, cut.sinks), None
            angles = [
                self.wiring.nodes[at].input[0]
                for at in cut.seeds
                if at in probe.positions and self.wiring.nodes[at].op_type in TURNING
            ]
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

    def _best(self, cut: Cut, matches: dict[str, Layout]) -> Overlap | None:
        """The proven tensor that frees the most nodes. A later clip or gate then stays."""
        freed = {
            name: len(self.wiring.freed_by([name], [one.name for one in layout.sources]))
            for name, layout in matches.items()
        }
        plain = {self.wiring.maker[name] for name, one in matches.items() if one.form == "overlap"}
        for name in sorted(matches, key=lambda one: (-freed[one], self.wiring.maker[one])):
            layout = matches[name]
            if layout.form == "distance" and plain.intersection(self._region(name, layout)):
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

    def _prove(self, name: str, layout: Layout, freed: int) -> Overlap:
        roots = [one.name for one in layout.sources]
        probe = Probe(self.wiring, self.samples, roots, [name])
        fed = {one.name for one in probe.model.graph.input}
        for at in probe.positions:
            for other in set(self.wiring.reads[at]) - fed - self.wiring.maker.keys():
                if other not in self.wiring.stored:
                    raise MismatchError(f"it also depends on {other!r}")
        sizes = {one.full_shape[at] for one in layout.sources for at in range(len(one.shape))}
        for other, sample in probe.measured.items():
            if not sizes.issuperset(np.compress(sample.free, sample.shape)):
                raise MismatchError(f"it also depends on the size of {other!r}")
        check_known(probe.model)
        proof = Proof(probe, name, layout)
        check_branches(proof)
        return Overlap(name, proof.dtype, layout, freed, tuple(proof.check()))
