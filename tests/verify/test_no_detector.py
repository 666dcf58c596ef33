"""A model that gives no detections, and its engine, are compared value by value."""

import onnx
import pytest

import boxforge
from boxforge.engine import tensorrt_calls
from boxforge.verify import verify
from tests.support.builder_double import Double
from tests.support.overlap_graphs import association


@pytest.fixture
def files(tmp_path, monkeypatch):
    onnx.save(association("covariances", tracks=3, detections=4), tmp_path / "original.onnx")
    boxforge.rewrite(tmp_path / "original.onnx", tmp_path / "model.onnx", precision="fp32")
    Double(monkeypatch, tmp_path / "model.onnx")
    result = boxforge.convert(tmp_path / "original.onnx", None, tmp_path / "out", precision="fp32")
    assert result.passed and result.engine_ran
    return tmp_path


def test_an_overlap_and_its_engine_are_run_on_generated_boxes(files):
    on_cpu = verify(files / "original.onnx", files / "model.onnx")
    assert (on_cpu.passed, on_cpu.preprocessing, on_cpu.sides) == (True, "generated boxes", [])
    with_engine = verify(files / "original.onnx", files / "out/model.engine")
    assert with_engine.passed and with_engine.engine_ran and with_engine.images == 0
    assert with_engine.tensors[0].compared > on_cpu.tensors[0].compared > 0


def test_an_engine_that_does_not_open_fails_beside_sides_that_are_judged(files, monkeypatch):
    monkeypatch.setattr(tensorrt_calls, "open_runner", lambda *_: 1 / 0)
    verdict = verify(files / "original.onnx", files / "out/model.engine")
    (failure,) = verdict.failures
    assert "TensorRT engine: it did not run" in failure
    assert all(output.passed and output.compared for output in verdict.tensors)
