"""Holds an op's reference and kernel to the chain that it would replace, in onnxruntime."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.user_rules import trials
from boxforge.graph_rewrite.user_rules.comparison import Comparison, Disproven
from boxforge.graph_rewrite.user_rules.graph import Graph
from boxforge.graph_rewrite.user_rules.matching import Match
from boxforge.graph_rewrite.user_rules.trials import Shapes
from boxforge.ops.chains import Decline, Operand
from boxforge.ops.user_code import blaming

#: An integer that is rounded wrongly shows in few results, so many are compared.
_LEAST_INTEGERS, _MOST_DRAWS = 20_000, 500


class Prover:
    """Equal chains are proven once, and then only tried at each new shape."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._proofs = graph, dict[bytes, _Proof]()

    def prove(self, match: Match) -> None:
        """Raises Disproven, or Decline if nothing could be compared."""
        graph = self._graph
        fixed = [graph.constant(n.name) if isinstance(n, Operand) else n for n in match.inputs]
        digest = hashlib.sha256(match.function.SerializeToString())
        digest.update(repr((match.values, [str(one.dtype) for one in match.inputs])).encode())
        for one in fixed:
            digest.update(b"fed" if one is None else repr(one.shape).encode() + one.tobytes())
        if (key := digest.digest()) not in self._proofs:
            self._proofs[key] = _Proof(graph, match, fixed)
        fed: list[Any] = [n for n, value in zip(match.inputs, fixed, strict=True) if value is None]
        self._proofs[key].hold([one.shape for one in fed], tuple(map(self._real_shape, fed)))

    def _real_shape(self, operand: Any) -> tuple[int, ...]:
        if all(isinstance(dim, int) for dim in operand.shape):
            return operand.shape
        sizes = self._graph.measured.get(operand.name) or [0] * len(operand.shape)
        pairs = zip(operand.shape, sizes, strict=True)
        return tuple(dim if isinstance(dim, int) else size or 4 for dim, size in pairs)


class _Proof:
    def __init__(self, graph: Graph, match: Match, fixed: Sequence[np.ndarray | None]) -> None:
        self._op, self._values, self._fixed = match.op, match.values, fixed
        self._compare, self._rng = Comparison(graph, match, fixed), np.random.default_rng(0)
        self._dtypes = [str(n.dtype) for n, v in zip(match.inputs, fixed, strict=True) if v is None]
        given = (one for one in fixed if one is not None)
        self._marks = trials.landmarks([*_constants_in(match.function), *given])
        self._tried: dict[Shapes, bool] = {}
        self._swept_ranks = set[int]()

    def hold(self, declared: Sequence[Any], real: Shapes) -> None:
        usable = [real] * self._try(real)
        for shapes in trials.other_sizes(declared, real):
            with contextlib.suppress(Decline):  # The op will refuse that size in the model too.
                usable += [shapes] * self._try(shapes)
        if not usable:
            raise Decline("it cannot be proven: the chain runs at none of the shapes tried")
        if (rank := max(map(len, real), default=0)) in self._swept_ranks:
            return
        least = min([one for one in usable if _size(one) >= 64] or usable[:1], key=_size)
        for shapes in trials.smaller(least):
            with contextlib.suppress(Decline, Disproven):  # A rule may rest on the fixed sizes.
                if self._try(shapes):
                    self._sweep(shapes)
                    break
        else:
            self._sweep(least)
        self._swept_ranks.add(rank)

    def _try(self, shapes: Shapes) -> bool:
        """False if the chain gives nothing to compare at these shapes."""
        if shapes not in self._tried:
            self._tried[shapes] = any(self._compare(n, is_usual=True) for n in self._draws(shapes))
        return self._tried[shapes]

    def _sweep(self, shapes: Shapes) -> None:
        for _ in range(min(8, math.ceil(64 / max(1, _size(shapes))))):
            pairs = zip(shapes, self._dtypes, strict=True)
            columns = [trials.varied(*pair, self._marks, self._rng) for pair in pairs]
            for row in zip(*columns, strict=True):
                self._compare([values for values, _ in row], is_placed=row[0][1])
        if any(slot.dtype.startswith("int") for slot in self._op.output_slots(self._values)):
            compared = 0
            for _ in range(_MOST_DRAWS):
                if (compared := compared + self._compare(self._usual(shapes))) > _LEAST_INTEGERS:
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
                fed = [one for one, fixed in zip(made, self._fixed, strict=True) if fixed is None]
            yield [np.asarray(one, dtype) for one, dtype in zip(fed, self._dtypes, strict=True)]


def _size(shapes: Shapes) -> int:
    return max(map(math.prod, shapes), default=0)


def _constants_in(function: onnx.FunctionProto) -> Iterator[np.ndarray]:
    for attribute in (one for node in function.node for one in node.attribute):
        if attribute.HasField("t"):
            yield numpy_helper.to_array(attribute.t).astype(np.float64)
        elif attribute.type in (attribute.FLOAT, attribute.FLOATS) or attribute.name == "value_int":
            yield np.array(helper.get_attribute_value(attribute))
