"""What the inspector's JSON tells of a built engine: its precisions, and copies for the plugin."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping

#: The finest last.
_PRECISIONS = ("int8", "fp16", "fp32")
_UNKNOWN = "unknown"
#: TensorRT's graph compiler calls a convolution a correlation.
_WEIGHTED = re.compile("conv|correlation|gemm|matrixmultiply", re.IGNORECASE)
#: The inspector's words differ between kinds of layer, and between releases.
_TYPE_WORDS = {"int8": "int8", "fp16": "fp16", "half": "fp16", "fp32": "fp32", "float": "fp32"}


def count_built(engine_information: str) -> dict[str, int]:
    """The convolutions and matrix products in the inspector's JSON, by their input's type."""
    counts = Counter[str]()
    try:
        for layer in json.loads(engine_information)["Layers"]:
            if _WEIGHTED.search(layer["LayerType"]) and layer["Inputs"]:
                first = layer["Inputs"][0]
                told = f"{first.get('Datatype')} {first.get('Format/Datatype')}"
                counts[_type_in(told) or _type_in(str(layer.get("Weights"))) or _UNKNOWN] += 1
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    return dict(counts)


def _type_in(text: str) -> str | None:
    return next(filter(None, map(_TYPE_WORDS.get, re.findall(r"\w+", text.lower()))), None)


def is_known(built: Mapping[str, int]) -> bool:
    return bool(built) and _UNKNOWN not in built


def describe(counts: Mapping[str, int]) -> str:
    present = [name for name in _PRECISIONS if counts.get(name)]
    return ", ".join(f"{counts[name]} in {name.upper()}" for name in present)


def precision_fault(parsed: Mapping[str, int], built: Mapping[str, int]) -> str | None:
    """Layers fuse, so the counts need not match. But a precision must not vanish."""
    lowest = next((name for name in _PRECISIONS if parsed.get(name)), None)
    if not is_known(built) or lowest is None or built.get(lowest):
        return None
    return (
        f"the model has layers in {lowest.upper()}, but TensorRT built none: "
        f"the engine has {describe(built)}"
    )


def layout_notes(engine_information: str) -> list[str]:
    """Whether the builder chose a layout for the plugin that its inputs do not have."""
    try:
        layers = json.loads(engine_information)["Layers"]
        plugins = [layer for layer in layers if layer["LayerType"].startswith("Plugin")]
        read = {tensor["Name"] for layer in plugins for tensor in layer["Inputs"]}
        copies = sum(
            tensor["Name"] in read
            for layer in layers
            if layer["LayerType"] == "Reformat"
            for tensor in layer["Outputs"]
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
    if not copies:
        return []
    return [
        f"TensorRT copies {copies} of the plugin's inputs into another layout or type in each "
        "frame. `trtexec --dumpProfile` shows what that costs."
    ]
