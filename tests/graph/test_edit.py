"""A model comes back from graph-surgeon as it was."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from boxforge.graph.constants import Constants
from boxforge.graph.edit import Names, import_nodes, replace_nodes, to_graph, to_model, to_proto
from boxforge.graph.inference import FLOAT, nested_types
from boxforge.graph.query import bodies, data_tensors, only_consumer, reads, upstream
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


def test_exporting_leaves_the_source_as_it_was_to_the_byte(model):
    nameless = numpy_helper.from_array(np.ones(2, "f4"))
    model.graph.node[0].CopyFrom(helper.make_node("Constant", [], ["two"], value=nameless))
    model.graph.node[1].input[0] = "weight"
    before, graph = model.SerializeToString(), to_graph(model)
    assert Constants(graph, model).value(graph.tensors()["two"]).tolist() == [1, 1]
    assert to_proto(graph.nodes[0]) == to_model(graph, model).graph.node[0] == model.graph.node[0]
    graph.tensors()["weight"].name = "renamed"
    assert to_model(graph, model).graph.initializer[0].name == "renamed"
    assert model.SerializeToString() == before


def test_the_interface_survives_a_second_declaration_and_an_optional_input(model):
    optional = helper.make_value_info("maybe", helper.make_optional_type_proto(info("").type))
    model.graph.input.append(optional)
    model.graph.value_info.append(info("y", ["unknown"]))
    result = to_model(to_graph(model), model)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


def test_sibling_bodies_may_give_one_name_two_meanings():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[2] x, bool c) => (float[2] y) {
            t = Tanh(x)
            y = If(c) <
                then_branch = a () => (float[2] p) {
                    n = Constant<value_ints = [1, 2]>()
                    p = Cast<to = 1>(n)
                },
                else_branch = b () => (float[2] p) { n = Neg(t)  p = Abs(n) }>
        }""")
    graph = to_graph(model)
    fixed, computed = (body.tensors()["n"] for body in bodies(graph.nodes[1]))
    constants, types = Constants(graph, model), nested_types(graph, model)
    assert constants.value(fixed).tolist() == [1, 2] and computed not in constants
    assert (types[id(fixed)], types[id(computed)]) == ((TensorProto.INT64, [2]), (FLOAT, [2]))
    assert only_consumer(graph, graph.tensors()["t"]) is None
