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

from boxforge.models import declared_shape, element_type
from boxforge.polygraphy.sources import ModelLike, model_from, reported
from boxforge.runners.opening import open_runner


class BoxforgeRunner(BaseRunner):
    """Our ops run in the native CPU library, and the layers round as FP16 and INT8 would."""

    def __init__(self, model: ModelLike, name: str | None = None) -> None:
        super().__init__(name=name, prefix="boxforge-runner")
        self._source = model

    def activate_impl(self) -> None:
        with reported():
            self._runner = open_runner(model_from(self._source))

    def get_input_metadata_impl(self) -> TensorMetadata:
        described = TensorMetadata()
        for info in self._runner.interface.inputs:
            shape = declared_shape(info) if info.type.tensor_type.HasField("shape") else None
            described.add(info.name, element_type(info), shape)
        return described

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> OrderedDict[str, np.ndarray]:
        feeds = {name: util.array.to_numpy(array) for name, array in feed_dict.items()}
        start = time.perf_counter()
        with reported():
            outputs = self._runner.run(feeds)
        self.inference_time = time.perf_counter() - start
        return OrderedDict(outputs)

    def deactivate_impl(self) -> None:
        del self._runner
