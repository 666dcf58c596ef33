"""Proposes where the boxes of an overlap may enter. These are guesses; the proof decides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from boxforge.graph import op_kinds as kinds
from boxforge.graph_rewrite.overlaps.samples import Sample
from boxforge.graph_rewrite.overlaps.wiring import TURNING, Wiring, bodies, is_standard, nested

_RESHAPING = frozenset(
    {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)
_REPEATING = frozenset({"Expand", "Tile"})
_PICKING = frozenset({"Gather", "Slice", "Split"})
_MOVING = _RESHAPING | _REPEATING | _PICKING | {"Concat", "Pad"}
_SCALING = frozenset({"Div", "Mul", "Neg", "Pow"})
_COMPUTING = _MOVING | _SCALING | kinds.ARITHMETIC | kinds.CURVED
_COMPUTING |= {"Einsum", "MatMul", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum"}
_COMPUTING |= {"GatherElements", "GatherND", "ScatterElements", "ScatterND"}
_DECIDING = kinds.BOUNDING | kinds.COMPARING | {"And", "Floor", "Mod", "Not", "Or", "Where"}
_DECIDING |= {"ReduceMax", "ReduceMin"}
_ANY = _COMPUTING | _DECIDING
_LISTING = frozenset({"SequenceConstruct", "SequenceInsert", "SplitToSequence"})
_OPAQUE = (kinds.LEARNED - {"MatMul", "Gemm"}) | {"NonMaxSuppression"}
_LARGEST_FIXED_MATRIX = 1024
_MOST_ANGLES = 12


class Region(NamedTuple):
    """What follows from some Sin and Cos nodes, up to tensors that may be an overlap."""

    seeds: tuple[int, ...]
    #: The other data that flows in, and the angles.
    entries: frozenset[str]
    sinks: tuple[str, ...]


class Cut(NamedTuple):
    seeds: tuple[int, ...]
    roots: tuple[str, ...]
    sinks: tuple[str, ...]


def regions(wiring: Wiring, known: Collection[str] = ()) -> list[Region]:
    """`known` are overlaps already found, where the search stops."""
    angles: dict[str, list[int]] = {}
    for at, node in enumerate(wiring.nodes):
        if wiring.operands[at] and any(one.op_type in TURNING for one in nested([node])):
            angles.setdefault(_origin(wiring, wiring.operands[at][0]), []).append(at)
    groups = list(angles.values())[-_MOST_ANGLES:]
    choices = [*itertools.combinations(groups, 2), *itertools.combinations(groups, 1)]
    if len(groups) in (3, 4):
        choices.append(tuple(groups))
    # A motion model may turn a speed by the same angle that later turns the box.
    latest = [_last_turn(wiring, group) for group in groups]
    if latest != groups:
        choices += itertools.combinations(latest, 2)
    return [region for choice in choices for region in _follow(wiring, choice, known)]


def upstream(wiring: Wiring, found: Iterable[Region]) -> set[str]:
    """The tensors whose shapes `cuts` and a probe may ask for."""
    waiting = [name for region in found for name in region.entries]
    for node in wiring.nodes:
        if node.op_type in kinds.MEASURING and node.input[0] in wiring.varying:
            waiting.append(node.input[0])
    names: set[str] = set()
    while waiting:
        name = waiting.pop()
        if name not in names:
            names.add(name)
            if _op(wiring, name) in _ANY:
                waiting += wiring.operands[wiring.maker[name]]
    return names


def cuts(wiring: Wiring, found: Iterable[Region], samples: dict[str, Sample]) -> list[Cut]:
    """The likeliest first."""
    ranks: dict[tuple[tuple[int, ...], tuple[str, ...]], tuple[int, int]] = {}
    sinks: dict[tuple[tuple[int, ...], tuple[str, ...]], dict[str, None]] = {}
    made = (name for node in wiring.nodes for name in node.output)
    names = [*(one.name for one in wiring.model.graph.input), *made]
    places = {name: at for at, name in enumerate(names)}
    walk = _Walk(wiring, samples)
    for region in found:
        for order, roots in enumerate(walk.alternatives(region)):
            if all(samples[name].dtype.kind in "fiu" for name in roots) and len(roots) <= 10:
                key = region.seeds, tuple(sorted(roots, key=places.__getitem__))
                ranks[key] = min(ranks.get(key, (3, 0)), (int(len(roots) > 2), order))
                sinks.setdefault(key, {}).update(dict.fromkeys(region.sinks))
    return [Cut(*key, tuple(sinks[key])) for key in sorted(ranks, key=ranks.__getitem__)]


def _op(wiring: Wiring, name: str) -> str:
    node = wiring.nodes[wiring.maker[name]] if name in wiring.maker else None
    return node.op_type if node and is_standard(node) else ""


def _origin(wiring: Wiring, name: str) -> str:
    while _op(wiring, name) in _MOVING | _SCALING and len(wiring.operands[wiring.maker[name]]) == 1:
        name = wiring.operands[wiring.maker[name]][0]
    return name


def _last_turn(wiring: Wiring, group: list[int]) -> list[int]:
    """The last Sin and Cos of a group that has several of each."""
    last = {wiring.nodes[at].op_type: at for at in group}
    return sorted(last.values())


def _follow(
    wiring: Wiring, groups: tuple[list[int], ...], known: Collection[str]
) -> Iterator[Region]:
    seeds = sorted(at for group in groups for at in group)
    entries: dict[str, frozenset[str]] = {}
    # Every overlap measure divides by something that depends on the angles; a decode does not.
    divided: set[str] = set()
    turned_again: set[str] = set()
    sinks: dict[frozenset[str], list[str]] = {}
    for at in range(seeds[0], len(wiring.nodes)):
        node, operands = wiring.nodes[at], wiring.operands[at]
        turned = [name for name in operands if name in entries]
        if turned_again.intersection(operands) or (turned and node.op_type in TURNING):
            turned_again.update(node.output)
        elif (turned or at in seeds) and not _is_opaque(wiring, at):
            own = frozenset(operands).difference(turned).union(*map(entries.__getitem__, turned))
            outputs = [name for name in node.output if name and name not in known]
            entries |= dict.fromkeys(outputs, own)
            divides = node.op_type in ("Log", "Reciprocal") or bool(bodies(node))
            divides = divides or (node.op_type == "Div" and node.input[1] in entries)
            if divides or divided.intersection(turned):
                divided.update(outputs)
                if outputs and node.op_type not in _LISTING:
                    sinks.setdefault(own, []).extend(outputs)
    for own, names in sinks.items():
        if all(any(wiring.operands[at][0] in own for at in group) for group in groups):
            yield Region(tuple(seeds), own, tuple(names))


def _is_opaque(wiring: Wiring, at: int) -> bool:
    node = wiring.nodes[at]
    weights = [wiring.stored[name] for name in node.input if name in wiring.stored]
    if node.op_type in ("Gemm", "MatMul"):
        return any(math.prod(one.dims) > _LARGEST_FIXED_MATRIX for one in weights)
    return node.op_type in _OPAQUE or not is_standard(node)


class _Walk:
    """Walks back from a region's entries."""

    def __init__(self, wiring: Wiring, samples: dict[str, Sample]) -> None:
        self.wiring, self.samples = wiring, samples
        self._steps: dict[str, tuple[str, int, bool]] = {}

    def alternatives(self, region: Region) -> Iterator[set[str]]:
        """From taking in all that may belong to the measure, to leaving most of it outside."""
        tables = self._tables(region.seeds)
        stops = map(self._before_repeats, tables), tables, ()
        for stop in dict.fromkeys(map(frozenset, stops)):
            for ops in (_ANY, _COMPUTING):
                yield self._back(region.entries, stop, ops, set())
            for scaling in (_SCALING, frozenset()):
                roots = self._back(region.entries, stop, _MOVING, scaling)
                yield self._independent(roots)
        # Columns that are each worked out on their own, and never put into one table.
        for scaling in (_SCALING, frozenset()):
            yield self._independent(self._back(region.entries, (), _MOVING - _PICKING, scaling))

    def _operands(self, name: str) -> list[str]:
        return self.wiring.operands[self.wiring.maker[name]]

    def _back(
        self,
        start: Iterable[str],
        stop: Collection[str],
        ops: Collection[str],
        unary: Collection[str],
    ) -> set[str]:
        roots, seen, waiting = set(), set(), list(start)
        while waiting:
            name = waiting.pop()
            if name not in seen:
                seen.add(name)
                if name not in stop and self._opens(name, ops, unary):
                    waiting += self._operands(name)
                else:
                    roots.add(name)
        return roots

    def _opens(self, name: str, ops: Collection[str], unary: Collection[str]) -> bool:
        if (step := self._steps.get(name)) is None:
            step = self._steps[name] = self._step(name)
        op, operands, pairs_up = step
        return op in ops or (op in unary and operands == 1) or pairs_up

    def _step(self, name: str) -> tuple[str, int, bool]:
        """The op that makes `name`, its number of operands, and whether it pairs them up."""
        op = _op(self.wiring, name)
        if op not in _ANY or _is_opaque(self.wiring, self.wiring.maker[name]):
            return "", 0, False
        operands = self._operands(name)
        if len(operands) > 1 and (op in _PICKING or op.startswith("Gather")):
            return "", 0, False
        sizes = [math.prod(self.samples[one].shape) for one in (name, *operands)]
        return op, len(operands), len(operands) == 2 and sizes[0] > max(sizes[1:])

    def _independent(self, roots: set[str]) -> set[str]:
        """Without those that follow from the others, as an area does."""
        return {
            one
            for one in roots
            if not self._back([one], roots - {one}, _COMPUTING, ()) <= roots - {one}
        }

    def _tables(self, seeds: Iterable[int]) -> set[str]:
        """The nearest tensors that an angle is picked out of, from among five or more columns."""
        tables, seen = set(), set()
        waiting = [name for at in seeds for name in self.wiring.operands[at]]
        while waiting:
            name = waiting.pop()
            if name in seen or not self._opens(name, _ANY, set()):
                continue
            seen.add(name)
            operands = self._operands(name)
            whole, part = (self.samples[one].shape for one in (operands[0], name))
            is_wide = any(size >= 5 and whole.count(size) > part.count(size) for size in whole)
            if _op(self.wiring, name) in _PICKING and is_wide:
                tables.add(operands[0])
            else:
                waiting += operands
        return tables

    def _before_repeats(self, table: str) -> str:
        """Boxes that are tiled into all pairs are better read before that."""
        name = table
        while (op := _op(self.wiring, name)) in _RESHAPING | _REPEATING:
            name = self._operands(name)[0]
            if op in _REPEATING:
                table = name
        return table
