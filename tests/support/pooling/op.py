"""An op that uses every part of a declaration: sums of windows, and the rows repeated."""

import numpy as np

from boxforge.custom import Attribute, Multiple, Op, Symbol, Tensor

from . import windows

LENGTH, WINDOW = Symbol("L", low=1, high=2**30), Multiple("window")


def reference(values, inputs):
    x, signs = inputs
    sums = windows.sums(x * signs[: x.shape[-1]] + sum(values["offsets"]), values["window"])
    return [sums, np.zeros((min(x.shape[-1], 3), max(x.shape[-1] // 2 - 1, 0)), np.int32)]


WINDOW_SUMS = Op(
    name="WindowSums",
    version=2,
    doc="",
    attributes=(
        Attribute("window", "int", default=3, low=1, high=64),
        Attribute("offsets", "ints", default=(0,), max_length=4),
        Attribute("unused", "float", default=0.1, low=0, high=0.1),
    ),
    inputs=(Tensor("x", "float", (..., LENGTH)), Tensor("signs", "int8", (LENGTH + 1,))),
    outputs=(
        Tensor("sums", "float", (..., LENGTH.ceil_div(WINDOW))),
        Tensor("zeros", "int32", (LENGTH.at_most(3), (LENGTH // 2 - 1).at_least(0))),
    ),
    reference=reference,
    kernel="kernel.cu",
)
