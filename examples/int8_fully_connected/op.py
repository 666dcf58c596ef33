"""An INT8 fully connected layer, in integer arithmetic throughout.

    total = sum over k of (x - input_zero) * (weights - weight_zero), plus bias
    y = clip(round(total * multiplier * 2 ** (shift - 31)) + output_zero, low, high)

The product is exact and is rounded once: to the nearest integer, and a tie away from zero. A
positive shift is to the left. One beyond -31 to 30 counts as the nearer of those.
"""

from collections.abc import Sequence

import numpy as np

from boxforge.custom import Attribute, InputError, Op, Shape, Symbol, Tensor, Values

# A term is at most 255 * 255, so a sum of this many fits 32 bits.
DEPTH = Symbol("K", low=1, high=32768)
CHANNELS = Symbol("N", low=1)


def reference(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    x, weights, bias, multiplier, shift = (one.astype(np.int64) for one in inputs)
    total = (x - values["input_zero"]) @ (weights - values["weight_zero"]).T + bias
    product, divisor = total * multiplier, 2 ** (31 - np.clip(shift, -31, 30))
    whole, rest = np.divmod(np.abs(product), divisor)
    rounded = np.sign(product) * (whole + (2 * rest >= divisor))
    return [np.clip(rounded + values["output_zero"], values["low"], values["high"])]


def check_range(values: Values) -> None:
    if values["low"] > values["high"]:
        raise InputError(f"low, {values['low']}, is above high, {values['high']}")


def make_inputs(
    values: Values, shapes: Sequence[Shape], random: np.random.Generator
) -> list[np.ndarray]:
    """Random multipliers and shifts would saturate nearly every output, and hide any fault."""
    x, weights = (random.integers(-128, 128, np.array(one, int), np.int8) for one in shapes[:2])
    channels = len(weights)
    bias = random.integers(-5000, 5000, channels, np.int32)
    multiplier = random.integers(2**30, 2**31, channels, np.int32)
    sums = (x.astype(int) - values["input_zero"]) @ (weights.astype(int) - values["weight_zero"]).T
    largest = np.abs(sums + bias).reshape(-1, channels).max(axis=0, initial=1)
    shift = 7 - np.round(np.log2(largest)).astype(np.int32)
    return [x, weights, bias, multiplier, shift]


INT8_FULLY_CONNECTED = Op(
    name="Int8FullyConnected",
    version=1,
    doc="A quantised x @ weights.T + bias, rescaled for each channel and clipped",
    attributes=(
        Attribute("input_zero", "int", default=0, low=-128, high=127),
        Attribute("weight_zero", "int", default=0, low=-128, high=127),
        Attribute("output_zero", "int", default=0, low=-128, high=127),
        Attribute("low", "int", "For a fused ReLU, output_zero", default=-128, low=-128, high=127),
        Attribute("high", "int", default=127, low=-128, high=127),
    ),
    inputs=(
        Tensor("x", "int8", (..., DEPTH)),
        Tensor("weights", "int8", (CHANNELS, DEPTH)),
        Tensor("bias", "int32", (CHANNELS,)),
        Tensor("multiplier", "int32", (CHANNELS,)),
        Tensor("shift", "int32", (CHANNELS,)),
    ),
    outputs=(Tensor("y", "int8", (..., CHANNELS)),),
    reference=reference,
    check_together=check_range,
    make_inputs=make_inputs,
    kernel="kernel.cu",
)
