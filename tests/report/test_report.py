import base64
import io
import json
import re
import tracemalloc
from dataclasses import asdict, replace
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxforge.calib.plan import Plan, PlannedLayer
from boxforge.detections import Detections
from boxforge.evaluation import Change, Summary
from boxforge.evaluation.scorer import ClassSummary
from boxforge.images import displayed_size
from boxforge.preprocessing import Preprocessing
from boxforge.report import html_page, junit_xml
from boxforge.report.axes import PlotAxis
from boxforge.report.plots import drift_plots
from boxforge.verify.diagnose.evidence import SAMPLED_PAIRS, WORST_IMAGES, Evidence, ShownImage
from boxforge.verify.judge.compare import Comparison, Difference
from boxforge.verify.matching import Pair
from boxforge.verify.tolerance import TOLERANCES

ODD = "<b x='1'>&amp;\"{{7*7}}]]>é\u202e\x00\x1b\ud800\uffff"
ODD_AS_TEXT = "<b x='1'>&amp;\"{{7*7}}]]>é" + r"\u202e\x00\x1b\ud800\uffff"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find(self, tag, style=None):
        found = [one for name, one in self.elements if name == tag]
        return [one for one in found if style in (None, one.get("class"))]


def numbers(path):
    return np.array(re.findall(r"-?[\d.]+", path), float).reshape(-1, 2)


def detections(boxes, classes=None):
    boxes = np.array(boxes, np.float32)
    labels = np.zeros(len(boxes), int) if classes is None else np.array(classes)
    return Detections(boxes, np.full(len(boxes), 0.9, np.float32), labels)


def blank(name, size=(100, 100)):
    return ShownImage(name, None, lambda: None, size)


def on_file(path):
    return ShownImage(
        path.name, path, lambda: Preprocessing().place(displayed_size(path), 100, 100), (100, 100)
    )


def add(evidence, name, drifts=(), causes=(), side="a"):
    boxes = detections([[0, 0, 10, 10]] * (len(drifts) + len(causes)))
    pairs = [Pair(row, row, drift, drift / 100) for row, drift in enumerate(drifts)]
    differences = [Difference(cause, "", row) for row, cause in enumerate(causes, len(drifts))]
    evidence.add(side, blank(name), boxes, boxes, Comparison(pairs, differences))
    return boxes


def least_report():
    return {
        "boxforge": "1",
        "passed": True,
        "failures": [],
        "precision": "fp16",
        "tolerance": asdict(TOLERANCES["fp16"]),
        "rules": None,
        "reference": "the original",
        "images": 1,
        "reference_detections": 1,
        "sides": [],
        "tensors": [],
    }


def full_report(name):
    """Every text that a file or a user can choose is `name`."""
    per_class = (ClassSummary(0, name, 3, 0.4321, 0.6, 0.5), ClassSummary(1, None, 0, *[None] * 3))
    before = Summary(0.5, 0.7, 0.6, 0.25, None, None, None, per_class, 1, 3, 3, 100, 0)
    after = replace(before, small=0.125, per_class=(replace(per_class[0], ap=0.4),))
    changes = {"ap": Change(0.5, 0.48, -0.02, -0.031, -0.012).to_json()}
    layer = PlannedLayer(name, name, "fp16", 10, name, None)
    layers = layer, replace(layer, precision="int8", multiply_adds=30, effect=0.1)
    tensor = {"name": name, "node": name, "op_type": name, "error": 0.0375, "gain": 12}
    side = {"name": name, "detections": 2, "matched": 1, "overflowed_images": 1, "error": name}
    side["filled"] = {"max_det": 1, "max_candidates": 0}
    example = {"image": name, "cause": "moved", "detail": name}
    return least_report() | {
        "passed": False,
        "failures": [name],
        "rules": {"max_det": 1},
        "reference": name,
        "sides": [side | {"causes": {"moved": 1}, "examples": [example]}],
        "tensors": [
            {"name": name, "largest_difference": 1, "tolerance": 0, "compared": 1, "passed": False}
        ],
        "machines": [{"side": name, "file": name, "runs_on": name}],
        "checks": [
            {"name": name, "side": one, "status": status, "detail": name}
            for one, status in [(name, "failed"), (None, "passed"), (None, "skipped")]
        ],
        "diagnosis": [name],
        "warnings": [name],
        "assumptions": [name],
        "accuracy": {
            "labels": name,
            "reference": before.to_json(),
            "sides": [{"name": name, **after.to_json(), "changes": changes}],
        },
        "layers": {
            "tensors": [tensor, tensor | {"error": 1.7976931348623157e308, "gain": 0}],
            "suggestions": [name],
            "summary": [name],
        },
        "precision_plan": Plan("int8", (), name, layers, notes=(name,), warnings=(name,)).to_json(),
        "pinned_nodes": [{"name": name, "reason": name}],
        "engine": {"ran": False, "notes": [name]},
        "seconds": {name: 1.5},
    }


def page_of(evidence, report=None, name="car"):
    verdict = SimpleNamespace(evidence=evidence, class_names={0: name}, budget=0.01)
    return html_page(name, verdict, [(name, [name])], report or least_report())


def one_moved(image, box, moved, side="a"):
    evidence, comparison = Evidence(), Comparison([], [Difference("moved", side, 0, 0)])
    evidence.add(side, image, detections([box]), detections([moved]), comparison)
    return evidence


@pytest.mark.parametrize("seed", range(3))
def test_quantiles_bound_the_true_ones_closely(seed):
    rng, evidence = np.random.default_rng(seed), Evidence()
    drifts = np.exp(rng.normal(-4, 3, 3000)) * (rng.random(3000) > 0.3 * seed)
    for index, part in enumerate(np.array_split(drifts, 70)):
        add(evidence, str(index), part.tolist())
    found = json.loads(json.dumps(evidence.to_json(), allow_nan=False))["sides"][0]["box_drift"]
    for key, share in {"median": 0.5, "p90": 0.9, "p99": 0.99, "largest": 1}.items():
        due = np.quantile(drifts, share, method="inverted_cdf")
        assert due <= found[key] <= due * 1.13


def test_the_sample_is_seeded_and_covers_the_whole_run():
    evidence, pairs = Evidence(), [Pair(row, row, 0, 0) for row in range(50)]
    for index in range(200):
        boxes = detections([[index, row, 1, 1] for row in range(50)])
        for side in "ab":
            evidence.add(side, blank(str(index)), boxes, boxes, Comparison(pairs, []))
    first, second = (side.matched.boxes[0] for side in evidence.sides.values())
    assert np.array_equal(first, second) and len(np.unique(first, axis=0)) == SAMPLED_PAIRS
    for column, extent in enumerate((200, 50)):
        assert np.histogram(first[:, column], 4, (0, extent))[0].min() > 50


def test_the_worst_images_are_faults_then_bounded_differences_then_drift():
    images = [
        ("two faults", [0], ["missing", "extra"]),
        ("fault", [0], ["missing"]),
        ("borderline", [0], ["borderline"] * 5),
        ("outlier", [0], ["outlier"]),
        *[(f"drift {drift}", [drift], []) for drift in range(9, 0, -1)],
        ("empty", [], []),
    ]
    for seed in range(5):
        evidence = Evidence()
        for index in np.random.default_rng(seed).permutation(len(images)):
            add(evidence, *images[index])
        names = [one["image"] for one in evidence.to_json()["worst_images"]]
        assert names == [name for name, *_ in images[:WORST_IMAGES]]


def test_sides_share_an_image_only_if_they_agree():
    evidence = Evidence()
    add(evidence, "x", [0.1], ["missing"], "a")
    add(evidence, "x", [0.2], ["missing"], "b")
    add(evidence, "x", [0.1], ["missing"], "c")
    add(evidence, "x", [0.1], ["extra"], "d")
    shown = [(one.sides, one.box_drift) for one in evidence.worst]
    assert shown == [(("b", "a", "c"), 0.2), (("d",), 0.1)]


def test_evidence_neither_grows_nor_follows_a_reused_buffer():
    evidence, sizes = Evidence(), []
    tracemalloc.start()
    for index in range(600):
        add(evidence, str(index), [index / 1000] * 20, ["missing"]).boxes[:] = -1
        if index in (99, 599):
            evidence.to_json()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] + 30_000
    assert all(one.reference.boxes.min() == 0 for one in evidence.worst)


def test_names_stay_text_everywhere():
    def page(name):
        evidence = one_moved(blank(name), [1, 1, 9, 9], [2, 2, 9, 9], name)
        return page_of(evidence, full_report(name), name)

    plain, odd = page("NAME"), page(ODD)
    assert plain.count("NAME") > 50
    assert [tag for tag, _ in Page(odd).elements] == [tag for tag, _ in Page(plain).elements]
    assert Page(odd).text == Page(plain).text.replace("NAME", ODD_AS_TEXT)
    assert all(one.isprintable() or one == "\n" for one in odd)
    assert any(ODD_AS_TEXT in one.get("aria-label", "") for one in Page(odd).find("svg"))


def test_the_page_shows_each_part_in_order():
    evidence = one_moved(blank("x.png"), [1, 1, 9, 9], [2, 2, 9, 9])
    page = Page(page_of(evidence, full_report("n") | {"failures": ["the cause"]}))
    assert page.text.index("FAIL") < page.text.index("the cause") < page.text.index("What ran")
    parts = "machines checks differences drift images accuracy layers precision run"
    assert [one["id"] for one in page.find("section")] == parts.split()
    for words in [
        "moved: car",
        "tolerance 1 px + 2%",
        "-0.0200 (-0.0310 to -0.0120)",
        "0.1250 -0.1250",
        "0.4000 -0.0321",
        "budget 0.01",
        "3.75%",
        "not finite",
        "75% of the multiply-adds",
        "No engine was run",
    ]:
        assert words in page.text

    least = Page(page_of(Evidence()))
    assert "PASS" in least.text and [one["id"] for one in least.find("section")] == ["run"]


@pytest.mark.parametrize("kind", ["RGB.png", "P.png", "I;16.png", "RGB.jpg"])
@pytest.mark.parametrize("box", [[35, 10, 45, 40], [40, 25, 30, 10, np.pi / 2]])
def test_a_box_is_drawn_on_its_object(tmp_path, kind, box):
    """The image is stored on its side, and is letterboxed into the input."""
    pixels = np.full((400, 200), 60, np.uint8)
    pixels[40:160, 40:80] = 255
    mode, tags = kind.split(".")[0], Image.Exif()
    stored = np.rot90(pixels) * (np.uint16(257) if mode == "I;16" else np.uint8(1))
    tags[ExifTags.Base.Orientation] = 6
    Image.fromarray(stored).convert(mode).save(tmp_path / kind, exif=tags, comment="private")

    page = Page(page_of(one_moved(on_file(tmp_path / kind), box, box)))
    (image,) = page.find("image")
    jpeg = base64.b64decode(image["href"].partition(",")[2])
    shown = np.asarray(Image.open(io.BytesIO(jpeg)).convert("L"))
    assert b"private" not in jpeg and b"Exif" not in jpeg
    x, y, width, height = (float(image[key]) for key in ("x", "y", "width", "height"))
    outline = numbers(page.find("path", "differing found")[-1]["d"])
    drawn = (outline - (x, y)) / (width, height) * shown.shape[::-1]
    bright = np.argwhere(shown > 160)[:, ::-1]
    np.testing.assert_allclose(drawn.min(axis=0), bright.min(axis=0), atol=0.6)
    np.testing.assert_allclose(drawn.max(axis=0), bright.max(axis=0) + 1, atol=0.6)


def test_a_positive_angle_turns_x_toward_y():
    box = [50, 50, 60, 2, 0.5]
    page = Page(page_of(one_moved(blank("x"), box, box)))
    outline = numbers(page.find("path", "differing found")[-1]["d"]) / 10
    far_end = outline[outline[:, 0] > 50].mean(axis=0)
    np.testing.assert_allclose(far_end, 50 + 30 * np.array([np.cos(0.5), np.sin(0.5)]), atol=0.02)


@pytest.mark.parametrize("content", [None, b"no image"])
def test_an_image_that_has_gone_leaves_its_boxes(tmp_path, content):
    if content:
        (tmp_path / "x.png").write_bytes(content)
    page = Page(page_of(one_moved(on_file(tmp_path / "x.png"), [1, 1, 9, 9], [2, 2, 9, 9])))
    assert "could no longer be read" in page.text and "moved: car" in page.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_boxes_give_finite_drawings(seed):
    rng, evidence = np.random.default_rng(seed), Evidence()
    values = [0, 0, 1e-30, 5, -5, 80, 3e38, -3e38, np.inf, np.nan]
    for index in range(4):
        first, second = (detections(rng.choice(values, (index, 4 + seed % 2))) for _ in range(2))
        second.scores[:] = rng.choice(values, index)
        differences = [Difference("moved", "", row, row) for row in range(index)]
        comparison = Comparison([], [*differences, Difference("invalid", "")])
        evidence.add(
            "a", blank(str(index), (64, 32) if seed % 3 else None), first, second, comparison
        )
    page = Page(page_of(evidence))
    drawn = " ".join(str(value) for _, one in page.elements for value in one.values())
    assert len(page.find("div", "canvas")) == 4 and not re.search(r"nan|inf", drawn)


def test_a_crowded_page_is_small_and_needs_nothing_else(tmp_path):
    rng, evidence = np.random.default_rng(0), Evidence()
    Image.fromarray(rng.integers(0, 256, (640, 640, 3), np.uint8)).save(tmp_path / "noise.bmp")
    placement = Preprocessing().place((640, 640), 640, 640)
    boxes = detections(rng.uniform(1, 600, (2000, 5)))
    comparison = Comparison([Pair(row, row, rng.random(), 0) for row in range(2000)], [])
    for index in range(8):
        image = ShownImage(str(index), tmp_path / "noise.bmp", lambda: placement, (640, 640))
        evidence.add("a", image, boxes, boxes, comparison)
    html = page_of(evidence, full_report("n"))
    page = Page(html)
    assert len(html) < 600_000 and len(page.find("image")) == WORST_IMAGES
    links = [one[key] for _, one in page.elements for key in ("href", "src") if key in one]
    names = {f"#{one['id']}" for _, one in page.elements if "id" in one}
    assert all(link in names or link.startswith("data:image/jpeg;") for link in links)
    assert not re.search(r"<script|<link|url\(|@import|https?:", html)


@pytest.mark.parametrize(("shift", "is_beyond"), [(0, False), (2.8, False), (3.2, True)])
def test_a_dot_lies_on_its_side_of_the_tolerance(shift, is_beyond):
    """A side of 100 px may move by 3."""
    evidence = one_moved(blank("x"), [0, 0, 100, 10], [shift, 0, 100 + shift, 10])
    paths = dict(drift_plots(evidence, asdict(TOLERANCES["fp16"]))[0].paths)
    x, y = numbers(paths["dots side0"].replace("h0", ""))[0]
    assert (y < np.interp(x, *numbers(paths["limit"]).T)) == is_beyond
    assert ("dots altered" in paths) == is_beyond


@pytest.mark.parametrize("seed", range(20))
def test_an_axis_holds_its_values_in_order(seed):
    rng = np.random.default_rng(seed)
    values = np.sort(10 ** rng.uniform(*np.sort(rng.uniform(-9, 4, 2)), 5))
    for axis in PlotAxis.logarithmic("", values), PlotAxis.linear("", values):
        assert axis.low <= values[0] and values[-1] <= axis.high
        assert (np.diff(axis.place([0, *values])) > 0).all()
        assert 2 <= len(axis.marks) <= 7
        for at, text in axis.marks:
            assert axis.place(float(text.replace(",", ""))) == pytest.approx(at, abs=0.06)


def test_junit_has_a_case_for_each_check_and_each_other_failure():
    report = full_report(ODD) | {"failures": [ODD, "no engine", "over budget"]}
    root = ElementTree.fromstring(junit_xml(ODD, report))
    (suite,) = root
    assert [case[0].tag for case in suite] == ["failure", "system-out", "skipped", *["failure"] * 2]
    counts = {"tests": "5", "failures": "3", "errors": "0", "time": "1.500"}
    assert root.attrib == counts | {"name": "boxforge"}
    assert suite.attrib == counts | {"name": ODD_AS_TEXT, "skipped": "1"}
    messages = [one.get("message") for one in suite.iter("failure")]
    assert messages == [ODD_AS_TEXT, "no engine", "over budget"]
    assert len({case.get("name") for case in suite}) == 5


def test_junit_is_well_formed_for_every_character_and_never_empty():
    every = "".join(map(chr, [*range(0x10000), 0x1F600, 0x1FFFE, 0x10FFFF]))
    failed = ElementTree.fromstring(junit_xml("", {"passed": False, "failures": [every]}))
    assert (failed.get("tests"), failed.get("failures")) == ("1", "1")
    passed = ElementTree.fromstring(junit_xml("", {"passed": True, "failures": []}))
    assert (passed.get("tests"), passed.get("failures")) == ("1", "0")
