"""Tells a step that computes something else from one that only rounds."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.calib.fp16.lowering import LARGEST_HALF
from boxforge.calib.typed_graph import FLOAT, HALF
from boxforge.graph.io.weights import values_of
from boxforge.graph.op_kinds import LEARNED
from boxforge.ops import DOMAIN
from boxforge.verify.layers.measure import LIMIT, UNIT, error_of, percent
from boxforge.verify.layers.opening import DEQUANTISE, QUANTISE
from boxforge.verify.layers.routes import Route
from boxforge.verify.layers.steps import Arrays, Step, Steps

#: The weights' rounding may do this many times what one random draw of it does.
_NOISE_MARGIN = 4


class _Formula(NamedTuple):
    """A route without its casts and Q/DQ pairs. Constants are named by their place in the list."""

    nodes: list[tuple[str, list[Any], list[onnx.AttributeProto]]]
    constants: list[str]
    weights: list[str]


def alteration(steps: Steps, step: Step, expected: Arrays) -> str | None:
    """What the converted step does differently, if anything. `expected` holds its inputs."""
    routes = step.converted, step.reference
    if any(node.domain == DOMAIN for route in routes for node in route.nodes):
        return None  # Our overlap op leaves out an export's epsilon on purpose.
    ours, theirs = map(_formula, routes)
    if ours.nodes == theirs.nodes:
        return _changed_constant(step, ours, theirs)

    def result(route: Route) -> np.ndarray:
        return steps.run([route], [step.name], {n: expected[n] for n in route.reads})[step.name]

    found, due = (result(_unrounded(route)) for route in routes)
    error, allowed = error_of(found, due), 2 * UNIT["fp16"] if step.rounds else LIMIT["fp32"]
    if error > allowed:
        for route, formula, plain in zip(routes, (ours, theirs), (found, due), strict=True):
            shaken = _unrounded(_shaken(route, formula.weights))
            allowed += _NOISE_MARGIN * error_of(result(shaken), plain)
    return _changed_nodes(step, ours, theirs) if error > allowed else None


def _passes_on(node: onnx.NodeProto, quantised: set[str]) -> bool:
    """Whether it would be an Identity, but for its rounding."""
    if node.op_type == "Cast":
        return any(one.name == "to" and one.i in (FLOAT, HALF) for one in node.attribute)
    return node.op_type in ("Identity", QUANTISE) or (
        node.op_type == DEQUANTISE and node.input[0] in quantised
    )


def _quantised(route: Route) -> set[str]:
    return {node.output[0] for node in route.nodes if node.op_type == QUANTISE}


def _formula(route: Route) -> _Formula:
    formula, quantised = _Formula([], [], []), _quantised(route)
    meaning: dict[str, Any] = {}
    for node in route.nodes:
        operands = [meaning.get(name, name) for name in node.input]
        if _passes_on(node, quantised):
            meaning[node.output[0]] = operands[0]
            continue
        for index, name in enumerate(operands):
            if name in route.constants:
                operands[index] = len(formula.constants)
                formula.constants.append(name)
                formula.weights.extend([name] * (node.op_type in LEARNED))
        meaning.update((name, (len(formula.nodes), at)) for at, name in enumerate(node.output))
        formula.nodes.append((node.op_type, operands, sorted(node.attribute, key=lambda a: a.name)))
    formula.nodes.append(("", [meaning[route.output]], []))
    return formula


def _unrounded(route: Route) -> Route:
    """Its constants stay as they are stored."""
    quantised = _quantised(route)
    nodes = [
        helper.make_node("Cast", one.input[:1], one.output, to=FLOAT)
        if one.op_type != "Identity" and _passes_on(one, quantised)
        else one
        for one in route.nodes
    ]
    return replace(route, nodes=tuple(nodes))


def _slack(route: Route, name: str) -> np.ndarray:
    """How far rounding may have moved each value of a constant."""
    values = values_of(route.constants[name])
    slack = np.zeros(values.shape)
    if values.dtype.kind != "f" or route.precision == "fp32":
        return slack
    sizes = np.nan_to_num(np.abs(values)).clip(0, LARGEST_HALF / 2).astype(np.float16)
    slack += np.spacing(sizes).astype(float) * np.where(sizes < np.abs(values) / 1.001, 1, 0.5)
    for node in route.nodes:
        if node.op_type == QUANTISE and node.input[0] == name and node.input[1] in route.constants:
            scale = values_of(route.constants[node.input[1]])
            axis = next((one.i for one in node.attribute if one.name == "axis"), 1)
            if scale.size > 1 and scale.ndim == 1:
                scale = scale.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))
            slack += scale.max() / 2 if scale.ndim > values.ndim else scale / 2
    return slack


def _shaken(route: Route, weights: list[str]) -> Route:
    constants, rng = dict(route.constants), np.random.default_rng(0)
    for name in weights:
        values = values_of(constants[name])
        moved = values + _slack(route, name) * rng.choice([-1, 1], values.shape)
        constants[name] = numpy_helper.from_array(moved.astype(values.dtype), name)
    return replace(route, constants=constants)


def _changed_constant(step: Step, ours: _Formula, theirs: _Formula) -> str | None:
    for our_name, their_name in zip(ours.constants, theirs.constants, strict=True):
        found = values_of(step.converted.constants[our_name])
        due = values_of(step.reference.constants[their_name])
        name = their_name.split("/", 1)[1].lstrip("_")
        if found.shape != due.shape or "f" not in (found.dtype.kind, due.dtype.kind):
            if not np.array_equal(found, due):
                return f"its constant {name} is not the reference's"
            continue
        slack = _slack(step.converted, our_name) + _slack(step.reference, their_name)
        changed = ~np.isclose(found, due, 4 * UNIT["fp32"], slack, equal_nan=True)
        if changed.any() and due.size == 1:
            return f"its constant {name} is {found.item():g}, not {due.item():g}"
        if changed.any():
            return (
                f"{changed.sum()} of the {due.size} values of its constant {name} are not the "
                f"reference's, which changes it by {percent(error_of(found, due))}"
            )
    return None


def _changed_nodes(step: Step, ours: _Formula, theirs: _Formula) -> str:
    have, due = (Counter(node[0] for node in one.nodes[:-1]) for one in (ours, theirs))
    added, lost = (", ".join(one.elements()) for one in (have - due, due - have))
    if added and lost:
        return f"it has {added} where the reference has {lost}, and gives another result"
    if added:
        names = [node.name for node in step.converted.operations if node.op_type in have - due]
        return f"the reference has no {added} here" + f" ({', '.join(names)})" * bool(names)
    if lost:
        return f"it gives another result than the reference, which also has {lost} here"
    if [node[2] for node in ours.nodes] != [node[2] for node in theirs.nodes]:
        return "its attributes are not the reference's"
    return "it reads other tensors than in the reference, or in another order"
