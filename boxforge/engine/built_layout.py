"""Whether the builder chose a layout for the plugin that its inputs do not have."""

from __future__ import annotations

import json


def layout_notes(engine_information: str) -> list[str]:
    """From the inspector's JSON. Nothing is said if it cannot be read."""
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
