"""A runner, a data loader and a comparison of detections for Polygraphy."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boxforge.polygraphy.comparison import CompareDetections, for_script
    from boxforge.polygraphy.loader import ImageLoader
    from boxforge.polygraphy.runner import BoxforgeRunner

__all__ = ["COMPARE_SCRIPT", "BoxforgeRunner", "CompareDetections", "ImageLoader", "for_script"]

#: For `--compare-func-script`. Polygraphy puts its folder first on the path, so it lies alone.
COMPARE_SCRIPT = Path(__file__).parent / "scripts" / "boxforge_compare.py"

# Imported on first use: every `polygraphy` command loads this package.
_HOMES = {
    "BoxforgeRunner": "runner",
    "CompareDetections": "comparison",
    "ImageLoader": "loader",
    "for_script": "comparison",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
