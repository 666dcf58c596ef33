"""Tells a step that computes something else from one that only rounds."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from boxforge._util.types import Arrays
from boxforge.calib.fp16.ranges import LARGEST_HALF
from boxforge.graph.constants import stored
from boxforge.graph.edit import to_proto
from boxforge.graph.inference import FLOAT, HALF
from boxforge.graph.io.weights import values_of
from boxforge.graph.op_kinds import LEARNED
from boxforge.graph.query import producer
from boxforge.ops import DOMAIN
from boxforge.verify.layers.instrumenting import DEQUANTISE, QUANTISE, cast
from boxforge.verify.layers.measure import LIMIT, UNIT, error_of, percent
from boxforge.verify.layers.steps import Route, Step, Steps

#: The weights' rounding may do this many times what one random draw of it does.
_NOISE_MARGIN = 4


class _Formula(NamedTuple):
    """A route without its casts and Q/DQ pairs. Constants are named by their place in the list."""

    nodes: list[tuple[str, list[Any], list[onnx.AttributeProto]]]
    constants: list[gs.Constant]
    weights: list[gs.Constant]


def alteration(steps: Steps, step: Step, inputs: Arrays) -> str | None:
    """What the converted step does differently, if anything."""
    routes = step.converted, step.reference
    if any(node.domain == DOMAIN for route in routes for node in route.nodes):
        return None  # Our overlap op leaves out an export's epsilon on purpose.
    converted, reference = formulas = [_formula(route) for route in routes]
    if converted.nodes == reference.nodes:
        return _changed_constant(step, converted, reference)

    def result(route: Route, shaken: list[gs.Constant]) -> np.ndarray:
        given = {name: inputs[name] for name in route.reads}
        return steps.run([_unrounded(route, shaken)], [step.name], given)[step.name]

    actual, expected = (result(route, []) for route in routes)
    error, allowed = error_of(actual, expected), 2 * UNIT["fp16"] if step.rounds else LIMIT["fp32"]
    if error > allowed:
        for route, formula, plain in zip(routes, formulas, (actual, expected), strict=True):
            allowed += _NOISE_MARGIN * error_of(result(route, formula.weights), plain)
    return _changed_nodes(step, converted, reference) if error > allowed else None


def _passes_on(node: gs.Node) -> bool:
    """Whether it would be an Identity, but for its rounding."""
    if node.op == DEQUANTISE:
        return (quantiser := producer(node.inputs[0])) is not None and quantiser.op == QUANTISE
    if node.op == "Cast":
        return node.attrs["to"] in (FLOAT, HALF)
    return node.op in ("Identity", QUANTISE)


def _formula(route: Route) -> _Formula:
    formula, meaning = _Formula([], [], []), dict[str, Any]()
    for node in route.nodes:
        operands = [
            tensor if isinstance(tensor, gs.Constant) else meaning.get(tensor.name, tensor.name)
            for tensor in node.inputs
        ]
        if _passes_on(node):
            meaning[node.outputs[0].name] = operands[0]
            continue
        for index, operand in enumerate(operands):
            if isinstance(operand, gs.Constant):
                operands[index] = len(formula.constants)
                formula.constants.append(operand)
                if node.op in LEARNED:
                    formula.weights.append(operand)
        meaning.update((out.name, (len(formula.nodes), at)) for at, out in enumerate(node.outputs))
        attributes = sorted(to_proto(node).attribute, key=lambda attribute: attribute.name)
        formula.nodes.append((node.op, operands, attributes))
    formula.nodes.append(("", [meaning[route.output]], []))
    return formula


def _unrounded(route: Route, shaken: list[gs.Constant]) -> Route:
    """A copy. Its constants stay as they are stored, but `shaken` move as far as rounding may."""
    rng, moved, nodes = np.random.default_rng(0), {}, []
    for weight in shaken:
        values = values_of(stored(weight))
        noise = _slack(route, weight) * rng.choice([-1, 1], values.shape)
        moved[weight.name] = gs.Constant(weight.name, np.asarray(values + noise, values.dtype))
    for node in route.nodes:
        inputs = [moved.get(tensor.name) or tensor.copy() for tensor in node.inputs]
        outputs = [tensor.copy() for tensor in node.outputs]
        rounds = node.op != "Identity" and _passes_on(node)
        copy = gs.Node(node.op, node.name, node.attrs, inputs, outputs, node.domain)
        nodes.append(cast(inputs[0], outputs[0], FLOAT) if rounds else copy)
    return replace(route, nodes=tuple(nodes))


def _slack(route: Route, constant: gs.Constant) -> np.ndarray:
    """How far rounding may have moved each value."""
    values = values_of(stored(constant))
    slack = np.zeros(values.shape)
    if values.dtype.kind != "f" or route.precision == "fp32":
        return slack
    sizes = np.nan_to_num(np.abs(values)).clip(0, LARGEST_HALF / 2).astype(np.float16)
    slack += np.spacing(sizes).astype(float) * np.where(sizes < np.abs(values) / 1.001, 1, 0.5)
    for node in (node for node in route.nodes if node.op == QUANTISE):
        if node.inputs[0] is constant and isinstance(node.inputs[1], gs.Constant):
            scale, axis = values_of(stored(node.inputs[1])), node.attrs.get("axis", 1)
            if scale.size > 1 and scale.ndim == 1:
                scale = scale.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))
            slack += scale.max() / 2 if scale.ndim > values.ndim else scale / 2
    return slack


def _changed_constant(step: Step, converted: _Formula, reference: _Formula) -> str | None:
    for constant, original in zip(converted.constants, reference.constants, strict=True):
        actual, expected = values_of(stored(constant)), values_of(stored(original))
        name = original.name.split("/", 1)[1].lstrip("_")
        if actual.shape != expected.shape or "f" not in (actual.dtype.kind, expected.dtype.kind):
            if not np.array_equal(actual, expected):
                return f"its constant {name} is not the reference's"
            continue
        slack = _slack(step.converted, constant) + _slack(step.reference, original)
        changed = ~np.isclose(actual, expected, 4 * UNIT["fp32"], slack, equal_nan=True)
        if changed.any() and expected.size == 1:
            return f"its constant {name} is {actual.item():g}, not {expected.item():g}"
        if changed.any():
            return (
                f"{changed.sum()} of the {expected.size} values of its constant {name} are not the "
                f"reference's, which changes it by {percent(error_of(actual, expected))}"
            )
    return None


def _changed_nodes(step: Step, converted: _Formula, reference: _Formula) -> str:
    actual, expected = (Counter(op for op, *_ in f.nodes[:-1]) for f in (converted, reference))
    added, lost = (", ".join(ops.elements()) for ops in (actual - expected, expected - actual))
    if added and lost:
        return f"it has {added} where the reference has {lost}, and gives another result"
    if added:
        names = [node.name for node in step.converted.operations if node.op in actual - expected]
        return f"the reference has no {added} here" + (f" ({', '.join(names)})" if names else "")
    if lost:
        return f"it gives another result than the reference, which also has {lost} here"
    if [node[2] for node in converted.nodes] != [node[2] for node in reference.nodes]:
        return "its attributes are not the reference's"
    return "it reads other tensors than in the reference, or in another order"
