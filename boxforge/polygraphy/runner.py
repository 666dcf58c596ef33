"""Runs a converted model for Polygraphy, as `verify` runs its CPU library side."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from polygraphy import util
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from boxforge.calib import with_explicit_rounding
from boxforge.calib.typed_graph import HALF
from boxforge.graph.extract import part_of
from boxforge.models import declared_shape, element_type, fed_inputs, open_session, run_on
from boxforge.polygraphy.sources import ModelLike, model_from, reported
from boxforge.runners.loaded import Model


class BoxforgeRunner(BaseRunner):
    """Our ops run in the native CPU library, and the layers round as FP16 and INT8 would."""

    def __init__(self, model: ModelLike, name: str | None = None) -> None:
        super().__init__(name=name, prefix="boxforge-runner")
        self._source = model

    def activate_impl(self) -> None:
        with reported():
            model = model_from(self._source)
            rounded = with_explicit_rounding(model)
            self._model, self._inputs = Model(rounded), fed_inputs(model)
            layers = part_of(rounded, self._model.frontier)
            self._layers = (
                open_session(layers, fuse_quantisers=False) if layers.graph.output else None
            )
        outputs = model.graph.output
        self._halves = {one.name for one in outputs if one.type.tensor_type.elem_type == HALF}

    def get_input_metadata_impl(self) -> TensorMetadata:
        described = TensorMetadata()
        for one in self._inputs:
            has_shape = one.type.tensor_type.HasField("shape")
            described.add(one.name, element_type(one), declared_shape(one) if has_shape else None)
        return described

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> OrderedDict[str, np.ndarray]:
        feeds = {name: util.array.to_numpy(one) for name, one in feed_dict.items()}
        start = time.perf_counter()
        with reported():
            tensors = self._model.finish(
                feeds | (run_on(self._layers, feeds) if self._layers else {})
            )
        self.inference_time = time.perf_counter() - start
        return OrderedDict(
            (name, tensors[name].astype(np.float16) if name in self._halves else tensors[name])
            for name in self._model.output_names
        )

    def deactivate_impl(self) -> None:
        del self._model, self._inputs, self._layers, self._halves
