"""Seeded edits of a detector's tail: one or two nodes on any edge, or one changed setting."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from boxforge.errors import InputError
from boxforge.graph.extract import part_of
from boxforge.graph.op_kinds import BRANCHING
from boxforge.graph_rewrite.detector.samples import Samples
from boxforge.graph_rewrite.detector.tail import Tail
from boxforge.models import copy_of, open_session, run_on
from boxforge.ops.builder import Builder, Value
from boxforge.ops.nodes import standard_opset

_SWAPS = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Sin": "Cos", "Cos": "Sin", "Sigmoid": "Tanh"}
_SWAPS |= {"Greater": "GreaterOrEqual", "ReduceMax": "ReduceMean", "ReduceMin": "ReduceMax"}
_LENGTHS = [1, 2, 7, 50, 150, 299, 400, 1000, 1499, 1600, 2000, 2099]


@dataclass(frozen=True)
class Edit:
    model: onnx.ModelProto
    description: str
    #: The classes, counts, indices and bounds that it mentions, for scenes to aim at.
    numbers: tuple[float, ...]


class Editor:
    def __init__(self, model):
        self.model, samples = model, next(Samples.choices(model))
        self.feeds, tail = samples.usual(), Tail(model, samples.data_inputs)
        rng = np.random.default_rng(0)
        for name in samples.data_inputs:
            self.feeds[name] = rng.random(self.feeds[name].shape, np.float32)
        stored = {node.output[0] for node in model.graph.node}
        self.nodes = [n for n in tail.nodes if n.outputs[0].name in stored and n.op != "If"]
        self.data, selecting = tail.data, set(map(id, tail.selecting))
        # The decode has most nodes, and the selection most ways to hide an edit.
        self.odds = np.array([6.0 if id(node) in selecting else 1.0 for node in self.nodes])
        self.odds *= [2 if node.op in BRANCHING else 1 for node in self.nodes]

    def edit(self, seed):
        """One that onnxruntime can still run."""
        rng = np.random.default_rng(seed)
        while True:
            chosen = self.nodes[rng.choice(len(self.nodes), p=self.odds / self.odds.sum())]
            model = copy_of(self.model)
            node = next(n for n in model.graph.node if n.output[0] == chosen.outputs[0].name)
            position = rng.choice([n for n, name in enumerate(node.input) if name])
            where = f"input {position} of {node.op_type} {node.output[0]}"
            try:
                if made := self._change(model, node, position, rng):
                    del model.graph.value_info[:]
                    run_on(open_session(model, optimise=False), self.feeds)
                    return Edit(model, f"{where}: {made[0]} {made[1:]}", made[1:])
            except InputError:
                continue

    def _change(self, model, node, position, rng):
        if node.op_type in _SWAPS and rng.random() < 0.1:
            node.op_type = _SWAPS[node.op_type]
            return (f"now a {node.op_type}",)
        name = node.input[position]
        values = run_on(open_session(part_of(self.model, [name]), optimise=False), self.feeds)[name]
        if not values.size:
            return None
        if name not in self.data:
            changed, numbers = _changed_constant(values, rng)
            model.graph.initializer.append(numpy_helper.from_array(changed, "edited"))
            node.input[position] = "edited"
            return "changed", *numbers
        g = Builder(standard_opset(model), "edit")
        choices = {"f": _ON_REALS, "i": _ON_WHOLE_NUMBERS}.get(values.dtype.kind, _ON_MASKS)
        choices = _ON_AXES if values.ndim and rng.random() < 0.4 else choices
        change = choices[rng.integers(len(choices))]
        result, *numbers = change(g, Value(g, name), values, rng)
        nodes, everywhere = list(model.graph.node), rng.random() < 0.4
        readers = [reader for reader in nodes if name in reader.input] if everywhere else [node]
        for reader in readers:
            reader.input[:] = [result.name if read == name else read for read in reader.input]
        first = nodes.index(readers[0])
        edited = onnx.GraphProto(node=[*nodes[:first], *g.nodes, *nodes[first:]])
        model.graph.ClearField("node")
        model.graph.MergeFrom(edited)
        return change.__name__.strip("_") + (" for all its readers" if everywhere else ""), *numbers


def _changed_constant(values, rng):
    changed = values.copy()
    where = rng.choice([rng.integers(values.size), slice(None)])
    old = changed.flat[where]
    if values.dtype.kind == "f":
        factor, shift = [(1.03, 0), (0.5, 0), (0.1, 0), (100, 0), (1, 0.02), (1, -0.25)][
            rng.integers(6)
        ]
        changed.flat[where] = old * factor + shift
    elif values.dtype.kind == "b":
        changed.flat[where] = ~old
    else:
        old = np.minimum(old, 10**6)
        changed.flat[where] = [old + 1, old - 1, old // 2, rng.choice(_LENGTHS)][rng.integers(4)]
    return changed, (float(np.ravel(changed.flat[where])[0]),)


def _a_value(values, rng):
    """Mostly one that few values pass, or none."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = finite.min(initial=0), finite.max(initial=0)
    near = [*np.quantile(np.append(finite, 0), [0.001, 0.5, 0.999]), high * 1.5, low - high / 2]
    return np.array(rng.choice([*near, 0, 0.9, 1, 4, 100, 9e3]), values.dtype)


def _an_id(values, rng):
    usual = rng.choice([0, 1, 2, 3, *rng.integers(80, size=4), 78, 79])
    return np.array(rng.choice([usual, usual, rng.choice(_LENGTHS)]), values.dtype)


def _capped(g, x, values, rng):
    bound = (_a_value if values.dtype.kind == "f" else _an_id)(values, rng)
    return g.op(rng.choice(["Min", "Max"]), x, bound), float(bound)


def _nudged(g, x, values, rng):
    op, by = [("Mul", 1.02), ("Mul", 0.3), ("Add", 0.02), ("Add", 1), ("Pow", 1.01)][
        rng.integers(5)
    ]
    return g.op(op, x, np.array(by, values.dtype)), by


def _rectified(g, x, values, rng):
    return (g.op(rng.choice(["Abs", "Relu", "Floor"]), x),)


def _rounded(g, x, values, rng):
    narrow = ["f2", "i4"] if values.dtype.kind == "f" else ["u1", "i1", "i2", "f2", "?"]
    return (x.cast(rng.choice(narrow)).cast(values.dtype),)


def _gated(g, x, values, rng):
    bound = _a_value(values, rng)
    passes = g.op(rng.choice(["Less", "Greater"]), x, bound)
    return g.op("Where", passes, x, np.zeros((), values.dtype)), float(bound)


def _rooted(g, x, values, rng):
    return (g.op("Sqrt", x * x),)


def _merged(g, x, values, rng):
    old, new = _an_id(values, rng), _an_id(values, rng)
    return g.op("Where", g.op("Equal", x, old), new, x), float(old), float(new)


def _wrapped(g, x, values, rng):
    by = np.maximum(_an_id(values, rng), 2)
    return g.op(rng.choice(["Mod", "Div"]), x, by), float(by)


def _paired(g, x, values, rng):
    two = np.array(2, values.dtype)
    return (g.op("Mul", g.op("Div", x, two), two),)


def _shifted(g, x, values, rng):
    return (g.op(rng.choice(["Add", "Sub"]), x, np.array(1, values.dtype)),)


def _one_struck(g, x, values, rng):
    table = np.ones(values.shape[-1:], values.dtype)
    table.flat[place := rng.integers(table.size)] = 0
    return g.op("And" if values.dtype.kind == "b" else "Mul", x, table), float(place)


def _negated(g, x, values, rng):
    return (g.op("Not", x),)


def _sliced(g, x, values, rng):
    axis = rng.choice([np.argmax(values.shape), rng.integers(values.ndim)])
    length, end = int(rng.choice(_LENGTHS)), 1 << 40
    start, stop = [(0, length), (0, length), (-length, end), (1, end), (0, -1)][rng.integers(5)]
    return g.op("Slice", x, [start], [stop], [int(axis)]), float(length)


def _one_replaced(g, x, values, rng):
    axis = int(rng.integers(values.ndim))
    order = np.arange(values.shape[axis])
    first, second = rng.integers(len(order), size=2)
    order[first], order[second] = second, rng.choice([first, second])
    return g.op("Gather", x, order, axis=axis), float(first), float(second)


def _last_padded(g, x, values, rng):
    axis = int(rng.integers(values.ndim))
    pads = np.zeros(2 * values.ndim, np.int64)
    pads[values.ndim + axis] = 1
    return g.op("Pad", g.op("Slice", x, [0], [-1], [axis]), pads), float(values.shape[axis] - 1)


_ON_REALS = [_capped, _capped, _nudged, _rectified, _rounded, _gated, _rooted, _one_struck]
_ON_WHOLE_NUMBERS = [_capped, _merged, _merged, _wrapped, _paired, _rounded, _shifted]
_ON_MASKS = [_one_struck, _negated]
_ON_AXES = [_sliced, _sliced, _sliced, _one_replaced, _last_padded]
