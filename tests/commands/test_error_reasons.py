"""An error from another library keeps its reason."""

import json
import sys
import time

import numpy as np
import pytest

import boxforge
from boxforge.artifact.manifest import RTX
from boxforge.engine import EnginePlan, build_engine, builder_process
from boxforge.engine.builder_process import explained
from boxforge.errors import BoxforgeError, InputError, reason_of
from boxforge.models import open_session, run_session
from tests.engine.test_engine import needs_rtx
from tests.support.engines import parsed
from tests.support.exports import Export

LONG_NAME = "/model.22/" + "a_long_scope/" * 20 + "Reshape"


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (
            "(float[a, b] x) => (float[c, d] y) {"
            "shape = Constant<value = int64[2] {5, 7}>() y = Reshape(x, shape) }",
            "Input shape:{2,3}, requested shape:{5,7}",
        ),
        ("(float[4, 5] x) => (float[4, 5] y) { y = Neg(x) }", "index: 1 Got: 3 Expected: 5"),
        ("(float[2, 3] x) => (float[2, 3] y) { y = Foo(x) }", 'In Node, ("/model.22/'),
    ],
)
def test_onnxruntime_is_heard_to_the_end(graph, reason):
    model = parsed(graph)
    model.graph.node[-1].name = LONG_NAME
    with pytest.raises(InputError) as raised:
        run_session(open_session(model), {"x": np.zeros((2, 3), np.float32)})
    message = str(raised.value)
    assert reason in message
    assert not any(noise in message for noise in ("\n", "ONNXRuntimeError", "onnxruntime::", ".h:"))


@pytest.mark.parametrize("seed", range(20))
def test_every_word_of_a_reason_stays(seed):
    rng = np.random.default_rng(seed)
    words = [f"word{number}" for number in range(rng.integers(1, 300))]
    text = "".join(word + rng.choice([" ", " : ", ":\n", "\n\n  ", ". "]) for word in words)
    assert reason_of(ValueError(text)).replace(":", " ").replace(".", " ").split() == words


def test_one_that_quotes_a_whole_file_keeps_both_ends_and_is_quick():
    start = time.perf_counter()
    reason = reason_of(ValueError(f"cannot read {'a.h:1 onnxruntime::x( ' * 20_000}: bad number"))
    assert reason.startswith("cannot read") and reason.endswith("bad number")
    assert len(reason) < 4100 and time.perf_counter() - start < 5
    assert reason_of(KeyError()) == "KeyError"


def test_an_error_of_the_builder_keeps_its_further_lines():
    log = ["[W] slow", "[E] Error Code 10: no implementation for:", "", "Conv_3 + Relu_4", "[I] x"]
    expected = "Invalid Engine: Error Code 10: no implementation for: Conv_3 + Relu_4"
    assert explained("Invalid Engine.", log) == expected
    many = explained("It failed", [f"[E] fault {number}" for number in range(9)])
    assert many.endswith("fault 2; and 6 more, which --verbose shows")


def test_the_last_words_of_a_builder_are_whole(tmp_path, monkeypatch):
    (builder := tmp_path / "builder").write_text(f"#!/bin/sh\necho {'word ' * 200}cause; exit 1")
    builder.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(builder))
    with pytest.raises(BoxforgeError, match=r"word cause$"):
        builder_process.run_builder({}, tmp_path)


@needs_rtx
def test_a_parse_failure_has_its_reason_in_the_manifest_too(scenes, tmp_path):
    edits = {"features": lambda g, x: x + g.op("Det", x.reshape(-1, 2, 2)).max(0) * 0.0}
    original = Export(edits=edits).save(tmp_path / "in.onnx")
    result = boxforge.convert(
        original, min(scenes.iterdir()), tmp_path / "out", precision="fp32", target="rtx"
    )
    stored = json.loads((tmp_path / "out/manifest.json").read_text())["engine"]["error"]
    assert stored == result.failures[0]
    assert "at the Det node that makes" in stored and stored.endswith("2 more, UNSUPPORTED_NODE")


@needs_rtx
@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(float[4] x) => (float[4] y) { y = Foo(x) }", "Plugin not found"),
        ("(string[4] x) => (string[4] y) { y = Identity(x) }", "to TensorRT data type"),
    ],
)
def test_so_has_one_of_a_node_without_a_name_or_of_an_input(graph, reason, tmp_path):
    engine = build_engine(EnginePlan(RTX, obstacle="test"), parsed(graph), tmp_path, profile={})
    assert reason in engine.error and "---" not in engine.error
