import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from boxforge.calib import to_fp16, uses_fp16, with_explicit_rounding
from boxforge.calib.typed_graph import FLOAT, HALF, tensor_types
from boxforge.models import open_session
from boxforge.ops.builder import Builder, Value


def model_of(function):
    g = Builder(17, "t")
    output = function(g, Value(g, "x"))
    info = helper.make_tensor_value_info
    inputs, outputs = [info("x", FLOAT, [1, 1, 2, 2])], [info(output.name, FLOAT, [None] * 4)]
    graph = helper.make_graph(g.nodes, "g", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def lowered(function):
    model, pinned = to_fp16(model_of(function))
    onnx.checker.check_model(model, full_check=True)
    return model, pinned


def simulate(model, value):
    feeds = {"x": np.full((1, 1, 2, 2), value, np.float32)}
    return open_session(with_explicit_rounding(model)).run(None, feeds)[0]


def test_the_backbone_is_fp16_behind_one_cast_and_the_op_returns_fp32(sample_fp16, sample_fp32):
    model = sample_fp16.model
    types, nodes = tensor_types(model), model.graph.node
    assert {types[name] for one in nodes if one.op_type == "Conv" for name in one.input} == {HALF}
    assert [node.op_type for node in nodes].count("Cast") == 1
    assert {types[name] for name in nodes[-1].input} == {HALF}
    assert types["det_boxes"] == types["det_scores"] == types["images"] == FLOAT
    assert model.ByteSize() < 0.6 * sample_fp32.model.ByteSize()
    assert uses_fp16(model) and not uses_fp16(sample_fp32.model)
    assert sample_fp16.pinned == ()


def test_the_simulation_overflows_where_fp16_would():
    model, _ = lowered(lambda g, x: x * x / x)
    assert np.isinf(simulate(model, 300)).all()
    assert (simulate(model, 200) == 200).all()


def test_the_simulation_rounds_after_every_node():
    model, _ = lowered(lambda g, x: x + 2048.0 - 2048.0)
    assert (simulate(model, 0.75) == 0).all()


@pytest.mark.parametrize("constant", [1e6, 1e-9])
def test_a_constant_that_fp16_cannot_hold_pins_its_node(constant):
    model, pinned = lowered(lambda g, x: g.op("Relu", x) * constant)
    assert len(pinned) == 1 and "does not fit" in pinned[0].reason
    np.testing.assert_allclose(simulate(model, 2), 2 * constant, rtol=1e-6)


def test_resize_scales_and_arithmetic_on_shapes_stay_fp32():
    def resize(g, x):
        scales = g.op("Shape", g.op("Relu", x)).cast(np.float32) * 4097.0 / 4097.0
        return g.op("Resize", x, Value(g, ""), scales)

    model, pinned = lowered(resize)
    types = tensor_types(model)
    node = next(node for node in model.graph.node if node.op_type == "Resize")
    assert (types[node.input[0]], types[node.input[2]], pinned) == (HALF, FLOAT, [])
    assert simulate(model, 1).shape == (1, 1, 4, 4)


def test_a_shared_constant_serves_both_precisions():
    def shared(g, x):
        half = g.op("Identity", 0.5)
        return (x * half).cast(np.float32) * (g.op("Size", x).cast(np.float32) * half)

    model, _ = lowered(shared)
    assert (simulate(model, 3) == 3).all()
    assert TensorProto.FLOAT16 in {tensor.data_type for tensor in model.graph.initializer}
