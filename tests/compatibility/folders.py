"""The stored files of a release, laid out as `convert` left them."""

import gzip
import hashlib
import json
import shutil

from tests.compatibility.storing import INPUTS, STORED

TINY, IMAGES = INPUTS / "tiny.onnx", INPUTS / "images"
#: Each is named for the commit whose code wrote it.
RELEASES = sorted(one.parent.name for one in STORED.glob("*/manifest.json"))
RELEASE = "829bb29"


def stored_json(release, name):
    return json.loads((STORED / release / name).read_text())


def stored_model(release):
    return gzip.decompress((STORED / release / "model.onnx.gz").read_bytes())


def lay_out(release, folder, is_built=False):
    """Returns the manifest. It is a bundle, unless a few bytes take the place of its engine."""
    manifest = stored_json(release, "manifest.json")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(stored_model(release))
    if is_built:
        shape = manifest["inputs"]["images"]
        manifest["engine"] |= {"file": "model.engine", "builder": "tensorrt", "input_shape": shape}
        (folder / "model.engine").write_bytes(b"ftrt")
        manifest["files"]["model.engine"] = hashlib.sha256(b"ftrt").hexdigest()
    if "reference.zip" in manifest["files"]:
        shutil.copy(STORED / release / "reference.zip", folder)
        shutil.copytree(IMAGES, folder / "reference-images")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return manifest
