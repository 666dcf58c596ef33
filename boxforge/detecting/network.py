"""A converted model as far as its NMS op, in onnxruntime."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx

from boxforge.artifact.model import Record, op_nodes
from boxforge.calib import with_explicit_rounding
from boxforge.errors import InputError
from boxforge.graph.extract import part_of
from boxforge.models import open_session, run_on
from boxforge.ops import DECODE_NMS, NMS
from boxforge.ops.head_checks import class_count, coding_of
from boxforge.ops.user_nodes import user_nodes
from boxforge.runners.loaded import Model

Arrays = Mapping[str, np.ndarray]


class Network:
    """FP16 and INT8 are simulated, as in `verify`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        ops = [one for one in op_nodes(model) if one.op in (DECODE_NMS, NMS)]
        # An op that only stands in for another toolchain's node may not give the final boxes.
        outputs = {one.name for one in model.graph.output}
        if len(ops) != 1 or not ("det_boxes" in outputs or Record.of(model).keep_outputs):
            raise InputError("it was not converted as a detector: `inspect` the original for why")
        self.nms, self.model = ops[0], with_explicit_rounding(model)
        takes_thresholds = self.nms.values["thresholds"] == "inputs"
        self._operands = list(self.nms.node.input[: -2 if takes_thresholds else None])
        part = part_of(self.model, self._operands)
        self._run: Callable[[Arrays], Arrays]
        if user_nodes(part):  # As `load` runs them: by their kernels.
            self._run = Model(part, fuse_quantisers=False).run
        else:
            self._run = partial(run_on, open_session(part, fuse_quantisers=False))
        #: The model's inputs that have a say in the boxes and scores.
        self.inputs = [one.name for one in part.graph.input]

    def operands(self, feeds: Arrays) -> list[np.ndarray]:
        """The op's inputs, without its thresholds."""
        tensors = self._run({name: feeds[name] for name in self.inputs})
        return [tensors[name] for name in self._operands]

    def most_candidates(self, operands: Sequence[np.ndarray]) -> int:
        """What an image of this size would have if every score passed."""
        values = self.nms.values
        if self.nms.op is NMS:
            anchors = operands[1].shape[1]
        else:
            cells = sum(math.prod(level.shape[2:]) for level in operands[: len(values["strides"])])
            anchors = cells * values["anchors_per_cell"]
        return int(anchors * (self.class_count(operands) if values["multi_label"] else 1))

    def class_count(self, operands: Sequence[np.ndarray]) -> int:
        if self.nms.op is NMS:
            return int(operands[1].shape[-1])
        return class_count(coding_of(self.nms.values), [one.shape for one in operands]) or 0
