"""The measurements behind the figures in the docs."""

import boxforge  # noqa: F401  # First, so that onnxruntime starts without its telemetry.
