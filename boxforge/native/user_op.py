"""A user's op on NumPy arrays."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from boxforge.errors import MissingCapabilityError
from boxforge.native.cpu import NativeOp
from boxforge.native.executor import executor_library
from boxforge.ops.registry import user_ops
from boxforge.ops.schema import Op, Values

_log = logging.getLogger(__name__)


class UserOp:
    """Its CUDA kernel on the CPU, or where there is no C++ compiler its reference."""

    def __init__(self, op: Op, values: Values) -> None:
        self.declared, self.values = op, op.check_attributes(values)
        #: What the last call ran: "general", a fast kernel's name, or "reference".
        self.kernel: str | None = None
        self._native: NativeOp | None = None
        try:
            self._native = NativeOp(op, values, executor_library(_with_siblings(op)))
        except MissingCapabilityError as error:
            _log.warning("%s runs as its NumPy reference: %s", op.name, error)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._native:
            self.kernel = "reference"
            return run_reference(self.declared, self.values, inputs)
        # A fresh copy is aligned, as the fast kernel needs.
        inputs = [array.copy() if array.ctypes.data % 16 else array for array in inputs]
        specs = tuple((array.shape, array.dtype) for array in inputs)
        self.kernel = self._native.plan(specs).prepared().kernel
        return self._native(inputs)


def _with_siblings(op: Op) -> list[Op]:
    """The loaded ops of its kernel file, which then compiles once for all of them."""
    siblings = [loaded for loaded in user_ops().values() if loaded.kernel == op.kernel]
    return siblings if any(sibling is op for sibling in siblings) else [op]


def widened(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Copies, in float64 for any float."""
    return [
        array.astype(np.float64 if array.dtype.kind == "f" else array.dtype) for array in arrays
    ]


def run_reference(op: Op, values: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """It gets float64 for any float, and its results are rounded to the declared types."""
    op.output_shapes(values, [array.shape for array in inputs])
    dtypes = op.output_dtypes(values, [array.dtype for array in inputs])

    results = op.reference(op.as_float32(values), widened(inputs))
    return [np.asarray(result).astype(dtype) for result, dtype in zip(results, dtypes, strict=True)]
