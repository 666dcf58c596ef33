"""A clamp, fused with the scale that follows it."""

from collections.abc import Sequence

import numpy as np

from boxforge.custom import Attribute, Node, Op, Rule, Tensor, Values


def reference(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.clip(inputs[0], values["low"], values["high"]) * values["scale"]]


def fuse(clip: Node, mul: Node) -> Values:
    return {"low": clip.scalar("min"), "high": clip.scalar("max"), "scale": mul.scalar(1)}


CLAMP_SCALE = Op(
    name="ClampScale",
    version=1,
    doc="y = clip(x, low, high) * scale",
    attributes=(
        Attribute("low", "float", default=0.0),
        Attribute("high", "float", default=6.0),
        Attribute("scale", "float", default=1.0),
    ),
    inputs=(Tensor("x", "float", (...,)),),
    outputs=(Tensor("y", "float", (...,)),),
    reference=reference,
    kernel="kernel.cu",
    rules=(Rule(("Clip", "Mul"), fuse),),
)
