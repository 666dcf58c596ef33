"""Runs the FP32 model over images, one batch at a time, and keeps only statistics."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper

from boxforge.calib.int8.histogram import Histogram
from boxforge.calib.typed_graph import FLOAT, NodeList, constant_tensors, from_inputs, tensor_types
from boxforge.graph.extract import part_of
from boxforge.models import open_session, run_on
from boxforge.ops import DOMAIN


class Observer:
    """Sees the tensors ahead of our ops. Peaks are reduced in the graph, so few maps leave it."""

    def __init__(
        self, model: onnx.ModelProto, profiled: Collection[str] = (), also: Collection[str] = ()
    ) -> None:
        """`profiled` tensors get a histogram, and `add` returns those in `also`."""
        types = tensor_types(model)
        later = from_inputs(model, [n for one in _ops(model) for n in one.output])
        names = [n for n in from_inputs(model) if types.get(n) == FLOAT and n not in later]
        names += [n for n in _computed_constants(model, set(names)) if types.get(n) == FLOAT]
        self.peaks = dict.fromkeys(names, 0.0)
        self.histograms = {name: Histogram() for name in profiled if name in self.peaks}
        self._also = list(also)

        part, self._peak_names = part_of(model, [*names, *also]), dict[str, str]()
        written = NodeList(part.graph)
        for name in names:
            size, peak = (written.fresh_name(f"{name}_{role}") for role in ("size", "peak"))
            part.graph.node.append(helper.make_node("Abs", [name], [size]))
            part.graph.node.append(helper.make_node("ReduceMax", [size], [peak], keepdims=0))
            self._peak_names[name] = peak
        del part.graph.output[:]
        returned = dict.fromkeys([*self._peak_names.values(), *self.histograms, *also])
        part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in returned)
        self._session = open_session(part, fuse_quantisers=False) if returned else None

    def add(self, feeds: Mapping[str, np.ndarray], samples: int = 0) -> dict[str, np.ndarray]:
        """If a fixed batch was filled up, only its first `samples` count."""
        tensors = run_on(self._session, feeds) if self._session else {}
        batch = len(max(feeds.values(), key=np.size))
        for name, peak_name in self._peak_names.items():
            peak = float(tensors[peak_name])
            peak = math.inf if math.isnan(peak) else max(peak, 0)
            self.peaks[name] = max(self.peaks[name], peak)
            if name in self.histograms and math.isfinite(peak):
                values = tensors[name]
                if np.isnan(values.sum()):  # ReduceMax may skip a NaN.
                    self.peaks[name] = math.inf
                    continue
                real = values[:samples] if samples and values.shape[:1] == (batch,) else values
                self.histograms[name].add(real, peak)
        return {name: tensors[name] for name in self._also}


def _computed_constants(model: onnx.ModelProto, results: set[str]) -> list[str]:
    """What the makers of `results` read that comes from weights or shapes, and is not stored."""
    known = {*from_inputs(model), *constant_tensors(model)}
    makers = (node for node in model.graph.node if not results.isdisjoint(node.output))
    return list(dict.fromkeys(n for node in makers for n in node.input if n not in known))


def _ops(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """An overlap inside the network has layers after it, but those after an NMS see padding."""
    return [node for node in model.graph.node if node.domain == DOMAIN and len(node.output) > 1]
