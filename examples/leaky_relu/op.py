"""LeakyReLU, forward and backward.

A zero keeps its sign, and the slope there is alpha, as in PyTorch. With alpha 0, the leaky side
gives 0 even for an infinity, where a bare product would give NaN.
"""

from collections.abc import Sequence

import numpy as np

from boxforge.custom import Attribute, Node, Op, Rule, Tensor, Values

ALPHA = Attribute("alpha", "float", "The slope below zero", default=0.01)


def leak(array: np.ndarray, alpha: float) -> np.ndarray:
    return alpha * array if alpha else np.zeros_like(array)


def forward(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    (x,) = inputs
    return [np.where(x < 0, leak(x, values["alpha"]), x)]


def backward(values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    x, dy = inputs
    return [np.where(x > 0, dy, leak(dy, values["alpha"]))]


def fuse(node: Node) -> Values:
    return {"alpha": node.attribute("alpha")}


# Not LeakyRelu: for a name that ONNX has, TensorRT never looks for a plugin.
FORWARD = Op(
    name="LeakyForward",
    version=1,
    doc="y = alpha * x below zero, and x elsewhere",
    attributes=(ALPHA,),
    inputs=(Tensor("x", "float", (...,)),),
    outputs=(Tensor("y", "float", (...,)),),
    reference=forward,
    rules=(Rule(("LeakyRelu",), fuse),),
    kernel="kernel.cu",
)

BACKWARD = Op(
    name="LeakyBackward",
    version=1,
    doc="dx = dy where x is above zero, and alpha * dy elsewhere",
    attributes=(ALPHA,),
    inputs=(Tensor("x", "float", (...,)), Tensor("dy", "float", (...,))),
    outputs=(Tensor("dx", "float", (...,)),),
    reference=backward,
    gradient_of=FORWARD,
    kernel="kernel.cu",
)
