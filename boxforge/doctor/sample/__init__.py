"""The sample model and its scenes. The files are links into examples/sample; a wheel has copies."""

from pathlib import Path

MODEL = Path(__file__).with_name("shapes_obb.onnx")
