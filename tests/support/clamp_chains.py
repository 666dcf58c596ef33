"""Small models with the chain that the clamp example replaces."""

import numpy as np
import onnx

from boxforge.custom import load_ops, using_ops
from boxforge.models import open_session, run_on
from boxforge.runners.loaded import Model
from tests.support.user_ops import CLAMP

(OP,) = load_ops(CLAMP)
CHAIN = "c = Clip(x, zero, six) y = Mul(c, third)"
X = np.random.default_rng(0).normal(0, 5, (2, 3, 7)).astype(np.float32)


def model(body, outputs="y", opset=17, stored="", inputs="float[N,3,W] x"):
    listed = ", ".join(f"float[N,3,W] {name}" for name in outputs.split())
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "mine": 1]> g ({inputs}) => ({listed}) '
        f"<float zero = {{0}}, float six = {{6}}, float third = {{0.3}} {stored}> {{ {body} }}"
    )


def saved(proto, folder, name="original.onnx"):
    onnx.save(proto, folder / name)
    return folder / name


def assert_same_everywhere(original, result, x=X):
    """As its function, and by its kernel."""
    onnx.checker.check_model(result, full_check=True)
    with using_ops(CLAMP):
        sides = run_on(open_session(result), {"x": x}), Model(result).run({"x": x})
    for name, due in run_on(open_session(original), {"x": x}).items():
        for side in sides:
            np.testing.assert_allclose(side[name], due, rtol=1e-5, atol=1e-6)
