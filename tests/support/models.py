"""Looking into and tampering with converted models."""

import numpy as np
import onnx
import pytest
from onnx import helper

import boxforge
from boxforge.cli.main import main
from boxforge.detections import Detections
from boxforge.images import find_images, preprocess
from boxforge.models import ImageInput, open_session, run_session, sample_feeds, with_outputs
from boxforge.ops.builder import Builder, Value
from tests.support.cases import Case, assert_same
from tests.support.runners import run_cpu


def command(capsys, *arguments):
    """Runs the command line in this process: its exit status, output and errors."""
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code, *capsys.readouterr()


def batches(model, folder):
    image = ImageInput.of(model)
    for path in find_images(folder):
        yield {image.name: preprocess(path, *image.shape[1:])[None]}


def node_attributes(model):
    return {one.name: helper.get_attribute_value(one) for one in model.graph.node[-1].attribute}


def with_attributes(model, **changes):
    edited = onnx.ModelProto.FromString(model.SerializeToString())
    for attribute in edited.graph.node[-1].attribute:
        if attribute.name in changes:
            attribute.CopyFrom(helper.make_attribute(attribute.name, changes[attribute.name]))
    return edited


def with_edited_tensor(model, name, edit):
    """`edit(builder, tensor)` comes between the tensor's maker and whatever reads it."""
    edited = onnx.ModelProto.FromString(model.SerializeToString())
    position, maker = next(
        (n, one) for n, one in enumerate(edited.graph.node) if name in one.output
    )
    g = Builder(17, f"edit_{name}_")
    maker.output[list(maker.output).index(name)] = f"{name}_before"
    g.op("Identity", edit(g, Value(g, f"{name}_before")))
    g.nodes[-1].output[0] = name
    for offset, node in enumerate(g.nodes, start=position + 1):
        edited.graph.node.insert(offset, node)
    return edited


def case_from(rewritten, feeds):
    """The op's call on one real image: its node's own attributes, and real head maps."""
    model, fields = rewritten.model, node_attributes(rewritten.model)
    names = model.graph.node[-1].input
    tensors = run_session(open_session(with_outputs(model, names)), feeds)
    values = {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in fields.items()
        if not name.startswith("plugin_")
    }
    case = Case(values, [tensors[name] for name in names], fields=fields)
    assert_same(run_cpu(case), case.expected())
    return case, Detections.from_outputs(tensors, 0)


def converted(model, folder, **options):
    """Through the files: the result of `rewrite`, and the converted model, loaded."""
    onnx.save(model, folder / "original.onnx")
    result = boxforge.rewrite(folder / "original.onnx", folder / "converted.onnx", **options)
    return result, boxforge.load(folder / "converted.onnx")


def noise_images(model, shape=None, seed=0):
    """Blocks of colour, in which random detectors find much, and no two scores alike."""
    image, rng = ImageInput.of(model), np.random.default_rng(seed)
    batch, channels, height, width = shape = shape or image.shape
    blocks = rng.random((batch, channels, height // 4, width // 4)).repeat(4, 2).repeat(4, 3)
    return sample_feeds(model, image, shape) | {image.name: image.tensor(blocks)}


def assert_equal_detections(found, expected, least=5):
    """In the same order, with the same extras."""
    assert len(found) == len(expected) >= least
    np.testing.assert_array_equal(found.classes, expected.classes)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(found.boxes, expected.boxes, rtol=1e-5, atol=2e-3)
    if expected.extras is not None:
        np.testing.assert_allclose(found.extras, expected.extras, rtol=1e-5, atol=1e-4)


def assert_same_detections(found, rows):
    """`rows` is an export's own table: four box values, score, class and perhaps the angle."""
    rows = rows[rows[:, 4] > 0]
    assert len(found) == len(rows)
    if not len(rows):
        return
    table = np.column_stack([found.boxes[:, :4], found.scores, found.classes, found.boxes[:, 4:]])
    tolerances = np.array([0.01] * 4 + [1e-4, 0.5, 1e-4])[: rows.shape[1]]
    same = (np.abs(table[:, None] - rows) <= tolerances).all(axis=2)
    assert same.any(axis=0).all() and same.any(axis=1).all()
