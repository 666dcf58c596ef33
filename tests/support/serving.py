"""Folders as `convert` and `build` leave them. The exports only copy the engine and the plugin."""

import hashlib
import json

import onnx

from boxforge.artifact.manifest import EngineEntry
from boxforge.ops.nms_common import DETECTIONS
from boxforge.preprocessing import Preprocessing
from tests.support.engines import manifest_of

PLUGIN = "libboxforge_plugin.so"
_TYPES = {output.name: output.dtype for output in DETECTIONS} | {"det_extras": "float32"}


def detections(batch=1, columns=5):
    return {
        "num_dets": [batch, 1],
        "det_boxes": [batch, 100, columns],
        "det_scores": [batch, 100],
        "det_classes": [batch, 100],
    }


def ranged(least, usual, most):
    return {"min": least, "opt": usual, "max": most}


def dynamic_batch(least=1, most=8, inputs=(), outputs=()):
    """The keys for `folder_of`. An added input with a named first axis follows the batch."""
    inputs = {"images": ["b", 3, 96, 128], **dict(inputs)}
    profile = {
        name: ranged(*([n if one == "b" else one for one in shape] for n in (least, least, most)))
        for name, shape in inputs.items()
    }
    outputs = detections("b") | dict(outputs)
    return {"inputs": inputs, "outputs": outputs, "engine": {"profile": profile}}


def folder_of(folder, files=None, engine=(), spec=(), **keys):
    files = {"model.engine": b"ftrt plan", PLUGIN: b"plugin"} if files is None else files
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    built = {
        "file": next((name for name in files if name.endswith(".engine")), None),
        "builder": "tensorrt-rtx" if "model.rtx.engine" in files else "tensorrt",
        "plugin_file": next((name for name in files if name.endswith(".so")), None),
    }
    usual = manifest_of(
        onnx.ModelProto(),
        files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        classes=["car", "boat"],
        precision="fp16",
        engine=EngineEntry(notes=(), **built | dict(engine)),
    )
    manifest = usual.to_dict() | {
        "inputs": {"images": [1, 3, 96, 128]},
        "outputs": detections(),
        "box_units": [1.0, 1.0],
        "preprocessing_spec": Preprocessing(**{"size": (96, 128), **dict(spec)}).to_dict(),
        **keys,
    }
    # The keys may be damaged on purpose, so they do not pass through the manifest's types.
    for side, types in ("input", dict.fromkeys(manifest["inputs"], "float32")), ("output", _TYPES):
        manifest[f"{side}_types"] = types | manifest[f"{side}_types"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def contents(folder):
    files = (one for one in folder.rglob("*") if one.is_file())
    return {str(one.relative_to(folder)): one.read_bytes() for one in files}
