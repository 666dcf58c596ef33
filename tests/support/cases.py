"""Calls of the decode + NMS op, and the ways to run one."""

import ctypes
import os
import platform
import struct
import subprocess
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from boxforge.models import open_session
from boxforge.native.library import TYPE_CODES, NativeOp, field_array, open_library
from boxforge.ops import DECODE_NMS, nodes
from boxforge.oracle.decode import Logits
from tests.support.builds import built

ROTATED = {"box_kind": "rotated", "angle_scale": np.pi, "angle_offset": -np.pi / 4}
UPRIGHT = {"box_kind": "upright"}


@dataclass
class Case:
    values: dict
    maps: list
    #: Runners send the FP16 maps channel-last, as TensorRT's kHWC8.
    channel_last: bool = False
    #: Sent as the node's attributes in place of `values`.
    fields: dict = field(default_factory=dict)

    def __post_init__(self):
        self.values = DECODE_NMS.check_attributes(self.values)

    def expected(self, **changes):
        return DECODE_NMS.reference(self.values | changes, self.maps)

    def is_decisive(self):
        """Whether no overlap is so near the threshold that float32 could go either way."""
        threshold = self.values["iou_threshold"]
        lower, upper = (self.expected(iou_threshold=threshold + step) for step in (-5e-5, 5e-5))
        return threshold in (0, 1) or np.array_equal(lower[4], upper[4])


def random_case(
    seed, values, grids=((9, 11), (5, 6)), classes=3, batch=2, dtype=np.float32, passing=0.5
):
    """Boxes a few cells wide, so that neighbours overlap; about `passing` of the anchors pass."""
    values = {"strides": [8.0 * 2**level for level in range(len(grids))], "bins": 8} | values
    values.setdefault("iou_threshold", 0.45)
    bins, rotated = values["bins"], values["box_kind"] == "rotated"
    for attempt in range(50):
        rng = np.random.default_rng([seed, attempt])
        slope = np.tile(np.arange(bins), 4)[:, None, None] * 0.5
        sides = [rng.normal(0, 1.2, (batch, 4 * bins, *grid)) - slope for grid in grids]
        scores = []
        for grid in grids:
            passes = rng.random((batch, 1, *grid)) < passing
            scores.append(rng.normal(0, 1, (batch, classes, *grid)) + np.where(passes, 1.5, -9))
        angles = [rng.normal(0, 2, (batch, 1, *grid)) for grid in grids] * rotated
        case = Case(values, [one.astype(dtype) for one in sides + scores + angles])
        if case.is_decisive():
            return case
    raise AssertionError("found no case that stays clear of the threshold")


def planted_case(values, rows, grid=(6, 8), classes=2):
    """`rows` are (anchor, whole distances to the four sides, class, logit), on one level."""
    anchors, bins = grid[0] * grid[1], 8
    sides, logits = np.zeros((anchors, 4, bins)), np.full((anchors, classes), -np.inf)
    for anchor, distances, label, logit in rows:
        sides[anchor] = np.where(np.arange(bins) == np.array(distances)[:, None], 0, -np.inf)
        logits[anchor, label] = logit
    maps = Logits(sides, logits, np.zeros(anchors), (grid,)).to_maps(
        values["box_kind"] == "rotated"
    )
    return Case({"strides": [8.0], "bins": bins} | values, maps)


def assert_same(outputs, expected):
    for tensor, got, want in zip(DECODE_NMS.outputs, outputs, expected, strict=True):
        assert (got.dtype, got.shape) == (np.dtype(tensor.dtype), want.shape), tensor.name
        tolerance = {"det_boxes": 5e-4, "det_scores": 3e-7}.get(tensor.name, 0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=tensor.name)


def op_model(case, opset=17, dynamic=False):
    shapes = [["batch", one.shape[1], None, None] if dynamic else one.shape for one in case.maps]
    inputs = [
        helper.make_tensor_value_info(f"in{n}", helper.np_dtype_to_tensor_dtype(one.dtype), shape)
        for n, (one, shape) in enumerate(zip(case.maps, shapes, strict=True))
    ]
    outputs = nodes.output_infos(DECODE_NMS, case.values, shapes)
    names = [[one.name for one in infos] for infos in (inputs, outputs)]
    graph = helper.make_graph(
        [nodes.make_node(DECODE_NMS, case.values, *names)], "op", inputs, outputs
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    nodes.install_function(model, DECODE_NMS, case.values, shapes)
    onnx.checker.check_model(model, full_check=True)
    return model


def run_function(case, **options):
    feeds = {f"in{index}": one for index, one in enumerate(case.maps)}
    return open_session(op_model(case, **options)).run(None, feeds)


def _poison(shape, dtype):
    return (
        np.frombuffer(b"\x5a" * (int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype)
        .reshape(shape)
        .copy()
    )


class PoisonedOp(NativeOp):
    def _allocate(self, shape, dtype):
        return _poison(shape, dtype)


def executor() -> ctypes.CDLL:
    return open_library(built("emulated"))


def emulated_op(op, values):
    """The CUDA source under the CPU executor."""
    return PoisonedOp(op, values, executor())


def run_cpu(case):
    return PoisonedOp(DECODE_NMS, case.values)(case.maps)


def run_emulated(case, seed=0):
    executor().executor_seed(seed)
    return emulated_op(DECODE_NMS, case.values)(case.maps)


def _blank_outputs(case):
    shapes = DECODE_NMS.output_shapes(case.values, [one.shape for one in case.maps])
    return [_poison(s, one.dtype) for s, one in zip(shapes, DECODE_NMS.outputs, strict=True)]


def _encode(case):
    """The format that tests/native/case.hpp reads."""

    def numbers(*values):
        return struct.pack(f"{len(values)}q", *values)

    def blob(array):
        return numbers(array.nbytes) + array.tobytes()

    def tensor(array):
        packed = case.channel_last and array.dtype == np.float16
        header = numbers(TYPE_CODES[array.dtype], packed, array.ndim, *array.shape)
        if packed:  # The padding would win every comparison if a kernel read it.
            padding = [(0, 0)] * 3 + [(0, -array.shape[1] % 8)]
            array = np.pad(array.transpose(0, 2, 3, 1), padding, constant_values=6e4)
        return header + blob(array)

    fields = {name: field_array(value) for name, value in (case.fields or case.values).items()}
    parts = [blob(field_array(DECODE_NMS.name)), numbers(len(fields))]
    for name, array in fields.items():
        parts += [
            blob(field_array(name)),
            numbers(TYPE_CODES[array.dtype], array.size),
            blob(array),
        ]
    for arrays in (case.maps, _blank_outputs(case)):
        parts += [numbers(len(arrays)), *map(tensor, arrays)]
    return b"".join(parts)


def start_program(case, *command):
    # Older sanitizer runtimes cannot start under the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode != 0:
        fixed_addresses = []
    return subprocess.run(
        [*fixed_addresses, *map(str, command)],
        input=_encode(case),
        capture_output=True,
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
        timeout=300,
    )


def run_program(case, *command):
    done = start_program(case, *command)
    assert done.returncode == 0, done.stderr.decode()[:4000]
    outputs, offset = [], 0
    for blank in _blank_outputs(case):
        outputs.append(
            np.frombuffer(done.stdout, blank.dtype, blank.size, offset).reshape(blank.shape)
        )
        offset += blank.nbytes
    assert offset == len(done.stdout)
    return outputs
