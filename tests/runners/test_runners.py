"""One interface for an original, a converted model and an engine."""

import numpy as np
import pytest

from boxforge.detections import Detections
from boxforge.feeding import ImageFeeder
from boxforge.images import find_images
from boxforge.runners.cpu import CpuRunner, NmsRunner
from boxforge.runners.opening import open_runner
from tests.support import fake_tensorrt
from tests.support.builder_double import Double
from tests.support.engines import PROFILE, describe, toy, toy_feeds, toy_sum


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("name", ["model.onnx", "model.engine"])
def test_a_model_and_its_engine_run_alike(name, timed, tmp_path, monkeypatch):
    if timed:
        fake_tensorrt.install(monkeypatch)
        fake_tensorrt.write_engine(tmp_path / "model.engine", toy(), PROFILE)
    else:
        Double(monkeypatch, toy())
        (tmp_path / "model.engine").write_bytes(b"ftrt{}")
    describe(tmp_path, toy())
    feeds = toy_feeds(0)
    with open_runner(tmp_path / name, timed=timed) as runner:
        assert runner.interface.input_names == ["x", "shift"]
        first = runner.run(feeds | {"not its own": np.zeros(1)})
        runner.run(toy_feeds(1))
    np.testing.assert_allclose(first["y"], toy_sum(feeds))


def test_the_op_alone_rounds_as_the_whole_model_and_takes_other_rules(sample_fp16, scenes):
    model = sample_fp16.model
    feeds = next(ImageFeeder(model, find_images(scenes)).batches()).feeds
    whole = Detections.from_outputs(CpuRunner(model).run(feeds), 0)
    best = Detections.from_outputs(NmsRunner(model, max_det=3).run(feeds), 0)
    assert len(whole) > len(best) == 3
    np.testing.assert_array_equal(best.boxes, whole.boxes[:3])


def test_the_last_sample_fills_a_fixed_batch(scenes):
    model = toy()
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_value = 2
    first, last = ImageFeeder(model, find_images(scenes)[:3], {"size": 8}).batches()
    assert (first.indices, last.indices) == (range(2), range(2, 3))
    assert not np.array_equal(*first.feeds["x"]) and np.array_equal(*last.feeds["x"])
