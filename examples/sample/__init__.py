"""A small rotated detector, the scenes it was trained on and the tools to rebuild it."""

import boxforge  # noqa: F401  # First, so that onnxruntime starts without its telemetry.
