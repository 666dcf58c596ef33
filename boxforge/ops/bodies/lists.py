"""Lists that grow within a loop, in tensors of a fixed shape, as TensorRT needs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from boxforge.ops.builder import Builder, Value


@dataclass(frozen=True)
class Lists:
    """One list for each image. Its state is the lengths [B, 1], and then a matrix for each column.

    Rows past a list's length are zero. The matrices have room for one more `step` past the
    capacity, where the rows that do not fit are left.
    """

    g: Builder
    capacity: int | Value
    #: How many rows are offered at a time.
    step: int
    column_types: Sequence[type]

    @property
    def dtypes(self) -> list[type]:
        return [np.int64, *self.column_types]

    def empty(self, batch: Value) -> list[Value]:
        widths = [1, *[self.capacity + self.step] * len(self.column_types)]
        return [zeros(self.g, batch, *pair) for pair in zip(widths, self.dtypes, strict=True)]

    def extended(
        self, state: Sequence[Value], chosen: Value, offered: Sequence[Value]
    ) -> list[Value]:
        """With the rows of `offered` for which `chosen` is 1, in order. All are [B, step]."""
        g, (length, *columns) = self.g, state
        descending = chosen * np.arange(self.step, 0, -1.0)
        priority, rows = g.multi_op("TopK", 2, descending, [self.step], axis=1)
        used, places = priority > 0.0, length + np.arange(self.step)
        result = [g.op("Min", length + chosen.sum(1).cast(np.int64).unsqueeze(1), self.capacity)]
        for column, values, dtype in zip(columns, offered, self.column_types, strict=True):
            packed = g.where(used, g.op("GatherElements", values, rows, axis=1), dtype(0))
            result.append(g.op("ScatterElements", column, places, packed, axis=1))
        return result


def zeros(g: Builder, batch: Value, width: int | Value, dtype: type) -> Value:
    """[batch, width], from two scalars."""
    columns = [width] if isinstance(width, int) else width.unsqueeze(0)
    return g.op("Expand", dtype(0), g.op("Concat", batch.unsqueeze(0), columns, axis=0))
