"""What a model's file tells about its preprocessing."""

from __future__ import annotations

import onnx

from boxforge.feeding.arithmetic import own_normalisation
from boxforge.feeding.request import Source
from boxforge.models import ImageInput, exported_size, metadata
from boxforge.preprocessing import Preprocessing

#: The pixels go in as they are.
RAW_PIXELS = {"scale": 1.0, "mean": [0.0], "std": [1.0]}
DECLARED = "from the model's input"


def inferred(model: onnx.ModelProto, image: ImageInput) -> list[Source]:
    """The strongest evidence first."""
    sources = []
    if image.dtype == "uint8":
        sources.append(Source("as the input is uint8", RAW_PIXELS))
    elif steps := own_normalisation(model, image.name):
        sources.append(Source(f"as the graph itself {steps}", RAW_PIXELS))
    entries = metadata(model)
    maker = (entries.get("author", "") + entries.get("description", "")).lower()
    # Its classifiers and RT-DETR do not letterbox.
    if "ultralytics" in maker and "detr" not in maker and entries.get("task") != "classify":
        sources.append(Source("from Ultralytics' metadata", Preprocessing().to_dict()))
    if size := exported_size(model):
        sources.append(Source("from the metadata entry imgsz", {"size": size}))
    return sources


def declared_keys(image: ImageInput) -> list[str]:
    """The keys that the input's own shape and type settle."""
    other_end = image.declared[2 if image.channels_last else 3]
    could_be_channels = other_end in (1, 3) or not isinstance(other_end, int)
    is_layout_clear = not could_be_channels or (not image.is_dynamic(1) and other_end not in (1, 3))
    is_size_fixed = not (image.is_dynamic(2) or image.is_dynamic(3))
    return ["size"] * is_size_fixed + ["layout"] * is_layout_clear + ["dtype"]
