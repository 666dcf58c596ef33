"""Small, seeded changes to a model's tail, and changes that must make no difference."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from boxforge.graph_rewrite.detector.tail import Tail
from boxforge.models import ImageInput, copy_of, open_session, run_session, sample_feeds
from tests.support.graphs import rename

_SWAPS = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Sin": "Cos", "Cos": "Sin", "Sigmoid": "Tanh"}


def scrambled(model, seed=0):
    """Without metadata or meaningful names, and with commutative operands swapped."""
    model, rng = copy_of(model), np.random.default_rng(seed)
    graph = model.graph
    names = [one.name for one in (*graph.input, *graph.initializer)]
    names = list(dict.fromkeys(names + [name for node in graph.node for name in node.output]))
    names = [name for name in names if name]
    rename(
        graph, {name: f"v{n}" for name, n in zip(names, rng.permutation(len(names)), strict=True)}
    )
    for node in graph.node:
        node.name = node.doc_string = ""
        if node.op_type in ("Add", "Mul", "And", "Or", "Equal", "Min", "Max"):
            node.input.reverse()
    del model.metadata_props[:]
    model.producer_name = model.doc_string = ""
    return model


def mutated(model, seed):
    """One change that onnxruntime can still run, and its description."""
    rng, image = np.random.default_rng(seed), ImageInput.of(model)
    tail = {node.outputs[0].name for node in Tail(model, [image.name]).nodes}
    while True:
        changed = copy_of(model)
        nodes = [node for node in changed.graph.node if node.output[0] in tail]
        change = rng.choice([_change_a_constant] * 2 + [_insert_a_bound, _swap_an_operator])
        node = nodes[rng.integers(len(nodes))]
        description = change(changed.graph, node, rng)
        try:
            if description:
                run_session(open_session(changed), sample_feeds(changed, image))
                return changed, f"{node.op_type} {node.output[0]}: {description}"
        except ValueError:
            continue


def _change_a_constant(graph, node, rng):
    constants = {one.name: one for one in graph.initializer} | {
        one.output[0]: one.attribute[0].t for one in graph.node if one.op_type == "Constant"
    }
    floats = [
        index
        for index, name in enumerate(node.input)
        if name in constants and constants[name].data_type == onnx.TensorProto.FLOAT
    ]
    if not floats:
        return None
    index = floats[rng.integers(len(floats))]
    values = numpy_helper.to_array(constants[node.input[index]]).copy()
    where = rng.choice([rng.integers(max(values.size, 1)), slice(None)])
    factor, shift = [(1.03, 0), (0.5, 0), (1, 0.02), (1, -0.25)][rng.integers(4)]
    values.flat[where] = values.flat[where] * factor + shift
    node.input[index] = "changed"
    graph.initializer.append(numpy_helper.from_array(values, "changed"))
    return f"{where} of {values.size} values x {factor} + {shift}"


def _insert_a_bound(graph, node, rng):
    op_type, bound = [("Min", 9e3), ("Min", 100), ("Min", 0.9), ("Max", 0), ("Max", 4)][
        rng.integers(5)
    ]
    graph.initializer.append(numpy_helper.from_array(np.float32(bound), "bound"))
    bounding = helper.make_node(op_type, ["unbounded", "bound"], [node.output[0]])
    position, node.output[0] = list(graph.node).index(node), "unbounded"
    graph.node.insert(position + 1, bounding)
    return f"{op_type} with {bound}"


def _swap_an_operator(graph, node, rng):
    if node.op_type not in _SWAPS:
        return None
    node.op_type = _SWAPS[node.op_type]
    return "swapped in"
