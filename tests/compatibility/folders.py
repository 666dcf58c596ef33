"""The stored files of a release, laid out as `convert` left them."""

import gzip
import hashlib
import json
import shutil

from tests.compatibility.storing import INPUTS, STORED

TINY, IMAGES = INPUTS / "tiny.onnx", INPUTS / "images"
#: Each is named for the commit whose code wrote it.
RELEASES = sorted(one.parent.name for one in STORED.glob("*/manifest.json"))


def stored_json(release, name):
    return json.loads((STORED / release / name).read_text())


def stored_model(release):
    return gzip.decompress((STORED / release / "model.onnx.gz").read_bytes())


def lay_out(release, folder):
    """Returns the manifest. An engine is not ours to ship, so a few bytes take its place."""
    manifest = stored_json(release, "manifest.json")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(stored_model(release))
    if engine := manifest["engine"]["file"]:
        (folder / engine).write_bytes(b"ftrt")
        manifest["files"][engine] = hashlib.sha256(b"ftrt").hexdigest()
    if "reference.zip" in manifest["files"]:
        shutil.copy(STORED / release / "reference.zip", folder)
        shutil.copytree(IMAGES, folder / "reference-images")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return manifest
