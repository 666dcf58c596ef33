"""Runs a chain in onnxruntime and its op both ways, on one set of inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from boxforge.errors import InputError
from boxforge.graph_rewrite.user_rules.graph import Graph
from boxforge.graph_rewrite.user_rules.matching import Match
from boxforge.models import open_session, run_on
from boxforge.native.user_op import UserOp, run_reference
from boxforge.ops.chains import Decline
from boxforge.ops.inference import tensor_info
from boxforge.ops.user_code import blaming

#: In values. A kernel runs at every small shape, and at larger ones until it has had its share.
_SMALL, _SHARE_OF_AN_OP = 1 << 16, 1 << 24
_HALF_TOLERANCE, _ROUNDING = 4e-3, 4 * float(np.finfo(np.float32).eps)
#: In steps: a few roundings of a float32 sum that spans the 256 steps.
_TIE = 1024 * _ROUNDING
Arrays = list[np.ndarray]
Tensors = Mapping[str, np.ndarray]
#: For each input of the op, a constant or the position of a fed tensor. One may serve several.
Sources = Sequence[np.ndarray | int]


class Disproven(Exception):
    """The op does not compute what the chain does."""


class Comparison:
    def __init__(self, graph: Graph, match: Match, sources: Sources, spent: Counter[str]) -> None:
        """`spent` counts, for each op, the values of the large inputs that its kernel has had."""
        self._op, self._values, self._sources, self._spent = match.op, match.values, sources, spent
        self._function = function = match.function
        dtypes = [one.dtype for one in match.inputs]
        infos = [tensor_info(*pair, None) for pair in zip(function.input, dtypes, strict=True)]
        self._makers = {name: node for node in function.node for name in node.output if name}
        self._inner = [name for name, node in self._makers.items() if node.op_type != "Constant"]
        model = graph.model_of(function.node, infos, list(self._makers))
        try:
            self._session = open_session(model, optimise=False, fuse_quantisers=False)
        except InputError as error:
            raise Decline(f"it cannot be proven: {error}") from None
        self._kernel, self._rng = UserOp(match.op, match.values), np.random.default_rng(0)
        #: What float32 loses inside the chain on usual values, which it also loses on tiny ones.
        self._floors = dict.fromkeys(function.output, 0.0)

    def with_constants(self, fed: Arrays) -> Arrays:
        return [fed[one] if isinstance(one, int) else one for one in self._sources]

    def __call__(self, fed: Arrays, is_usual: bool = False, is_placed: bool = False) -> int:
        """The number of values compared. Raises Disproven, or Decline if the op refuses them."""
        try:
            tensors = self._chain(fed)
        except InputError:
            return 0
        if any(np.isinf(tensors[n]).any() for n in self._inner if tensors[n].dtype.kind == "f"):
            return 0  # The chain overflows where a wider reference does not.
        size = sum(one.size for one in fed)
        is_large = is_usual and size > _SMALL
        with_kernel = not is_large or self._spent[self._op.name] < _SHARE_OF_AN_OP
        sides = self._op_results(self.with_constants(fed), with_kernel)
        self._spent[self._op.name] += size * is_large
        for index, name in enumerate(self._function.output):
            if is_usual and tensors[name].dtype.kind == "f":
                self._floors[name] = max(self._floors[name], _ROUNDING * _peak(tensors[name]))
            for side, results in sides.items():
                self._hold(side, results[index], name, tensors, fed, is_placed)
        return sum(int(np.isfinite(tensors[name]).sum()) for name in self._function.output)

    def _chain(self, fed: Arrays) -> Tensors:
        feeds = dict(zip(self._function.input, self.with_constants(fed), strict=True))
        return feeds | run_on(self._session, feeds)

    def _op_results(self, inputs: Arrays, with_kernel: bool) -> dict[str, Arrays]:
        with blaming(self._op, "reference"), np.errstate(all="ignore"):
            try:
                sides = {"reference": run_reference(self._op, self._values, inputs)}
                return sides | ({"kernel": self._kernel(inputs)} if with_kernel else {})
            except InputError as refusal:
                raise Decline(str(refusal)) from None

    def _hold(
        self, side: str, got: np.ndarray, name: str, tensors: Tensors, fed: Arrays, is_placed: bool
    ) -> None:
        due = tensors[name]
        if (got.shape, got.dtype) != (due.shape, due.dtype):
            ours, theirs = (f"{one.dtype} {list(one.shape)}" for one in (got, due))
            raise Disproven(f"the op's {side} gives {ours}, and the chain {theirs}")
        gaps = np.where(np.isnan(due), 0, np.abs(got.astype(np.float64) - due))
        if due.dtype.kind == "f":
            share = max(self._op.tolerance, _HALF_TOLERANCE * (due.dtype == np.float16))
            allowed = share * _peak(due) + self._floors[name] + float(np.finfo(due.dtype).tiny)
            if not (gaps <= allowed).all():
                allowed += self._sway(fed, name, due, is_placed)
            wrong = ~(gaps <= allowed)
        else:
            wrong = gaps > self._is_tie(name, tensors)
        if wrong.any():
            at = np.unravel_index(np.argmax(wrong), due.shape)
            is_pointwise = len(fed) == 1 and fed[0].shape == due.shape
            where = f"for {fed[0][at]:.7g}" if is_pointwise else f"at {list(map(int, at))}"
            raise Disproven(
                f"{where} the op's {side} gives {got[at]:.7g}, and the chain {due[at]:.7g}"
            )

    def _sway(self, fed: Arrays, name: str, due: np.ndarray, is_placed: bool) -> float:
        """How far the chain's own rounding can move it, as for the sine of a large number."""

        def nudged(values: np.ndarray) -> np.ndarray:
            factors = 1 + _ROUNDING * self._rng.choice([-1, 1], values.shape)
            return np.asarray(values * factors, values.dtype)

        moved = self._chain([nudged(n) if n.dtype.kind == "f" else n for n in fed])[name]
        if moved.shape != due.shape:
            return 0
        gaps = np.nan_to_num(np.abs(moved - due), posinf=0)
        # Some placed values lie on a step of the chain, whose height is no rounding.
        return 4 * float(np.median(gaps)) if is_placed else _peak(gaps)

    def _is_tie(self, name: str, tensors: Tensors) -> np.ndarray | bool:
        """Halfway between two steps, the order of a float sum decides what a quantiser gives."""
        node = self._makers[name]
        if node.op_type != "QuantizeLinear" or node.input[0] not in self._inner:
            return False
        real, scale = (tensors[one].astype(np.float64) for one in node.input[:2])
        axis = next((one.i for one in node.attribute if one.name == "axis"), 1)
        if scale.size > 1:
            if scale.ndim > 1:
                return False
            scale = scale.reshape(-1, *[1] * (real.ndim - 1 - axis % real.ndim))
        return np.abs(real / scale % 1 - 0.5) <= _TIE


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
