"""Get an ONNX detector onto TensorRT, with its post-processing fused and its detections checked."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boxforge.errors import BoxforgeError, InputError, MissingCapabilityError
    from boxforge.pipeline import convert, rewrite
    from boxforge.runtime import load

__version__ = "0.1.0"
__all__ = ["BoxforgeError", "InputError", "MissingCapabilityError", "convert", "load", "rewrite"]

# Imported on first use, so that `boxforge --help` does not wait for onnxruntime.
_HOMES = {
    "BoxforgeError": "errors",
    "InputError": "errors",
    "MissingCapabilityError": "errors",
    "convert": "pipeline",
    "rewrite": "pipeline",
    "load": "runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxforge' has no attribute {name!r}")
    return getattr(import_module(f"boxforge.{_HOMES[name]}"), name)
