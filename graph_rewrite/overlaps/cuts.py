"""Proposes where the boxes of an overlap may enter. These are guesses; the proof decides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import onnx_graphsurgeon as gs

from boxforge.graph import op_kinds as kinds
from boxforge.graph.query import activations, bodies, is_standard, producer, reads, walk
from boxforge.graph_rewrite.overlaps.samples import TensorShape

TURNING = kinds.op_set("Sin Cos")
_RESHAPING = kinds.op_set("Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze")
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

    #: Their positions in the graph.
    seeds: tuple[int, ...]
    #: The other data that flows in, and the angles.
    entries: frozenset[str]
    sinks: tuple[str, ...]


class Cut(NamedTuple):
    seeds: tuple[int, ...]
    roots: tuple[str, ...]
    sinks: tuple[str, ...]


def operands_of(node: gs.Node, varying: Collection[str]) -> list[str]:
    """Those of `varying` whose values it reads."""
    names = () if node.op in kinds.MEASURING else (tensor.name for tensor in reads(node))
    return [name for name in dict.fromkeys(names) if name in varying]


class CutFinder:
    """Follows the angles forward to regions, and walks back from those to cuts."""

    def __init__(self, graph: gs.Graph) -> None:
        self.graph, self.tensors, self.varying = graph, graph.tensors(), activations(graph)
        self._flow = [(node, operands_of(node, self.varying)) for node in graph.nodes]
        #: For each tensor, the operands of the node that makes it.
        self._operands = {out.name: names for node, names in self._flow for out in node.outputs}
        #: The caller adds those of the tensors that `ahead_of` names.
        self.samples: dict[str, TensorShape] = {}
        self._steps: dict[str, tuple[str, int, bool]] = {}

    def regions(self, known: Collection[str] = ()) -> list[Region]:
        """`known` are overlaps already found, where the search stops."""
        angles: dict[str, list[int]] = {}
        for at, (node, operands) in enumerate(self._flow):
            if operands and any(inner.op in TURNING for inner in walk([node])):
                angles.setdefault(self._origin(operands[0]), []).append(at)
        groups = list(angles.values())[-_MOST_ANGLES:]
        choices = [*itertools.combinations(groups, 2), *itertools.combinations(groups, 1)]
        if len(groups) in (3, 4):
            choices.append(tuple(groups))
        # A motion model may turn a speed by the same angle that later turns the box.
        last_turns = ({self.graph.nodes[at].op: at for at in group} for group in groups)
        if (latest := [sorted(last.values()) for last in last_turns]) != groups:
            choices += itertools.combinations(latest, 2)
        return [region for choice in choices for region in self._follow(choice, known)]

    def ahead_of(self, regions: Iterable[Region]) -> set[str]:
        """The tensors whose shapes `cuts` and a probe may ask for."""
        waiting = [name for region in regions for name in region.entries]
        measured = (node.inputs[0].name for node in self.graph.nodes if node.op in kinds.MEASURING)
        waiting += self.varying.intersection(measured)
        names: set[str] = set()
        while waiting:
            if (name := waiting.pop()) not in names:
                names.add(name)
                if self._op(name) in _ANY:
                    waiting += self._operands[name]
        return names

    def cuts(self, regions: Iterable[Region]) -> list[Cut]:
        """The likeliest first."""
        ranks: dict[tuple[tuple[int, ...], tuple[str, ...]], tuple[int, int]] = {}
        sinks: dict[tuple[tuple[int, ...], tuple[str, ...]], dict[str, None]] = {}
        names = [*(tensor.name for tensor in self.graph.inputs), *self._operands]
        places = {name: at for at, name in enumerate(names)}
        for region in regions:
            for order, roots in enumerate(self._alternatives(region)):
                if len(roots) <= 10 and all(self.samples[n].dtype.kind in "fiu" for n in roots):
                    key = region.seeds, tuple(sorted(roots, key=places.__getitem__))
                    ranks[key] = min(ranks.get(key, (3, 0)), (int(len(roots) > 2), order))
                    sinks.setdefault(key, {}).update(dict.fromkeys(region.sinks))
        return [Cut(*key, tuple(sinks[key])) for key in sorted(ranks, key=ranks.__getitem__)]

    def _op(self, name: str) -> str:
        node = producer(self.tensors[name])
        return node.op if node and is_standard(node) else ""

    def _origin(self, name: str) -> str:
        while self._op(name) in _MOVING | _SCALING and len(self._operands[name]) == 1:
            name = self._operands[name][0]
        return name

    def _follow(self, groups: tuple[list[int], ...], known: Collection[str]) -> Iterator[Region]:
        seeds = sorted(at for group in groups for at in group)
        entries: dict[str, frozenset[str]] = {}
        # Every overlap measure divides by something that depends on the angles; a decode does not.
        divided, turned_again = set[str](), set[str]()
        sinks: dict[frozenset[str], list[str]] = {}
        for at, (node, operands) in enumerate(self._flow[seeds[0] :], seeds[0]):
            turned = [name for name in operands if name in entries]
            if turned_again.intersection(operands) or (turned and node.op in TURNING):
                turned_again.update(tensor.name for tensor in node.outputs)
            elif (turned or at in seeds) and not _is_opaque(node):
                own = frozenset(operands).difference(turned).union(*(entries[n] for n in turned))
                outputs = [out.name for out in node.outputs if out.name and out.name not in known]
                entries |= dict.fromkeys(outputs, own)
                divides = node.op in ("Log", "Reciprocal") or bool(bodies(node))
                divides = divides or (node.op == "Div" and node.inputs[1].name in entries)
                if divides or divided.intersection(turned):
                    divided.update(outputs)
                    if outputs and node.op not in _LISTING:
                        sinks.setdefault(own, []).extend(outputs)
        for own, names in sinks.items():
            if all(any(self._flow[at][1][0] in own for at in group) for group in groups):
                yield Region(tuple(seeds), own, tuple(names))

    def _alternatives(self, region: Region) -> Iterator[set[str]]:
        """From taking in all that may belong to the measure, to leaving most of it outside."""
        tables = self._tables(region.seeds)
        stops = map(self._before_repeats, tables), tables, ()
        for stop in dict.fromkeys(map(frozenset, stops)):
            for ops in (_ANY, _COMPUTING):
                yield self._back(region.entries, stop, ops)
            for scaling in (_SCALING, ()):
                yield self._independent(self._back(region.entries, stop, _MOVING, scaling))
        # Columns that are each worked out on their own, and never put into one table.
        for scaling in (_SCALING, ()):
            yield self._independent(self._back(region.entries, (), _MOVING - _PICKING, scaling))

    def _back(
        self,
        start: Iterable[str],
        stop: Collection[str],
        ops: Collection[str],
        unary: Collection[str] = (),
    ) -> set[str]:
        roots, seen, waiting = set(), set(), list(start)
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                if name not in stop and self._opens(name, ops, unary):
                    waiting += self._operands[name]
                else:
                    roots.add(name)
        return roots

    def _opens(self, name: str, ops: Collection[str], unary: Collection[str] = ()) -> bool:
        if (step := self._steps.get(name)) is None:
            step = self._steps[name] = self._step(name)
        op, operands, pairs_up = step
        return op in ops or (op in unary and operands == 1) or pairs_up

    def _step(self, name: str) -> tuple[str, int, bool]:
        """The op that makes `name`, its number of operands, and whether it pairs them up."""
        if (op := self._op(name)) not in _ANY or _is_opaque(self.tensors[name].inputs[0]):
            return "", 0, False
        operands = self._operands[name]
        if len(operands) > 1 and (op in _PICKING or op.startswith("Gather")):
            return "", 0, False
        sizes = [math.prod(self.samples[tensor].shape) for tensor in (name, *operands)]
        return op, len(operands), len(operands) == 2 and sizes[0] > max(sizes[1:])

    def _independent(self, roots: set[str]) -> set[str]:
        """Without those that follow from the others, as an area does."""
        others = {root: roots - {root} for root in roots}
        return {
            root for root, rest in others.items() if self._back([root], rest, _COMPUTING) - rest
        }

    def _tables(self, seeds: Iterable[int]) -> set[str]:
        """The nearest tensors that an angle is picked out of, from among five or more columns."""
        tables, seen = set(), set()
        waiting = [name for at in seeds for name in self._flow[at][1]]
        while waiting:
            if (name := waiting.pop()) in seen or not self._opens(name, _ANY):
                continue
            seen.add(name)
            operands = self._operands[name]
            whole, part = self.samples[operands[0]].shape, self.samples[name].shape
            is_wide = any(size >= 5 and whole.count(size) > part.count(size) for size in whole)
            if self._op(name) in _PICKING and is_wide:
                tables.add(operands[0])
            else:
                waiting += operands
        return tables

    def _before_repeats(self, table: str) -> str:
        """Boxes that are tiled into all pairs are better read before that."""
        name = table
        while (op := self._op(name)) in _RESHAPING | _REPEATING:
            name = self._operands[name][0]
            if op in _REPEATING:
                table = name
        return table


def _is_opaque(node: gs.Node) -> bool:
    if node.op in ("Gemm", "MatMul"):
        weights = (tensor for tensor in node.inputs if isinstance(tensor, gs.Constant))
        return any(math.prod(weight.shape) > _LARGEST_FIXED_MATRIX for weight in weights)
    return node.op in _OPAQUE or not is_standard(node)
