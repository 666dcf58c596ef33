import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import boxforge
from boxforge.calib.typed_graph import tensor_types
from boxforge.custom import Builder, Decline, Rule, Symbol, Tensor, load_ops, using_ops
from boxforge.engine.build import Engine, _notes
from boxforge.errors import InputError
from boxforge.graph_rewrite.user_rules import apply_rules, comparison
from boxforge.inspection import inspect
from boxforge.models import copy_of, declared_shape, open_session, read_model, run_on
from boxforge.native.user_op import UserOp, run_reference
from boxforge.onnx_files.saving import save_model
from boxforge.ops.nodes import single_op_model, with_min_opset, without_functions
from boxforge.ops.registry import user_ops_in
from boxforge.ops.user_nodes import adopted, drop_unused_functions, user_nodes
from boxforge.portable import copy_ops
from boxforge.runtime import Model
from boxforge.verify import verify
from tests.support.exports import constants_to_initializers
from tests.support.precision import conv, detector_with, model_of, write_images
from tests.support.user_ops import CLAMP, shared_cache  # noqa: F401

(OP,) = load_ops(CLAMP)
CHAIN = "c = Clip(x, zero, six) y = Mul(c, third)"
X = np.random.default_rng(0).normal(0, 5, (2, 3, 7)).astype(np.float32)


def model(body, outputs="y", opset=17, stored="", inputs="float[N,3,W] x"):
    listed = ", ".join(f"float[N,3,W] {name}" for name in outputs.split())
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "mine": 1]> g ({inputs}) => ({listed}) '
        f"<float zero = {{0}}, float six = {{6}}, float third = {{0.3}} {stored}> {{ {body} }}"
    )


def saved(proto, folder, name="original.onnx"):
    onnx.save(proto, folder / name)
    return folder / name


def assert_same_everywhere(original, result, x=X):
    """As its function, and by its kernel."""
    onnx.checker.check_model(result, full_check=True)
    with using_ops(CLAMP):
        sides = run_on(open_session(result), {"x": x}), Model(result).run({"x": x})
    for name, due in run_on(open_session(original), {"x": x}).items():
        for side in sides:
            np.testing.assert_allclose(side[name], due, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        (CHAIN, 13),
        ("c = Clip(x, , six) y = Mul(third, c)", 17),
        ("k = Constant<value_int = 4>() h = Cast<to = 1>(k) c = Clip(x, h) y = Mul(c, h)", 17),
        ("c = Clip<min = -1.0, max = 2.0>(x) y = Mul(c, third)", 9),
    ],
)
def test_a_chain_is_replaced_however_it_is_written(body, opset):
    original = model(body, opset=opset)
    result, report = apply_rules(original, [OP])
    assert [node.op_type for node in result.graph.node] == ["ClampScale"]
    assert len(report.replaced) == 1 and not report.left
    assert_same_everywhere(original, result)
    assert_same_everywhere(original, with_min_opset(result, 19))


BRANCH = "t () => (float[N,3,W] r) { r = Neg(c) }"
IF = f"b = Cast<to = 9>(six) z = If(b) <then_branch = {BRANCH}, else_branch = {BRANCH}>"
NARROW = replace(OP, inputs=(Tensor("x", "float", (..., Symbol("C", high=2), Symbol("W"))),))


@pytest.mark.parametrize(
    ("original", "op", "reason"),
    [
        (model(f"{CHAIN} z = Neg(c)", "y z"), OP, "also read by the Neg"),
        (model(f"{CHAIN} {IF}", "y z"), OP, "also read by the If"),
        (model(CHAIN, "y c"), OP, "c is an output"),
        (model("c = Clip(x, zero) y = Mul(c, x)"), OP, "not a constant"),
        (model("c = Clip(x) y = Mul(c, v)", stored=", float[3,1] v = {1,2,3}"), OP, "not a scalar"),
        (model(CHAIN), NARROW, "C must be from 0 to 2"),
        (model(CHAIN), replace(OP, inputs=(Tensor("x", "int8", (...,)),)), "must be int8"),
        (model(CHAIN), replace(OP, rules=[Rule(("Clip", "Mul"), lambda *_: None)]), "declines"),
        (model("y = Add(x, z) ", inputs="float[N,3,W] x, float[N,3,W] z"),
         replace(OP, rules=[Rule("Add", lambda _: {})]), "also reads z"),
    ],
)  # fmt: skip
def test_a_chain_is_left_with_the_reason(original, op, reason):
    result, report = apply_rules(original, [op])
    assert result is original and reason in report.left[0].reason


@pytest.mark.parametrize("bound", [1e-3, 6, 5e4, 3e20])
def test_a_rule_that_forgets_a_rarely_active_bound_replaces_nothing(bound):
    def forgetful(clip, mul):
        return {"low": clip.scalar("min"), "high": 3e38, "scale": mul.scalar(1)}

    body = "a = Clip(x, zero) b = Mul(a, six) c = Clip(b, zero, top) y = Mul(c, third)"
    original = model(body, stored=f", float top = {{{float(bound):e}}}")
    result, report = apply_rules(original, [replace(OP, rules=[Rule(("Clip", "Mul"), forgetful)])])
    assert result is original and not report.replaced
    assert "WRONG" in report.wrong_lines()[0]


@pytest.fixture
def without_kernels(monkeypatch):
    """For ops whose kernels would have to be compiled."""
    monkeypatch.setattr(comparison, "UserOp", lambda *op: lambda xs: run_reference(*op, xs))


def one_at_a_time(values, shapes):
    if isinstance(shapes[0][0], int) and shapes[0][0] > 1:
        raise InputError("one at a time")


def with_dims(*dims):
    return replace(OP, inputs=(Tensor("x", "float", dims),), outputs=(Tensor("y", "float", dims),))


RESIDUAL = replace(
    OP,
    inputs=(*OP.inputs, Tensor("skip", "float", (...,))),
    reference=lambda values, inputs: [np.maximum(inputs[0], 0) + inputs[1]],
    rules=[Rule(("Relu", "Add"), lambda relu, add: ({}, [relu.input(0), add.input(1)]))],
)
POSITIONS = model("r = Relu(x) y = Add(r, p)", inputs="float[N,3,W] x, float[1,3,W] p")


@pytest.mark.parametrize(
    ("original", "op", "reason"),
    [
        (POSITIONS, RESIDUAL, "axis 0 of its x is dynamic (N), and the op would fix it at 1"),
        (model(CHAIN), with_dims(..., 1), "dynamic (W)"),
        (model(CHAIN), with_dims(..., Symbol("K", low=1, high=1)), "dynamic (W)"),
        (model(CHAIN), replace(OP, check_shapes=one_at_a_time), "op refuses: one at a time"),
    ],
)
def test_no_rule_freezes_a_dynamic_size(without_kernels, original, op, reason):
    result, report = apply_rules(original, [op])
    assert result is original and reason in report.left[0].reason


def test_a_range_on_a_dynamic_size_is_told(without_kernels):
    report = apply_rules(model(CHAIN), [with_dims(..., Symbol("K", high=4))])[1]
    assert report.replaced_lines()[1].endswith("W (its K) must be from 0 to 4")


def test_a_tensor_may_be_passed_twice_and_its_proof_serves_no_other_chain(without_kernels):
    original = model("r = Relu(x) a = Add(r, x) s = Relu(a) y = Add(s, x)")
    assert len(apply_rules(original, [RESIDUAL])[1].replaced) == 2
    swapped = replace(RESIDUAL, reference=lambda v, inputs: RESIDUAL.reference(v, inputs[::-1]))
    assert apply_rules(original, [swapped])[1].wrong[0].at == "y"


@pytest.mark.parametrize("shape", ["1,3,23001", "N,3,W"])
def test_a_kernel_that_misses_its_last_tile_is_caught(monkeypatch, shape):
    def missing_a_tile(self, inputs, run=UserOp.__call__):
        (y,) = run(self, inputs)
        y.reshape(-1)[y.size // 1024 * 1024 or y.size :] = 0
        return [y]

    monkeypatch.setattr(UserOp, "__call__", missing_a_tile)
    report = apply_rules(model(CHAIN, inputs=f"float[{shape}] x"), [OP])[1]
    assert "kernel gives 0," in report.wrong[0].reason


def test_no_two_functions_in_a_file_have_one_name(tmp_path):
    original = model(f"{CHAIN} d = Clip(x, third) z = Mul(d, six)", "y z")
    result, path = apply_rules(original, [OP])[0], tmp_path / "new.onnx"
    save_model(result, path)
    stored = onnx.load(path)
    assert len({one.name for one in stored.functions}) == 2
    onnx.checker.check_model(stored, full_check=True)
    assert read_model(path) == read_model(saved(result, tmp_path)) == result
    found = run_on(open_session(stored), {"x": X})["z"]
    np.testing.assert_allclose(found, np.maximum(X, 0.3) * 6, rtol=1e-6)
    with using_ops(CLAMP):
        assert {one.op_type for one in without_functions(stored).graph.node} == {OP.name}
    del result.graph.node[0]  # As in FP16, an overload is the only one left.
    drop_unused_functions(result, {OP.domain})
    save_model(result, path)
    assert onnx.load(path).graph.node[0].op_type == OP.name


def test_a_node_without_a_function_does_not_get_that_of_a_chain():
    with using_ops(CLAMP):
        result = apply_rules(adopted(model(f"{CHAIN} z = mine.ClampScale(x)", "y z")), [OP])[0]
        np.testing.assert_array_equal(run_on(open_session(result), {"x": X})["z"], X.clip(0, 6))


def test_a_node_in_a_branch_runs_as_its_body_or_is_refused_by_name(monkeypatch):
    def branch(high):
        nodes = f"a = mine.ClampScale<high = {high}>(x) n = Neg(a) r = mine.ClampScale<low = -9>(n)"
        return f"t () => (float[N,3,W] r) {{ {nodes} }}"

    def body(g: Builder, values, inputs, shapes):
        return [g.clamp(inputs[0], values["low"], values["high"]) * values["scale"]]

    branches = f"then_branch = {branch(1)}, else_branch = {branch(2)}"
    original = model(f"y = If(b) <{branches}>", inputs="float[N,3,W] x, bool b")
    with using_ops(CLAMP), pytest.raises(InputError, match=r"node a is inside the If .* `body`"):
        adopted(original)
    ops = {OP.name: replace(OP, body=body)}
    monkeypatch.setattr("boxforge.ops.user_nodes.user_ops", lambda: ops)
    result = with_min_opset(adopted(original), 19)
    for taken, high in (True, 1), (False, 2):
        found = Model(result).run({"x": X, "b": np.array(taken)})["y"]
        np.testing.assert_array_equal(found, -X.clip(0, high))
    with using_ops(CLAMP):
        assert list(user_ops_in(result)) == [OP.name] and not without_functions(result).functions


def test_nothing_is_said_of_an_nms_that_the_model_lacks(tmp_path):
    source = saved(model_of(clamped, (1, 12, 4, 4)), tmp_path)
    result = boxforge.rewrite(source, tmp_path / "out.onnx", precision="fp16", ops=CLAMP)
    plan = SimpleNamespace(gpu=None, obstacle="there is no GPU", advice=str)
    said = str(
        [result.precision_sections(), _notes(plan, Engine("model.engine", ()), result.model)]
    )
    assert "FP16" in said and "NMS" not in said


def test_a_copy_of_an_op_has_the_data_that_it_reads_or_says_so(tmp_path):
    folder = shutil.copytree(CLAMP, tmp_path / "source")
    for file in folder / "table.txt", folder / "unread.txt", tmp_path / "outside.txt":
        file.write_text("1")
    with (folder / "op.py").open("a") as file:
        file.write("import os\nnp.loadtxt(os.path.dirname(__file__) + '/table.txt')\n")
        file.write("np.fromfile(os.path.dirname(__file__) + '/../outside.txt')\n")
    with using_ops(folder):
        added, lacking = copy_ops(load_ops(folder), tmp_path / "ops")
    assert "table.txt" in added and "does not load" in lacking and "outside.txt" in lacking
    names = {one.name for one in (tmp_path / "ops/ClampScale").iterdir()}
    assert names == {"op.py", "kernel.cu", "table.txt"}


def test_a_reference_that_is_right_at_one_size_only_is_caught():
    def reference(values, inputs):
        return [OP.reference(values, inputs)[0] * (len(inputs[0]) == 1)]

    assert apply_rules(model(CHAIN), [replace(OP, reference=reference)])[1].wrong


@pytest.mark.parametrize(
    ("part", "old"), [("rule", 'clip.scalar("min")'), ("reference", "np.clip")]
)
def test_an_exception_in_users_code_names_the_op_file_and_line(tmp_path, part, old):
    text = (CLAMP / "op.py").read_text().replace('"kernel.cu"', repr(str(CLAMP / "kernel.cu")))
    (tmp_path / "op.py").write_text(text.replace(old, "missing"))
    line = text[: text.index(old)].count("\n") + 1
    with pytest.raises(InputError, match=rf"{part} of ClampScale .*op.py, line {line}.*NameError"):
        apply_rules(model(CHAIN), load_ops(tmp_path))


def test_a_rule_can_decline_in_its_own_words():
    def fuse(clip):
        raise Decline(f"{clip.input().shape} is too wide")

    report = apply_rules(model(CHAIN), [replace(OP, rules=[Rule("Clip", fuse)])])[1]
    assert report.left[0].reason == "('N', 3, 'W') is too wide"


def test_equal_chains_share_a_proof_and_a_function(monkeypatch):
    opened = []
    monkeypatch.setattr(
        comparison, "open_session", lambda *a, **k: opened.append(a) or open_session(*a, **k)
    )
    links = (f"c{n} = Clip(t{n}, zero, six) t{n + 1} = Mul(c{n}, six)" for n in range(20))
    original = model(f"t0 = Neg(x) {' '.join(links)} c = Clip(t20, zero) y = Mul(c, third)")
    result, report = apply_rules(original, [OP])
    assert (len(report.replaced), len(opened), len(result.functions)) == (21, 2, 2)
    assert all(declared_shape(one) == ["N", 3, "W"] for one in result.graph.value_info)
    assert_same_everywhere(original, result)
    assert len(without_functions(result).functions) == 2
    with using_ops(CLAMP):
        assert not without_functions(result).functions


@pytest.mark.parametrize("seed", range(4))
def test_ops_run_anywhere_in_a_graph(seed):
    rng, names, body = np.random.default_rng(seed), ["x"], []
    for step in range(8):
        a, b = rng.choice(names[-3:], 2)
        forms = [f"Sub({a}, {b})", f"Mul(c{step}, third)", f"Mul(six, c{step})"]
        body.append(f"c{step} = Clip({a}, , six) t{step} = {forms[(step + seed) % 3]}")
        names.append(f"t{step}")
    original = model(" ".join(body), "t3 t6 t7")
    assert_same_everywhere(original, apply_rules(original, [OP])[0])


def test_load_says_what_ran_and_what_it_lacks(tmp_path):
    path = saved(apply_rules(model(CHAIN), [OP])[0], tmp_path)
    for ops, kernel in (CLAMP, "general"), (None, "ONNX function"):
        loaded = boxforge.load(path, ops=ops)
        np.testing.assert_allclose(loaded.run({"x": X})["y"], X.clip(0, 6) * 0.3, rtol=1e-6)
        assert loaded.kernels == {"ClampScale": kernel}
    with pytest.raises(InputError, match="input x must be float32"):
        boxforge.load(path, ops=CLAMP).run({"x": X[:, :2]})
    with pytest.raises(InputError, match="--ops"):
        boxforge.load(saved(single_op_model(OP, {}, [["N"]], ["float32"]), tmp_path))
    newer = single_op_model(replace(OP, version=2), {}, [["N"]], ["float32"])
    with pytest.raises(InputError, match=r"version 2, .* declares version 1"):
        boxforge.load(saved(newer, tmp_path), ops=CLAMP)


def test_an_exporters_node_gets_its_defaults_shapes_and_body(monkeypatch):
    original = model(
        "a = mine.ClampScale(x) b = Neg(a) c = mine.ClampScale<low = -2>(b) y = Neg(c)"
    )
    with using_ops(CLAMP):
        bare = adopted(original)
        found = run_on(open_session(bare), {"x": X})["y"]
    np.testing.assert_array_equal(found, X.clip(0, 2))
    assert [declared_shape(one) for one in bare.graph.value_info] == [["N", 3, "W"]] * 2

    def body(g, values, inputs, shapes):
        return [g.clamp(inputs[0], values["low"], values["high"]) * g.attribute("scale")]

    ops = {OP.name: replace(OP, body=body)}
    monkeypatch.setattr("boxforge.ops.user_nodes.user_ops", lambda: ops)
    with_body = with_min_opset(adopted(original), 19)
    np.testing.assert_array_equal(run_on(open_session(with_body), {"x": X})["y"], found)


def test_a_model_that_is_no_detector_converts_and_a_wrong_kernel_fails(tmp_path):
    source, output = saved(model(CHAIN), tmp_path), tmp_path / "converted.onnx"
    with using_ops(CLAMP):
        assert "replaces 1 x Clip -> Mul" in str(boxforge.rewrite(source, output).sections())
        assert not verify(output, source).failures
        with pytest.raises(InputError, match="already converted"):
            boxforge.rewrite(output, tmp_path / "twice.onnx")
        with pytest.raises(InputError, match="c is an output"):
            boxforge.rewrite(saved(model(CHAIN, "y c"), tmp_path, "left.onnx"), tmp_path / "o.onnx")
    assert "ClampScale version 1: high = 6" in str(inspect(output))
    assert not verify(source, output).failures

    kernel = shutil.copytree(CLAMP, tmp_path / "wrong") / "kernel.cu"
    kernel.write_text(kernel.read_text().replace("* scale", "+ scale"))
    assert "output y differs" in verify(source, output, ops=kernel.parent).failures[0]
    assert "kernel gives" in apply_rules(model(CHAIN), load_ops(kernel.parent))[1].wrong[0].reason

    source = saved(model("y = mine.ClampScale(x)"), tmp_path, "holding.onnx")
    boxforge.rewrite(source, output, ops=CLAMP)
    assert not verify(source, output, ops=CLAMP).failures
    assert verify(source, output, ops=kernel.parent).failures


def test_weights_that_are_listed_as_inputs_need_not_be_fed(tmp_path):
    original = model_of(clamped, (1, 12, 4, 4))
    constants_to_initializers(original.graph)
    original.graph.input.extend(
        helper.make_tensor_value_info(one.name, one.data_type, one.dims)
        for one in original.graph.initializer
    )
    source = saved(original, tmp_path)
    with using_ops(CLAMP):
        result = boxforge.rewrite(source, tmp_path / "converted.onnx", precision="fp16")
    assert len(original.graph.input) > len(result.model.graph.input) == 1


def clamped(g, x):
    return conv(g, g.op("Clip", conv(g, x, 12, 12), -1.0, 2.0) * 0.75, 12, 12)


def as_an_exporter_would(converted):
    result = copy_of(converted)
    del result.functions[:]
    result.opset_import[-1].domain = "mine"
    for node in user_nodes(result):
        node.domain = "mine"
    return result


@pytest.mark.parametrize(("precision", "holds_the_node"), [("fp16", False), ("int8", True)])
def test_a_detector_with_a_users_op_converts(tmp_path, precision, holds_the_node):
    original = detector_with(clamped)
    if holds_the_node:
        original = as_an_exporter_would(apply_rules(original, [OP])[0])
    source, images = saved(original, tmp_path), write_images(tmp_path / "images", 4)
    converted = tmp_path / "converted.onnx"
    with using_ops(CLAMP):
        result = boxforge.rewrite(source, converted, precision=precision, calib_images=images)
        assert not verify(source, converted, images, layers=True).failures
        assert not verify(source, converted, images, runner="native").failures
        loaded = boxforge.load(converted)
    (node,) = user_nodes(lowered := result.model)
    assert list(loaded.kernels) == [node.name]
    assert {tensor_types(lowered)[name] for name in (*node.input, *node.output)} == {
        TensorProto.FLOAT16
    }
    around = [
        n for n in lowered.graph.node if node.input[0] in n.output or node.output[0] in n.input
    ]
    assert "Cast" not in [one.op_type for one in around]


def fuse_layer(dequantise, gemm, relu, quantise):
    weights = gemm.source("B", "DequantizeLinear")
    step = dequantise.scalar("x_scale") * weights.array("x_scale").astype(float)
    fraction, shift = np.frexp(step / quantise.scalar("y_scale"))
    zero, bias = quantise.scalar("y_zero_point"), np.rint(gemm.array("C") / step)
    values = {"input_zero": dequantise.scalar("x_zero_point"), "output_zero": zero, "low": zero}
    return values, [
        dequantise.input(),
        weights.array("x").T,
        bias,
        np.rint(fraction * 2**31),
        shift,
    ]


def quantised_layer(seed):
    rng = np.random.default_rng(seed)
    layer = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]> g (int8[N,64] x) => (int8[N,10] y)
        <float xs = {0.02}, int8 xz = {-3}, float ys = {0.11}, int8 yz = {-20}> {
            a = DequantizeLinear(x, xs, xz) b = DequantizeLinear(w, ws)
            c = DequantizeLinear<axis = 0>(bias, bs) d = Gemm(a, b, c) e = Relu(d)
            y = QuantizeLinear(e, ys, yz) }""")
    scales = rng.uniform(0.002, 0.01, 10).astype(np.float32)
    stored = {
        "w": rng.integers(-127, 128, (64, 10), np.int8), "ws": scales,
        "bias": rng.integers(-999, 999, 10, np.int32), "bs": scales * np.float32(0.02),
    }  # fmt: skip
    layer.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in stored.items())
    return layer


@pytest.mark.parametrize("seed", range(3))
def test_a_quantised_layer_becomes_an_integer_op_but_not_with_a_bias_that_is_one_off(seed):
    def one_off(*nodes):
        values, (x, weights, bias, *rest) = fuse_layer(*nodes)
        return values, [x, weights, bias + 1, *rest]

    (op,) = load_ops(CLAMP.parent / "int8_fully_connected")
    chain, original = (
        ("DequantizeLinear", "Gemm|MatMul", "Relu", "QuantizeLinear"),
        quantised_layer(seed),
    )
    result, report = apply_rules(original, [replace(op, rules=[Rule(chain, fuse_layer)])])
    assert [node.op_type for node in result.graph.node] == [op.name], report
    onnx.checker.check_model(result, full_check=True)
    feeds = {"x": np.random.default_rng(seed).integers(-128, 128, (5, 64), np.int8)}
    due, found = (run_on(open_session(one, False), feeds)["y"] for one in (original, result))
    np.testing.assert_array_equal(found, due)
    assert apply_rules(original, [replace(op, rules=[Rule(chain, one_off)])])[1].wrong
