"""Makes inputs for a whole model such that its rotated IoU ops see overlapping boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from boxforge.graph_rewrite.overlaps.probe import runner
from boxforge.graph_rewrite.overlaps.samples import Arrays
from boxforge.models import with_outputs

_LOW, _HIGH = np.array([0, 0, 20, 20, -1.6]), np.array([120, 120, 100, 100, 1.6])
_MOST_COLUMNS = 12


class Control(NamedTuple):
    """How the columns of an input move the columns of an op's boxes."""

    name: str
    #: None if the whole input is one column.
    axis: int | None
    #: [input column, box column]; zero where the boxes do not follow linearly.
    slopes: np.ndarray

    @property
    def roles(self) -> set[int]:
        return set(np.flatnonzero(self.slopes.any(axis=0)).tolist())


def find_controls(model: onnx.ModelProto, tables: Sequence[str], feeds: Arrays) -> list[Control]:
    """`tables` are the inputs of the ops. Inputs declared first win, as a place over its speed."""
    run = runner(with_outputs(model, tables))
    floats = [name for name, values in feeds.items() if values.dtype.kind == "f" and values.ndim]
    # Two starting points, clear of any lower limit on sizes, show what is linear.
    bases = [feeds | {name: feeds[name] + shift for name in floats} for shift in (8, 12)]
    starts = [run(base) for base in bases]

    def slopes(name: str, axis: int | None, column: int) -> np.ndarray:
        """[table, box column]."""
        found = np.zeros((2, len(tables), 5))
        for base, start, own in zip(bases, starts, found, strict=True):
            moved = base[name].copy()
            _columns(moved, axis)[..., column] += 1
            values = run(base | {name: moved})
            for at, table in enumerate(tables):
                before, after = start[table], values[table]
                if before.size and before.shape == after.shape and before.shape[-1] == 5:
                    own[at] = np.median((after - before).reshape(-1, 5), axis=0)
        is_linear = np.isclose(found[0], found[1], rtol=0.01).all(axis=1, keepdims=True)
        return np.where(is_linear, found[0], 0)

    controls, covered = [], [set[int]() for _ in tables]
    for name in floats:
        options = {}
        for axis in (None, -1, -2)[: 1 + feeds[name].ndim]:
            columns = range(min(_columns(feeds[name], axis).shape[-1], _MOST_COLUMNS))
            options[axis] = np.stack([slopes(name, axis, column) for column in columns], axis=1)
        for at, roles in enumerate(covered):
            axis = max(options, key=lambda one: np.linalg.matrix_rank(options[one][at], tol=1e-3))
            control = Control(name, axis, options[axis][at])
            if control.roles and roles.isdisjoint(control.roles):
                roles |= control.roles
                controls.append(control)
    return controls


def with_boxes(feeds: Arrays, controls: Sequence[Control], rng: np.random.Generator) -> Arrays:
    # Sizes that no input sets stay near 1, so the centres must stay close too.
    scale = 1.0 if {2, 3} <= {role for one in controls for role in one.roles} else 0.01
    result = {name: values.copy() for name, values in feeds.items()}
    for name, axis, slopes in controls:
        table, used = _columns(result[name], axis), np.flatnonzero(slopes.any(axis=1))
        boxes = rng.uniform(_LOW, _HIGH, (*table.shape[:-1], 5)) * [scale, scale, scale, scale, 1]
        table[..., used] = boxes @ np.linalg.pinv(slopes[used])
    return result


def _columns(values: np.ndarray, axis: int | None) -> np.ndarray:
    """A view with the columns last."""
    return values[..., None] if axis is None else np.moveaxis(values, axis, -1)
