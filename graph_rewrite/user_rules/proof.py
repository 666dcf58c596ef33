"""Holds an op's reference and kernel to the chain that it would replace, in onnxruntime."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from boxforge.errors import InputError
from boxforge.graph_rewrite.user_rules import trials
from boxforge.graph_rewrite.user_rules.graph import Graph
from boxforge.graph_rewrite.user_rules.matching import Match
from boxforge.graph_rewrite.user_rules.trials import Shapes
from boxforge.models import open_session, run_on
from boxforge.native.user_op import UserOp, run_reference
from boxforge.ops.chains import Decline, Operand
from boxforge.ops.user_code import blaming

#: Above this many values, only the reference sees the real shapes: the CPU executor is slow.
_MOST_FOR_THE_KERNEL = 1 << 16
_HALF_TOLERANCE, _ROUNDING = 4e-3, 4 * float(np.finfo(np.float32).eps)
#: In steps: a few roundings of a float32 sum that spans the 256 steps.
_TIE = 1024 * _ROUNDING
Arrays = list[np.ndarray]


class Disproven(Exception):
    """The op does not compute what the chain does."""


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
        self._function = function = match.function
        self._dtypes = [str(n.dtype) for n, v in zip(match.inputs, fixed, strict=True) if v is None]
        infos = [
            helper.make_tensor_value_info(
                n, helper.np_dtype_to_tensor_dtype(np.dtype(str(one.dtype))), None
            )
            for n, one in zip(function.input, match.inputs, strict=True)
        ]
        self._inner = [
            n for one in function.node if one.op_type != "Constant" for n in one.output if n
        ]
        made = [name for node in function.node for name in node.output if name]
        model = graph.model_of(function.node, infos, made)
        try:
            self._session = open_session(model, optimise=False, fuse_quantisers=False)
        except InputError as error:
            raise Decline(f"it cannot be proven: {error}") from None
        self._kernel, self._rng = UserOp(match.op, match.values), np.random.default_rng(0)
        self._marks = trials.landmarks(
            [*self._own_constants(), *(n for n in fixed if n is not None)]
        )
        self._tried: dict[Shapes, bool] = {}
        self._swept = set[int]()
        #: What float32 loses inside the chain on usual values, which it also loses on tiny ones.
        self._floors = [0.0] * len(function.output)

    def hold(self, declared: Sequence[Any], real: Shapes) -> None:
        others = [one for one in trials.other_sizes(declared, real) if one != real]
        usable = [one for one in (real, *others) if self._try(one)]
        if not usable:
            raise Decline("it cannot be proven: the chain and the op take none of the shapes tried")
        if (rank := max(map(len, real), default=0)) in self._swept:
            return
        # A shape with few values would leave most of each sweep untried.
        roomy = [one for one in usable if max(map(math.prod, one), default=0) >= 64] or usable[:1]
        least = min(roomy, key=lambda shapes: sum(map(math.prod, shapes)))
        for shapes in (*trials.smaller(least), least):
            try:
                if self._try(shapes):
                    self._sweep(shapes)
                    break
            except Disproven:
                if shapes == least:  # At others, the rule may rightly rest on the fixed sizes.
                    raise
        self._swept.add(rank)

    def _try(self, shapes: Shapes) -> bool:
        if shapes not in self._tried:
            pairs = zip(shapes, self._dtypes, strict=True)
            fed = [trials.usual(shape, dtype, self._rng) for shape, dtype in pairs]
            draws = fed, *self._valid_inputs(fed), [np.asarray(np.abs(one) % 4) for one in fed]
            self._tried[shapes] = any(self._compare(one, is_usual=True) for one in draws)
        return self._tried[shapes]

    def _sweep(self, shapes: Shapes) -> None:
        for _ in range(min(8, math.ceil(64 / max([1, *map(math.prod, shapes)])))):
            pairs = zip(shapes, self._dtypes, strict=True)
            columns = [
                trials.varied(shape, dtype, self._marks, self._rng) for shape, dtype in pairs
            ]
            for row in zip(*columns, strict=True):
                self._compare([values for values, _ in row], is_placed=row[0][1])

    def _valid_inputs(self, like: Arrays) -> Iterator[Arrays]:
        shapes = [one.shape for one in self._with_constants(like)]
        if self._op.make_inputs and self._takes(shapes):
            with blaming(self._op, "make_inputs"):
                made = self._op.make_inputs(self._values, shapes, self._rng)
                fed = [one for one, fixed in zip(made, self._fixed, strict=True) if fixed is None]
            yield [np.asarray(one, dtype) for one, dtype in zip(fed, self._dtypes, strict=True)]

    def _takes(self, shapes: Sequence[Any]) -> bool:
        try:
            self._op.output_shapes(self._values, shapes)
        except InputError:
            return False
        return True

    def _with_constants(self, fed: Arrays) -> Arrays:
        rest = iter(fed)
        return [next(rest) if one is None else one for one in self._fixed]

    def _chain(self, inputs: Arrays) -> dict[str, np.ndarray]:
        feeds = dict(zip(self._function.input, inputs, strict=True))
        return feeds | run_on(self._session, feeds)

    def _compare(self, fed: Arrays, is_usual: bool = False, is_placed: bool = False) -> bool:
        """False if these inputs say nothing."""
        inputs, op = self._with_constants(fed), self._op
        if not self._takes([one.shape for one in inputs]):
            return False
        try:
            tensors = self._chain(inputs)
        except InputError:
            return False
        if any(np.isinf(tensors[n]).any() for n in self._inner if tensors[n].dtype.kind == "f"):
            return False  # The chain overflows where a wider reference does not.
        with blaming(op, "reference"), np.errstate(all="ignore"):
            sides = {"reference": run_reference(op, self._values, inputs)}
        if not is_usual or sum(one.size for one in fed) <= _MOST_FOR_THE_KERNEL:
            sides["kernel"] = self._kernel(inputs)
        for index, name in enumerate(self._function.output):
            due = tensors[name]
            if is_usual and due.dtype.kind == "f":
                self._floors[index] = max(self._floors[index], _ROUNDING * _peak(due))
            for side, results in sides.items():
                got = results[index]
                if (got.shape, got.dtype) != (due.shape, due.dtype):
                    raise Disproven(
                        f"the op's {side} gives {got.dtype} {list(got.shape)}, and the chain "
                        f"{due.dtype} {list(due.shape)}"
                    )
                wrong = self._differing(index, got, tensors)
                if wrong.any() and due.dtype.kind == "f" and not is_placed:
                    wrong = self._differing(index, got, tensors, self._sway(fed, name, due))
                if wrong.any():
                    at = tuple(np.argwhere(wrong)[0].tolist())
                    where = (
                        f"for {fed[0][at]:.7g}"
                        if fed and fed[0].shape == due.shape
                        else f"at {list(at)}"
                    )
                    raise Disproven(
                        f"{where} the op's {side} gives {got[at]:.7g}, and the chain {due[at]:.7g}"
                    )
        return any(np.isfinite(tensors[name]).any() for name in self._function.output)

    def _differing(
        self, index: int, got: np.ndarray, tensors: dict[str, np.ndarray], slack: float = 0
    ) -> np.ndarray:
        due = tensors[name := self._function.output[index]]
        gaps = np.abs(got.astype(np.float64) - due)
        if due.dtype.kind != "f":
            return np.asarray(gaps > self._is_tie(name, tensors))
        share = max(self._op.tolerance, _HALF_TOLERANCE * (due.dtype == np.float16))
        allowed = share * _peak(due) + self._floors[index] + slack + float(np.finfo(due.dtype).tiny)
        return np.asarray(~(gaps <= allowed) & ~np.isnan(due))

    def _sway(self, fed: Arrays, name: str, due: np.ndarray) -> float:
        """How far the chain's own rounding can move it, as for the sine of a large number."""
        nudged = [
            np.asarray(n * (1 + _ROUNDING * self._rng.choice([-1, 1], n.shape)), n.dtype)
            if n.dtype.kind == "f"
            else n
            for n in fed
        ]
        return _peak(self._chain(self._with_constants(nudged))[name] - due)

    def _is_tie(self, name: str, tensors: dict[str, np.ndarray]) -> np.ndarray | bool:
        """Halfway between two steps, the order of a float sum decides what a quantiser gives."""
        node = next(one for one in self._function.node if name in one.output)
        if node.op_type != "QuantizeLinear" or node.input[0] not in self._inner:
            return False
        real, scale = (tensors[one].astype(np.float64) for one in node.input[:2])
        axis = next((one.i for one in node.attribute if one.name == "axis"), 1)
        if scale.size > 1:
            if scale.ndim > 1:
                return False
            scale = scale.reshape(-1, *[1] * (real.ndim - 1 - axis % real.ndim))
        return np.abs(real / scale % 1 - 0.5) <= _TIE

    def _own_constants(self) -> Iterator[np.ndarray]:
        for attribute in (one for node in self._function.node for one in node.attribute):
            if attribute.HasField("t"):
                yield numpy_helper.to_array(attribute.t).astype(np.float64)
            elif attribute.type in (attribute.FLOAT, attribute.FLOATS):
                yield np.array(helper.get_attribute_value(attribute))


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
