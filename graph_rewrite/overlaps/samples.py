"""Inputs made from a model's declarations, and the shapes that its tensors take."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, shape_inference

from boxforge._util.types import Tensors
from boxforge.errors import InputError
from boxforge.graph.trials import shapes_in, with_shape_outputs
from boxforge.models import copy_of, declared_shape, fed_inputs, open_session, run_session

#: Sizes for dynamic axes. None is the width of a box or a polygon, or the product of others.
DISTINCT_SIZES = (7, 11, 13, 17, 19, 23, 29, 31, 37)


class TensorShape(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    #: For each axis, whether it may take other sizes.
    free: tuple[bool, ...]


def plain_feeds(model: onnx.ModelProto, rng: np.random.Generator) -> Iterator[Tensors]:
    """Feeds to try in turn: axes with different names may still have to be equally long."""
    inputs = fed_inputs(model)
    for tied_axes in (0, 1, 8):
        sizes: dict[object, int] = {}
        feeds = {}
        for info in inputs:
            declared, shape = declared_shape(info), []
            for axis, dim in enumerate(declared):
                key = axis if axis < tied_axes else dim or (info.name, axis)
                if not isinstance(dim, int):
                    fresh = DISTINCT_SIZES[len(sizes) % len(DISTINCT_SIZES)]
                    is_image_side = len(declared) == 4 and declared[1] == 3 and axis > 1
                    dim = 320 if is_image_side else sizes.setdefault(key, fresh)
                shape.append(dim)
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or 1))
            values = rng.random(shape) if dtype.kind == "f" else rng.random(shape) < 0.8
            feeds[info.name] = np.asarray(values, dtype)
        yield feeds


def sample_tensors(
    model: onnx.ModelProto, names: Collection[str], sample_feeds: Tensors | None
) -> dict[str, TensorShape]:
    """Runs the model only if inference leaves a shape open."""
    bare = copy_of(model)
    del bare.graph.value_info[:]  # An exporter's notes may hold the sizes of its example.
    for output in bare.graph.output:
        output.type.tensor_type.ClearField("shape")
    with contextlib.suppress(shape_inference.InferenceError, ValueError):
        bare = shape_inference.infer_shapes(bare, data_prop=True)
    infos = {info.name: info for info in (*bare.graph.output, *bare.graph.value_info)}
    infos |= {info.name: info for info in bare.graph.input}
    types = {name: infos[name].type.tensor_type for name in names if name in infos}
    inferred = {
        name: declared_shape(infos[name]) for name in types if types[name].HasField("shape")
    }
    shapes = {
        name: tuple(dim for dim in dims if isinstance(dim, int))
        for name, dims in inferred.items()
        if all(isinstance(dim, int) for dim in dims)
    }
    if unknown := [name for name in names if name not in shapes]:
        shapes |= _measured(model, unknown, sample_feeds)

    samples = {}
    for name, shape in shapes.items():
        dims = inferred.get(name, [])
        free = [not isinstance(dim, int) for dim in dims]
        element = types[name].elem_type if name in types else 0
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element or onnx.TensorProto.FLOAT))
        samples[name] = TensorShape(
            dtype, shape, tuple(free) if len(free) == len(shape) else (True,) * len(shape)
        )
    return samples


def _measured(
    model: onnx.ModelProto, names: list[str], sample_feeds: Tensors | None
) -> dict[str, tuple[int, ...]]:
    session = open_session(with_shape_outputs(model, names), optimise=False)
    attempts = list(plain_feeds(model, np.random.default_rng(0)))
    if sample_feeds is not None:
        # Our own sizes tell the axes apart, but a batch of images is slow to run.
        has_image = any(feed.ndim == 4 for feed in sample_feeds.values())
        attempts.insert(0 if has_image else len(attempts), sample_feeds)
    for feeds in attempts[:-1]:
        with contextlib.suppress(InputError):
            return shapes_in(run_session(session, feeds))
    return shapes_in(run_session(session, attempts[-1]))
