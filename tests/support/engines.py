"""Small models for the engine runtime, and the folders that hold their engines."""

import hashlib
import json
from dataclasses import asdict

import numpy as np
import onnx

from boxforge.models import declared_shape
from boxforge.rules import NmsRules

PROFILE = {
    "x": {"min": [1, 3, 1, 1], "opt": [2, 3, 4, 4], "max": [4, 3, 8, 8]},
    "shift": {"min": [1, 1], "opt": [2, 1], "max": [4, 1]},
}


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> toy {text}')


def toy(with_places=False):
    """y = x + shift, and perhaps the places where y > 0."""
    return parsed(f"""
        (float[batch, 3, h, w] x, float[batch, 1] shift)
        => (float[batch, 3, h, w] y {", int64[4, found] places" * with_places}) {{
            axes = Constant<value = int64[2] {{2, 3}}>()
            wide = Unsqueeze(shift, axes)
            y = Add(x, wide)
            positive = Relu(y)
            places = NonZero(positive)
        }}""")


def toy_feeds(seed, shape=(2, 3, 4, 5)):
    rng = np.random.default_rng(seed)
    x, shift = (rng.standard_normal(one, np.float32) for one in (shape, (shape[0], 1)))
    return {"x": x, "shift": shift}


def toy_sum(feeds):
    return feeds["x"] + feeds["shift"][:, :, None, None]


def describe(folder, model, rules=None, **engine):
    """Writes model.onnx and a manifest, as `convert` does beside model.engine."""
    onnx.save(model, folder / "model.onnx")
    engine = {"file": "model.engine", "builder": "tensorrt", "plugin_file": None} | engine
    files = [path for path in folder.glob("model.*") if path.name in ("model.onnx", engine["file"])]
    manifest = {
        "format": 1,
        "files": {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files},
        "inputs": {one.name: declared_shape(one) for one in model.graph.input},
        "outputs": {one.name: declared_shape(one) for one in model.graph.output},
        "classes": [],
        "overrides": {},
        "rules": asdict(rules or NmsRules()),
        "precision": "fp32",
        "engine": {"input_shape": None} | engine,
    }
    if engine["file"] is None:
        manifest["files"]["build.sh"] = "a bundle that awaits its engine"
    (folder / "manifest.json").write_text(json.dumps(manifest))
