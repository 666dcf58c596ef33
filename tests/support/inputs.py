"""Models that matter only for their inputs and first nodes."""

import onnx
import onnx.parser


def taking(inputs, body="", **metadata):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float out) {{ {body} }}")
    onnx.helper.set_model_props(model, metadata)
    return model
