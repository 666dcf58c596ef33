"""Faults that only some attributes, some values or a real GPU show, and their correct kin."""

from dataclasses import replace

import numpy as np

from boxforge.custom import Attribute, Multiple, Op, Symbol, Tensor

N, C, H, W = map(Symbol, "NCHW")
STEP = Multiple("step")


def op(name, inputs, outputs, reference, attributes=()):
    return Op(name, 1, name, attributes, inputs, outputs, reference, kernel="kernel.cu")


def floats(name, *dims):
    return Tensor(name, "float32", dims or (...,))


def doubled(values, inputs):
    return [2 * inputs[0]]


def negated(values, inputs):
    return [-inputs[0] if values["mode"] in (1, "negate") else inputs[0]]


def subsample(values, inputs):
    (x,), step = inputs, values["step"]
    return [x[:, :, ::step, ::step][:, :, : x.shape[2] // step, : x.shape[3] // step]]


def quantise(values, inputs):
    return [np.clip(np.rint(inputs[0] / values["scale"] + values["zero"]), -128, 127)]


def curve(values, inputs):
    (x,) = inputs
    return [np.tanh(x / 2) / 2 + np.sin(x * 1.7), np.exp(x)]


X, Y, FACTOR = floats("x"), floats("y"), floats("factor", 1)

HOST_READ = op("HostRead", (X, FACTOR), (Y,), lambda values, inputs: [inputs[0] * inputs[1][0]])
HOST_POINTER = op("HostPointer", (X,), (Y,), doubled)
SOUND_POINTERS = op(
    "SoundPointers", (X, FACTOR), (Y,), lambda values, inputs: [2 * inputs[0] * inputs[1][0]]
)
MISALIGNED = op("Misaligned", (floats("x", H, W),), (floats("y", H, W),), doubled)
NUMBER_MISSES_TILE = op(
    "NumberMissesTile", (X,), (Y,), negated, (Attribute("mode", "int", default=0, low=0, high=1),)
)
CHOICE_MISSES_BOUNDARY = replace(
    NUMBER_MISSES_TILE,
    name="ChoiceMissesBoundary",
    attributes=(Attribute("mode", "choice", default="keep", choices=("keep", "negate")),),
)
SUBSAMPLE = op(
    "Subsample",
    (floats("x", N, C, H, W),),
    (floats("y", N, C, H // STEP, W // STEP),),
    subsample,
    (Attribute("step", "int", default=2, low=1, high=16),),
)
QUANTISE = op(
    "Quantise",
    (Tensor("x", "float", (...,)),),
    (Tensor("y", "int8", (...,)),),
    quantise,
    (
        Attribute("scale", "float", default=0.1, low=0.01, high=1),
        Attribute("zero", "int", default=0, low=-128, high=127),
    ),
)
CURVE = op("Curve", (X,), (Y, floats("power")), curve)

for correct, names in (
    (SUBSAMPLE, "WrongForLargeStep FrozenHeight OddWrite"),
    (QUANTISE, "Truncates"),
    (CURVE, "Overflows CoarseNearZero"),
):
    globals().update({name: replace(correct, name=name) for name in names.split()})
