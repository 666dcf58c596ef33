"""Going: import these from `boxforge.graph.inference`."""

from boxforge.graph.inference import FLOAT, HALF, tensor_types

__all__ = ["FLOAT", "HALF", "tensor_types"]
