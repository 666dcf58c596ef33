"""A file that is no usable model gets one line that names the cause, from every command."""

import json
import os
import pickle
import random
import resource
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import boxforge
from boxforge.errors import InputError
from boxforge.graph.io import external, structure
from boxforge.models import model_files, read_model
from tests.support.exports import Export
from tests.support.graphs import rename
from tests.support.models import command, noise_images
from tests.support.paths import SAMPLE

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
VALUES = np.float32([1, 2, 3])


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs, [output], **attributes)


def info(name, shape=(1, 3, 256, 256)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(*nodes, stored=(), functions=(), opset=17, ir=8, shape=(1, 3, 256, 256)):
    graph = helper.make_graph(nodes, "g", [info("x", shape)], [info("y", None)], stored)
    return helper.make_model(graph, ir_version=ir, opset_imports=opsets(opset), functions=functions)


def opsets(opset=17):
    return [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]


def function(name, *nodes, attributes=()):
    return helper.make_function("own", name, ["x"], ["y"], nodes, opsets(), attributes)


def call(name, source="x", output="y", **attributes):
    return node(name, [source], output, domain="own", **attributes)


def branch(*nodes, stored=()):
    return helper.make_graph(nodes, "branch", [], [info(nodes[-1].output[0], None)], stored)


def choice(graph, output="y"):
    other = branch(node("Neg", ["x"], f"{output}_other"))
    return node("If", ["x"], output, then_branch=graph, else_branch=other)


def nested_ifs(depth):
    model = model_of(node("Neg", ["x"]))
    last = model.graph.node[0]
    for level in range(depth):  # In place, as protobuf refuses to copy what is this deep.
        last.CopyFrom(choice(branch(node("Neg", ["x"], f"y{level}")), last.output[0]))
        last = next(one.g.node[0] for one in last.attribute if one.name == "then_branch")
    return model


def chained_functions(depth, calls):
    """Each calls the next `calls` times."""
    names = ["x", *(f"t{n}" for n in range(1, calls)), "y"]
    chain = [
        function(f"f{n}", *(call(f"f{n + 1}", *names[k : k + 2]) for k in range(calls)))
        for n in range(depth)
    ]
    return model_of(call("f0"), functions=[*chain, function(f"f{depth}", node("Neg", ["x"]))])


def with_a_graph_repeated():
    def using_it(one, *names):
        for name in names:
            one.attribute.add(name=name, ref_attr_name="g", type=onnx.AttributeProto.GRAPH)
        return one

    last = using_it(node("If", ["x"]), "then_branch", "else_branch")
    chain = [
        function(
            f"f{n}",
            using_it(call(f"f{n + 1}", "x", "t"), "g"),
            using_it(call(f"f{n + 1}", "t"), "g"),
            attributes=["g"],
        )
        for n in range(10)
    ]
    given = branch(*(node("Neg", ["x"], f"n{n}") for n in range(100)))
    functions = [*chain, function("f10", last, attributes=["g"])]
    return model_of(call("f0", g=given), functions=functions)


def with_weight(**fields):
    weight = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})
    return model_of(node("Add", ["x", "w"]), stored=[weight])


def with_length(header):
    return struct.pack("<i", len(header)) + header


NOT_MODELS = {
    "is empty": b"",
    "truncated": Export().model().SerializeToString()[:9000],
    "PyTorch checkpoint: export": b"PK\x03\x04" + bytes(99),
    "pickle": pickle.dumps(119547037146038801333356, 2),
    "safetensors": struct.pack("<q", 8) + b'{"w":{}}',
    "TensorRT engine, not": b"ftrt" + bytes(99),
    "Ultralytics' header": with_length(json.dumps({"task": "detect"}).encode()) + b"ftrt",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(99),
    "web page": b"\n<!DOCTYPE html><title>404</title>",
    "JSON": b'{"error": "not found"}',
    "git lfs pull": LFS,
}
BROKEN = {
    "cycle: the Add node a": model_of(
        node("Neg", ["a"]), node("Add", ["x", "b"], "a"), node("Neg", ["a"], "b")
    ),
    "cycle: the If node": model_of(choice(branch(node("Neg", ["y"], "inner")))),
    "cycle: the Neg node y": model_of(call("f"), functions=[function("f", node("Neg", ["y"]))]),
    "function f calls itself": model_of(
        call("f"), functions=[function("f", call("g")), function("g", choice(branch(call("f"))))]
    ),
    "reads ghost": model_of(node("Add", ["x", "ghost"])),
    "reads lost": model_of(choice(branch(node("Neg", ["lost"], "inner")))),
    "no node computes its output y": model_of(node("Neg", ["x"], "z")),
    "two sources": model_of(node("Neg", ["x"]), node("Abs", ["x"])),
    "has no output": model_of(node("Neg", ["x"]), onnx.NodeProto(op_type="Neg", input=["x"])),
    "input x has the shape": model_of(node("Neg", ["x"]), shape=[2**40, 2**40]),
    "40 axes": model_of(node("Neg", ["x"]), shape=[1] * 40),
    "tensor w has the shape [-1]": with_weight(dims=[-1]),
    "tensor w has the shape [1099511627776]": with_weight(dims=[2**40]),
    "does not fit its shape [1000000000]": with_weight(dims=[10**9], raw_data=bytes(4)),
    "does not fit its shape [3]": with_weight(dims=[3], float_data=[1]),
    "has the type 99": with_weight(data_type=99),
    "nested more than": nested_ifs(structure.DEEPEST_NESTING + 1),
    "functions are nested": chained_functions(1200, 1),
    "100,000 nodes": chained_functions(20, 2),
    "more than 100,000": with_a_graph_repeated(),
}
UNKNOWN = {
    "Frobnicate": model_of(node("Frobnicate", ["x"])),
    "own:Blur": model_of(call("Blur")),
    "elsewhere": model_of(node("Blur", ["x"], domain="elsewhere")),
    "opset, 99, is newer": model_of(node("Neg", ["x"]), opset=99),
    "IR version, 99, is newer": model_of(node("Neg", ["x"]), ir=99),
}
for model in UNKNOWN.values():
    rename(model.graph, {"x": "images"})  # The sample's, or `verify` would name that difference.
BAD = NOT_MODELS | BROKEN | UNKNOWN
COMMANDS = [
    "convert MODEL --images IMAGES -o OUT",
    "rewrite MODEL -o OUT",
    "calibrate MODEL --images IMAGES -o OUT",
    "inspect MODEL",
    "verify MODEL GOOD --images IMAGES",
    "verify SAMPLE MODEL --images IMAGES",
    "detect MODEL IMAGES",
    "bench MODEL",
]


def written(folder, content):
    path = folder / "model.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


def refusal(capfd, line, path, scenes, good):
    given = {"MODEL": path, "IMAGES": scenes, "OUT": path.parent / "out"}
    given |= {"SAMPLE": SAMPLE, "GOOD": good}
    status, _, error = command(capfd, *(given.get(word, word) for word in line.split()))
    assert (status, given["OUT"].exists()) == (2, False), error
    assert "Traceback" not in error and len(error) < 700
    return error


@pytest.fixture(scope="module")
def good(sample_fp32, tmp_path_factory):
    return written(tmp_path_factory.mktemp("good"), sample_fp32.model)


@pytest.mark.parametrize("cause", BAD)
def test_load_names_the_cause(cause, tmp_path):
    with pytest.raises(InputError) as refused:
        boxforge.load(written(tmp_path, BAD[cause]))
    assert cause in str(refused.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("line", COMMANDS)
def test_so_does_every_command(line, scenes, good, tmp_path, capfd):
    cause = "opset, 99, is newer"
    assert cause in refusal(capfd, line, written(tmp_path, BAD[cause]), scenes, good)


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_for_every_cause(line, scenes, good, tmp_path, capfd):
    for cause, content in BAD.items():
        assert cause in refusal(capfd, line, written(tmp_path, content), scenes, good)


def test_folders_devices_and_files_that_protobuf_cannot_hold(tmp_path):
    os.truncate(path := written(tmp_path, b"\x08\x08"), 2**31)
    causes = {path: "over 2 GB", tmp_path: "folder.*such as .*model.onnx", os.devnull: "a device"}
    for given, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            boxforge.load(given)


def test_an_engine_of_ultralytics_is_named_as_one(tmp_path):
    (path := tmp_path / "yolo.engine").write_bytes(BAD["Ultralytics' header"])
    with pytest.raises(InputError, match="Ultralytics' header"):
        boxforge.load(path)


def outside(**entries):
    tensor = TensorProto(name="w", dims=[3], data_type=TensorProto.FLOAT)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(tensor):
    return helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(3)), [9])


PLACES = {
    "initializer": lambda w: model_of(node("Add", ["x", "w"]), stored=[w]),
    "constant": lambda w: model_of(node("Constant", [], value=w)),
    "sparse": lambda w: model_of(node("Constant", [], sparse_value=sparse(w))),
    "subgraph": lambda w: model_of(choice(branch(node("Neg", ["w"], "inner"), stored=[w]))),
    "function": lambda w: model_of(
        call("f"), functions=[function("f", choice(branch(node("Constant", [], "c", value=w))))]
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_read_only_from_the_models_folder(place, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "sub").mkdir()
    for path in (tmp_path / "private", folder / "sub/weights"):
        VALUES.tofile(path)
    (folder / "link").symlink_to(tmp_path / "private")
    (folder / "door").symlink_to(tmp_path)
    for location in (
        "../private",
        "sub/../../private",
        tmp_path / "private",
        "link",
        "door/private",
    ):
        path = written(folder, PLACES[place](outside(location=location)))
        with pytest.raises(InputError, match="outside the model's folder"):
            read_model(path)
    path = written(folder, PLACES[place](outside(location="sub/weights")))
    due = numpy_helper.from_array(VALUES, "w")
    if place != "initializer":
        due.data_location = due.DEFAULT
    assert read_model(path) == PLACES[place](due)
    assert list(model_files(path)) == [path, folder / "sub/weights"]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "gone is missing"),
        ({"location": "#" + "0" * 64}, "is missing"),
        ({"location": "weights", "offset": 4}, "truncated: it has 12 bytes"),
        ({"location": "weights", "offset": -4}, "offset -4"),
        ({"location": "weights", "length": 2**62}, "takes 12 bytes"),
        ({"location": "pointer"}, "git lfs pull"),
        ({"location": "pipe"}, "not a file"),
        ({"location": "loop"}, "cannot read its external data"),
        ({"location": "a\0b"}, "no file name"),
        ({}, "no file name"),
    ],
)
def test_unusable_external_data(entries, cause, tmp_path):
    VALUES.tofile(tmp_path / "weights")
    (tmp_path / "pointer").write_bytes(LFS)
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=cause):
        boxforge.load(written(tmp_path, PLACES["initializer"](outside(**entries))))


@pytest.mark.parametrize(
    ("limit", "cause"), [("MOST_WEIGHTS", "GB of weights"), ("MOST_EMBEDDED", "lie in subgraphs")]
)
def test_the_limits_on_weights(limit, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(external, limit, VALUES.nbytes - 1)
    VALUES.tofile(tmp_path / "weights")
    with pytest.raises(InputError, match=cause):
        read_model(written(tmp_path, PLACES["subgraph"](outside(location="weights"))))


def test_a_model_and_its_data_may_both_be_links_into_a_cache(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    VALUES.tofile(tmp_path / "blobs/1f")
    blob = written(tmp_path / "blobs", PLACES["initializer"](outside(location="weights")))
    (tmp_path / "snapshot/weights").symlink_to("../blobs/1f")
    (path := tmp_path / "snapshot/linked.onnx").symlink_to(blob)
    assert read_model(path).graph.initializer[0].raw_data == VALUES.tobytes()


def test_unsorted_nodes_convert_like_sorted_ones(tmp_path):
    model = Export().model()
    assert read_model(written(tmp_path, model)) == model
    feeds = noise_images(model)
    expected = boxforge.load(tmp_path / "model.onnx").run(feeds)
    nodes = [onnx.NodeProto.FromString(one.SerializeToString()) for one in model.graph.node]
    random.Random(0).shuffle(nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    np.testing.assert_equal(boxforge.load(path := written(tmp_path, model)).run(feeds), expected)
    assert boxforge.rewrite(path, tmp_path / "out.onnx").found


def test_subgraphs_and_functions_are_sorted_too(tmp_path):
    backwards = node("Neg", ["t"], "u"), node("Neg", ["late"], "t"), node("Abs", ["u"], "inner")
    body = choice(branch(*backwards)), node("Neg", ["x"], "late")
    model = read_model(written(tmp_path, model_of(call("f"), functions=[function("f", *body)])))
    model.graph.output[0].CopyFrom(info("y"))
    onnx.checker.check_model(model)


def test_the_deepest_nesting_is_accepted(tmp_path):
    for model in nested_ifs(24), chained_functions(23, 1):
        assert read_model(written(tmp_path, model)) == model


def test_damage_anywhere_gives_a_model_or_an_input_error(tmp_path):
    rng, refused = random.Random(0), 0
    VALUES.tofile(tmp_path / "weights")
    for make in PLACES.values():
        for _ in range(80):
            content = bytearray(make(outside(location="weights", offset=0)).SerializeToString())
            content[rng.randrange(len(content))] = rng.randrange(256)
            try:
                assert read_model(written(tmp_path, bytes(content))).graph.node
            except InputError:
                refused += 1
    assert 100 < refused < 400


def test_millions_of_nodes_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(structure, "MOST_NODES", 50)
    content = model_of(*[node("Neg", ["x"])] * 51).SerializeToString()
    with pytest.raises(InputError, match="more than 50 nodes"):
        read_model(written(tmp_path, content + b"\xff"))  # The parser would call it truncated.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: model_of(*[node("Neg", ["x"])] * 1000).SerializeToString() * 20_000, "nodes"),
        (lambda: chained_functions(20, 10), "nodes"),
        (lambda: chained_functions(5000, 1), "nested"),
        (lambda: nested_ifs(200), "nested"),
        (lambda: with_weight(dims=[2**32], raw_data=bytes(4)), "does not fit"),
    ],
)
def test_a_refusal_needs_little_time_and_memory(make, cause, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    line = [sys.executable, "-m", "boxforge", "inspect", written(tmp_path, make())]
    done = subprocess.run(line, preexec_fn=cap, capture_output=True, text=True)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
