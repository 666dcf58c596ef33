"""Says why onnxruntime refuses a model, where its own words would mislead."""

from __future__ import annotations

import onnx
import onnxruntime
from onnx import helper

from boxforge.errors import reason_of

_OLD_IR, _OLD_OPSET = 7, 13


def why_refused(model: onnx.ModelProto, error: Exception) -> str:
    opset = max((n.version for n in model.opset_import if n.domain in ("", "ai.onnx")), default=0)
    too_new = f"is newer than onnxruntime {onnxruntime.__version__} knows: upgrade that, or"
    if opset > _OLD_OPSET and not _loads(_OLD_IR, opset):
        return f"its opset, {opset}, {too_new} export with an older opset"
    if model.ir_version > _OLD_IR and not _loads(model.ir_version, _OLD_OPSET):
        return f"its IR version, {model.ir_version}, {too_new} save it with a lower ir_version"
    signs = "not a registered function/op", "No Op regis", "No opset import for domain"
    is_unknown = any(sign in str(error) for sign in signs)
    advice = ". If it is an op of your own, give its folder with --ops"
    return reason_of(error) + advice * is_unknown


def _loads(ir_version: int, opset: int) -> bool:
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", ends[:1], ends[1:])
    probe = onnx.ModelProto(ir_version=ir_version, graph=graph)
    probe.opset_import.add(version=opset)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        onnxruntime.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:  # onnxruntime's errors have no common base.
        return False
    return True
