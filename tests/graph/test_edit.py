"""A model comes back from graph-surgeon as it was."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from boxforge.graph.constants import Constants
from boxforge.graph.edit import Names, import_nodes, replace_nodes, to_graph, to_model
from boxforge.graph.query import data_tensors, reads, upstream
from boxforge.models import open_session


def info(name, shape=(2,), kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


@pytest.fixture
def model():
    def branch(name, op):
        node = helper.make_node(op, ["doubled", "inner_weight"], [name])
        return helper.make_graph([node], name, [], [info(name)])

    branches = {"then_branch": branch("a", "Add"), "else_branch": branch("b", "Sub")}
    nodes = [
        helper.make_node("Add", ["weight", "weight"], ["two"]),
        helper.make_node("Mul", ["x", "two"], ["doubled"], name="double"),
        helper.make_node("If", ["flag"], ["chosen"], **branches),
        helper.make_node("Twice", ["chosen"], ["y"], domain="own", overload="second"),
    ]
    nodes[-1].attribute.add(name="none", type=onnx.AttributeProto.INTS)
    weights = [numpy_helper.from_array(np.ones(2, "f4"), n) for n in ("weight", "inner_weight")]
    inputs = [info("x", ["n"]), info("flag", [], TensorProto.BOOL)]
    inputs[0].doc_string = "what goes in"
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    body = [helper.make_node("Add", ["v", "v"], ["w"])]
    twice = helper.make_function(
        "own", "Twice", ["v"], ["w"], body, opsets, ["none"], overload="second"
    )
    graph = helper.make_graph(nodes, "g", inputs, [info("y")], weights)
    model = helper.make_model(graph, opset_imports=opsets, functions=[twice], ir_version=10)
    helper.set_model_props(model, {"names": "['a']"})
    return model


def test_a_round_trip_changes_nothing(model):
    before = model.SerializeToString()
    assert to_model(to_graph(model).cleanup(), model) == model
    assert model.SerializeToString() == before


def test_a_node_reads_what_its_bodies_do(model):
    graph = to_graph(model)
    assert {tensor.name for tensor in reads(graph.nodes[2])} == {"flag", "doubled", "inner_weight"}
    assert [node.op for node in upstream(graph, graph.outputs)] == ["Add", "Mul", "If", "Twice"]
    assert data_tensors(graph.nodes, ["x"]) == {"x", "doubled", "chosen", "y"}


def test_constants_are_worked_out_through_the_operators_asked_for(model):
    graph = to_graph(model)
    two, doubled = (graph.tensors()[name] for name in ("two", "doubled"))
    assert Constants(graph, model).value(two).tolist() == [2, 2]
    assert Constants(graph, model).value(doubled) is None
    assert Constants(graph, model, through=["Identity"]).value(two) is None


def test_replaced_nodes_keep_their_place_and_leave_nothing_behind(model):
    graph = to_graph(model)
    name = Names(graph).fresh("double")
    new = import_nodes(graph, [helper.make_node("Neg", ["x"], ["doubled"], name=name)])
    replace_nodes(graph, [graph.nodes[1]], new)
    edited = to_model(graph.cleanup(), model)
    assert [node.name or node.op_type for node in edited.graph.node] == ["double_", "If", "Twice"]
    assert [weight.name for weight in edited.graph.initializer] == ["inner_weight"]
    feeds = {"x": np.float32([3, 4]), "flag": np.array(True)}
    assert open_session(edited).run(None, feeds)[0].tolist() == [-4, -6]
