"""Holds an op's reference and kernel to the chain that it would replace, in onnxruntime."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.user_rules import trials
from boxforge.graph_rewrite.user_rules.comparison import Comparison, Disproven, Sources
from boxforge.graph_rewrite.user_rules.dynamic_sizes import is_in_range
from boxforge.graph_rewrite.user_rules.graph import Graph
from boxforge.graph_rewrite.user_rules.matching import Match
from boxforge.graph_rewrite.user_rules.trials import Shapes
from boxforge.ops.chains import Decline, Operand
from boxforge.ops.user_code import blaming

#: An integer that is rounded wrongly shows in few results, so many are compared.
_LEAST_INTEGERS, _MOST_DRAWS = 50_000, 500


class Prover:
    """Equal chains are proven once, and then only tried at each new shape."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._proofs = graph, dict[bytes, _Proof]()
        self._spent = Counter[str]()

    def prove(self, match: Match) -> None:
        """Raises Disproven, or Decline if nothing could be compared."""
        fed, sources = list[Any](), list[np.ndarray | int]()
        for one in match.inputs:
            value = self._graph.constant(one.name) if isinstance(one, Operand) else one
            if value is None and one not in fed:
                fed.append(one)
            sources.append(fed.index(one) if value is None else value)
        digest = hashlib.sha256(match.function.SerializeToString())
        digest.update(repr((match.values, [str(one.dtype) for one in match.inputs])).encode())
        for n in sources:
            digest.update(
                b"fed %d" % n if isinstance(n, int) else repr(n.shape).encode() + n.tobytes()
            )
        if (key := digest.digest()) not in self._proofs:
            compare = Comparison(self._graph, match, sources, self._spent)
            self._proofs[key] = _Proof(match, sources, [one.dtype for one in fed], compare)
        self._proofs[key].hold([one.shape for one in fed], tuple(map(self._real_shape, fed)))

    def _real_shape(self, operand: Any) -> tuple[int, ...]:
        if all(isinstance(dim, int) for dim in operand.shape):
            return operand.shape
        sizes = self._graph.measured.get(operand.name) or [0] * len(operand.shape)
        pairs = zip(operand.shape, sizes, strict=True)
        return tuple(dim if isinstance(dim, int) else size or 4 for dim, size in pairs)


class _Proof:
    def __init__(
        self, match: Match, sources: Sources, dtypes: Sequence[str], compare: Comparison
    ) -> None:
        self._op, self._values, self._sources = match.op, match.values, sources
        self._compare, self._dtypes, self._rng = compare, dtypes, np.random.default_rng(0)
        given = (one for one in sources if not isinstance(one, int))
        self._marks = trials.landmarks([*_constants_in(match.function), *given])
        self._tried: dict[Shapes, bool] = {}
        self._swept_ranks = set[int]()

    def hold(self, declared: Sequence[Any], real: Shapes) -> None:
        usable = [real] * self._try(real)
        usable += filter(self._try_other, trials.other_sizes(declared, real))
        wide = next(filter(self._try_other, trials.several_tiles(declared, real)), None)
        if not usable:
            raise Decline("it cannot be proven: the chain runs at none of the shapes tried")
        if (rank := max(map(len, real), default=0)) in self._swept_ranks:
            return
        least = min([one for one in usable if _size(one) >= 64] or usable[:1], key=_size)
        for shapes in trials.smaller(least):
            with contextlib.suppress(Decline, Disproven):  # A rule may rest on the fixed sizes.
                if self._try(shapes):
                    self._sweep(shapes, shapes)
                    break
        else:
            self._sweep(least, wide if wide and _size(wide) <= _LEAST_INTEGERS else least)
        self._swept_ranks.add(rank)

    def _try(self, shapes: Shapes) -> bool:
        """False if the chain gives nothing to compare at these shapes."""
        if shapes not in self._tried:
            self._tried[shapes] = any(self._compare(n, is_usual=True) for n in self._draws(shapes))
        return self._tried[shapes]

    def _try_other(self, shapes: Shapes) -> bool:
        """The op must take what the chain takes, but for its declared ranges, which are told."""
        every = [shapes[one] if isinstance(one, int) else one.shape for one in self._sources]
        try:
            return is_in_range(self._op, self._values, every) and self._try(shapes)
        except Decline as refusal:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise Decline(f"it also runs on {listed}, which the op refuses: {refusal}") from None

    def _sweep(self, shapes: Shapes, for_integers: Shapes) -> None:
        for _ in range(min(8, math.ceil(64 / max(1, _size(shapes))))):
            pairs = zip(shapes, self._dtypes, strict=True)
            columns = [trials.varied(*pair, self._marks, self._rng) for pair in pairs]
            for row in zip(*columns, strict=True):
                self._compare([values for values, _ in row], is_placed=row[0][1])
        if any(slot.dtype.startswith("int") for slot in self._op.output_slots(self._values)):
            compared = 0
            for _ in range(_MOST_DRAWS):
                compared += self._compare(self._usual(for_integers))
                if compared > _LEAST_INTEGERS:
                    break

    def _usual(self, shapes: Shapes) -> list[np.ndarray]:
        return [trials.usual(*pair, self._rng) for pair in zip(shapes, self._dtypes, strict=True)]

    def _draws(self, shapes: Shapes) -> Iterator[list[np.ndarray]]:
        """Any values, and then tamer ones, for a chain that needs those."""
        yield (fed := self._usual(shapes))
        yield [np.asarray(np.abs(one) % 4) for one in fed]
        every = [one.shape for one in self._compare.with_constants(fed)]
        try:
            self._op.output_shapes(self._values, every)
        except InputError:
            return
        if self._op.make_inputs:
            with blaming(self._op, "make_inputs"):
                made = self._op.make_inputs(self._values, every, self._rng)
                pairs = zip(self._sources, made, strict=True)
                drawn = {source: one for source, one in pairs if isinstance(source, int)}
            yield [np.asarray(drawn[index], dtype) for index, dtype in enumerate(self._dtypes)]


def _size(shapes: Shapes) -> int:
    return max(map(math.prod, shapes), default=0)


def _constants_in(function: onnx.FunctionProto) -> Iterator[np.ndarray]:
    for attribute in (one for node in function.node for one in node.attribute):
        if attribute.HasField("t"):
            yield numpy_helper.to_array(attribute.t).astype(np.float64)
        elif attribute.type in (attribute.FLOAT, attribute.FLOATS) or attribute.name == "value_int":
            yield np.array(helper.get_attribute_value(attribute))
