"""What Python adds to a call of decode + NMS, from torch and through the Python adapter.

    python -m benchmarks.python_cost

The batch is empty, so the C library only checks the call, and no GPU is needed. The adapter runs on
the bindings of TensorRT or TensorRT-RTX.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.timing import measure
from benchmarks.workloads import generated_workloads
from boxforge.engine import python_fields, python_plugin
from boxforge.native.cpu import cpu_library
from boxforge.native.tensors import TensorOp

_CALLS = 100


def adapter_enqueue(
    trt: Any, op: TensorOp, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> Callable[[], object]:
    def describe(tensor: torch.Tensor) -> Any:
        desc, types = trt.PluginTensorDesc(), {torch.float16: "HALF", torch.float32: "FLOAT"}
        desc.dims, desc.format = trt.Dims(list(tensor.shape)), trt.TensorFormat.LINEAR
        desc.type = getattr(trt.DataType, types.get(tensor.dtype, "INT32"))
        return desc

    python_plugin.register(trt, cpu_library(), [op.declared])
    creator = trt.get_plugin_registry().get_creator(op.declared.name, str(op.declared.version), "")
    fields = python_fields.serialised_fields(trt, op.declared, op.values, op.workspace_revision)
    plugin = creator.create_plugin("node", fields.collection, trt.TensorRTPhase.RUNTIME)
    descs = [[describe(tensor) for tensor in side] for side in (inputs, outputs)]
    return partial(plugin.enqueue, *descs, [0] * len(inputs), [0] * len(outputs), 0, 0)


def _repeat(run: Callable[[], object]) -> None:
    for _ in range(_CALLS):
        run()


def main() -> None:
    load = generated_workloads()["Crowded, rotated, exact, greedy"]
    op = TensorOp(load.op, load.values, torch.device("cpu"))
    inputs = [torch.from_numpy(tensor[:0]) for tensor in load.image(0)]
    sides: dict[str, Callable[[], object]] = {"torch, with new outputs": partial(op, inputs)}
    if bindings := next(filter(importlib.util.find_spec, ["tensorrt", "tensorrt_rtx"]), None):
        trt = importlib.import_module(bindings)
        sides["The Python adapter's enqueue"] = adapter_enqueue(trt, op, inputs, op(inputs))
    for name, times in measure(
        {name: partial(_repeat, run) for name, run in sides.items()}
    ).items():
        print(f"{name}: {times.p50 * 1000 / _CALLS:.1f} microseconds, for {len(inputs)} maps")


if __name__ == "__main__":
    main()
