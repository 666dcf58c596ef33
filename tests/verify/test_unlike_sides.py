"""Sides that differ in kind, shape or age, and the faults that a wide tolerance could hide."""

import io
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest

import boxforge
from boxforge.artifact.model import Record
from boxforge.detections import Detections
from boxforge.engine import tensorrt_calls
from boxforge.rules import NmsRules
from boxforge.verify import Verdict, verify
from boxforge.verify.judge.compare import compare
from boxforge.verify.judge.judging import Judge
from boxforge.verify.judge.tensors import compare_tensor
from boxforge.verify.sides import Observation, SideInfo
from boxforge.verify.tolerance import TOLERANCES
from boxforge.verify.verdict import SideTotals
from tests.support.exports import Export
from tests.support.families import FLAGS, Detector
from tests.support.models import with_edited_tensor
from tests.support.paths import ROOT
from tests.support.precision import write_images
from tests.verify.test_sides import pretend_to_have_tensorrt


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Normalised boxes, and thresholds as inputs. The engine has only its manifest."""
    folder = tmp_path_factory.mktemp("unlike")
    unit = np.array([1 / 160, 1 / 128] * 2 + [1.0] * 4)
    detector = Detector("distances", strides=(16,), edits={"table": lambda g, x: x * unit})
    onnx.save(detector.model(), original := folder / "original.onnx")
    images, model = write_images(folder / "images", 2), folder / "out/model.onnx"
    flags = FLAGS | {"precision": "fp32", "threshold_inputs": True}
    boxforge.rewrite(original, folder / "new.onnx", **flags)
    with pytest.MonkeyPatch.context() as patch:
        pretend_to_have_tensorrt(patch, folder / "new.onnx")
        assert boxforge.convert(original, images, model.parent, **flags).passed
    model.unlink()
    return folder


def test_an_engine_without_its_model_is_fed_its_thresholds(files, monkeypatch):
    pretend_to_have_tensorrt(monkeypatch, files / "new.onnx")
    assert verify(files / "original.onnx", files / "out/model.engine", files / "images").passed


def test_an_engine_as_the_reference_answers_for_its_own_faults(files, tmp_path, monkeypatch):
    wrong = with_edited_tensor(onnx.load(files / "new.onnx"), "det_scores", lambda g, x: x * -1.0)
    onnx.save(wrong, tmp_path / "wrong.onnx")
    pretend_to_have_tensorrt(monkeypatch, tmp_path / "wrong.onnx")
    sides = files / "out/model.engine", files / "new.onnx", files / "images"
    (failure,) = verify(*sides).failures
    assert "the reference is invalid" in failure and "descending" in failure
    monkeypatch.setattr(tensorrt_calls, "open_runner", lambda *_: 1 / 0)
    with pytest.raises(boxforge.BoxforgeError, match=r"model\.engine did not run"):
        verify(*sides)


@pytest.mark.parametrize("change", [{"precision": "fp8"}, {"rules": {"max_det": "many"}}])
def test_a_damaged_manifest_is_refused(change, files, tmp_path):
    shutil.copy(files / "out/model.engine", tmp_path)
    manifest = json.loads((files / "out/manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | change))
    with pytest.raises(boxforge.InputError, match=r"damaged|max_det"):
        verify(files / "new.onnx", tmp_path / "model.engine", files / "images")


def test_boxes_without_recorded_units_are_never_taken_for_pixels(files, tmp_path):
    model = onnx.load(files / "new.onnx")
    replace(Record.of(model), box_units=None).write(model)
    onnx.save(model, bare := tmp_path / "bare.onnx")
    assert verify(files / "original.onnx", bare, files / "images").passed
    with pytest.raises(boxforge.InputError, match="units"):
        verify(files / "new.onnx", bare, files / "images")


def test_a_fixed_and_a_dynamic_model_meet_at_the_fixed_shape(files, tmp_path):
    for name, is_dynamic in [("fixed", False), ("free", True)]:
        onnx.save(Detector("yolox", strides=(16,), dynamic=is_dynamic).model(), tmp_path / "in")
        boxforge.rewrite(tmp_path / "in", tmp_path / name, precision="fp32", **FLAGS)
    fixed, free, images = tmp_path / "fixed", tmp_path / "free", files / "images"
    assert verify(fixed, free, images).failures == verify(free, fixed, images).failures == []
    with pytest.raises(boxforge.InputError, match="--size cannot be tried"):
        verify(free, fixed, images, sizes=[64])
    assert "nothing was checked at 8x8" in verify(free, free, images, sizes=[8]).failures[0]


def test_a_second_export_is_read_as_what_it_is_whatever_its_output_is_called(files, tmp_path):
    def saved(name, output, **options):
        model = Export(strides=(8,), **options).model()
        model.graph.node.append(
            onnx.helper.make_node("Identity", [model.graph.output[0].name], [output])
        )
        model.graph.output[0].name = output
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    first, images = saved("first", "output0", nms="op"), files / "images"
    assert verify(saved("raw", "output0"), first, images).failures == []
    looser = saved("looser", "detections", nms="op", iou_threshold=0.7)
    assert "looser has iou_threshold = 0.7" in verify(first, looser, images).failures[0]


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("anchors.indices", lambda x: x + 2**40),
        ("anchors.indices", lambda x: x * 0.5),
        ("detections.scores", lambda x: x[:, None]),
        ("decoded.scores", lambda x: x[:, 0]),
        ("detections.classes", lambda x: x + 10**9),
        ("detections.boxes", lambda x: np.resize(x, (len(x), 9 - x.shape[1]))),
        ("decoded.scores", lambda x: x[:, :0]),
        ("export_faults", lambda x: "many"),
    ],
)
def test_saved_arrays_of_the_wrong_kind_are_refused(key, damage, tmp_path):
    stored = ROOT / "tests/stored/results-1.zip"
    with zipfile.ZipFile(stored) as whole, zipfile.ZipFile(tmp_path / "r", "w") as new:
        arrays = dict(np.load(io.BytesIO(whole.read("0.npz"))))
        np.savez(content := io.BytesIO(), **arrays | {key: damage(arrays[key])})
        for name in whole.namelist():
            new.writestr(name, content.getvalue() if name == "0.npz" else whole.read(name))
    with pytest.raises(boxforge.InputError, match="damaged"):
        verify(tmp_path / "r", stored)


def apart(rng, count=60):
    corners = np.stack(divmod(np.arange(count), 8), axis=1) * 60.0
    boxes = np.hstack([corners, corners + rng.uniform(20, 40, (count, 2))])
    return Detections(boxes, np.linspace(0.95, 0.26, count), rng.integers(3, size=count))


def failures_of(reference, found, precision):
    limit, totals = TOLERANCES[precision], SideTotals("side")
    info = SideInfo(precision=precision, rules=NmsRules())
    Judge(info, limit)("0", Observation(reference), Observation(found), info, totals)
    return " ".join(totals.failures(len(reference), limit))


@pytest.mark.parametrize("seed", range(5))
def test_int8_excuses_rounding_but_no_other_rules(seed):
    rng = np.random.default_rng(seed)
    whole = apart(rng)
    noisy = replace(whole, scores=whole.scores + rng.normal(0, 0.03, 60))
    assert failures_of(whole, noisy.take(noisy.scores > 0.25), "int8") == ""
    assert "overlap a better one" in failures_of(whole, whole.take(np.arange(120) // 2), "int8")
    assert "below the threshold" in failures_of(
        whole, replace(whole, scores=whole.scores - 0.03), "int8"
    )
    assert "finds nothing under" in failures_of(whole, whole.take(whole.scores > 0.5), "int8")


@pytest.mark.parametrize("precision", TOLERANCES)
def test_tied_rows_may_be_shuffled_but_corners_may_not(precision):
    whole = apart(rng := np.random.default_rng(0))
    tied = replace(whole, scores=np.full(60, 0.75))
    assert failures_of(tied, tied.take(rng.permutation(60)), precision) == ""
    flipped = replace(whole, boxes=whole.boxes[:, [2, 3, 0, 1]])
    assert "negative width" in failures_of(whole, flipped, precision)


def test_lost_extras_are_a_fault_without_the_candidates_too():
    bare = apart(np.random.default_rng(0), 3)
    full = replace(bare, extras=np.ones((3, 2)))
    differences = compare(full, bare, None, NmsRules(), TOLERANCES["fp32"]).differences
    assert [one.cause for one in differences] == ["extras changed"] * 3


def test_nan_matches_only_nan_and_never_reaches_the_json():
    tensor = np.array([1, np.nan])
    assert compare_tensor("x", tensor, tensor, 1e-4).passed
    wrong = compare_tensor("x", tensor, np.ones(2), 1e-4)
    assert not wrong.passed
    side = SideTotals("side", largest_box_drift=np.inf, largest_score_drift=np.nan)
    report = Verdict("fp32", None, "", "", [side], [], tensors=[wrong]).to_json()
    assert json.loads(json.dumps(report, allow_nan=False))["sides"][0]["largest_box_drift"] > 1e300
