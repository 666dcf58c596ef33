"""The ops on torch tensors: in the CPU library, or in the CUDA library on the current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from boxforge.errors import InputError
from boxforge.native.cpu import cpu_library
from boxforge.native.cuda import cuda_library
from boxforge.native.library import PLANS_KEPT, CallPlan, CompiledOp
from boxforge.ops.schema import Op, Values

_TYPE_NAMES = {torch.float32: "float32", torch.float16: "float16"}


def library_for(device: torch.device) -> ctypes.CDLL:
    if device.type == "cpu":
        return cpu_library()
    if device.type != "cuda":
        raise InputError(f"tensors must be on the CPU or a CUDA device, not on {device}")
    major, minor = torch.cuda.get_device_capability(device)
    return cuda_library(major * 10 + minor)


class _Call(NamedTuple):
    """All that follows from the inputs' shapes, strides, types and device."""

    plan: CallPlan
    #: The positions of the inputs that cannot be read in place.
    copied: list[int]
    #: What allocates each output, and then the workspace.
    allocations: list[Callable[[], torch.Tensor]]
    gpu: int | None


class TensorOp(CompiledOp):
    def __init__(
        self, op: Op, values: Values, device: torch.device, library: ctypes.CDLL | None = None
    ) -> None:
        super().__init__(op, values, library or library_for(device))
        self._calls: dict[object, _Call] = {}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Rank-4 FP16 maps in torch's channels_last format are read in place, if they can be."""
        key = tuple(
            [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs]
        )
        plan, copied, allocations, gpu = self._calls.get(key) or self._prepare(key, inputs)
        tensors = [*inputs, *[allocate() for allocate in allocations]]
        for position in copied:
            tensors[position] = tensors[position].contiguous()
        *addresses, workspace = map(torch.Tensor.data_ptr, tensors)
        # The public `current_stream` builds an object, which takes as long as a launch.
        stream = 0 if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)
        if gpu is None or gpu == torch.cuda.current_device():
            plan.run(addresses, workspace, stream)
        else:
            with torch.cuda.device(gpu):
                plan.run(addresses, workspace, stream)
        return tensors[len(inputs) : -1]

    def _prepare(self, key: object, inputs: Sequence[torch.Tensor]) -> _Call:
        device = inputs[0].device
        if any(tensor.device != device for tensor in inputs):
            devices = ", ".join(str(tensor.device) for tensor in inputs)
            raise InputError(f"the tensors are on {devices}")
        slots = self.declared.input_slots(self.values)
        packed = tuple(
            slot.dtype == "map" and _is_packed(tensor)
            for slot, tensor in zip(slots, inputs, strict=True)
        )
        specs = tuple(
            (tuple(tensor.shape), _TYPE_NAMES.get(tensor.dtype, "void")) for tensor in inputs
        )
        plan = self.plan(specs, channel_last=packed)
        copied = [
            position
            for position, tensor in enumerate(inputs)
            if not (packed[position] or tensor.is_contiguous())
        ]
        # torch reads separate sizes a third quicker than a tuple of them.
        allocations: list[Callable[[], torch.Tensor]] = [
            partial(torch.empty, *(shape or [()]), dtype=getattr(torch, dtype), device=device)
            for shape, dtype in [*plan.outputs, ((plan.workspace_size,), "uint8")]
        ]
        if len(self._calls) >= PLANS_KEPT:
            self._calls.clear()
        call = _Call(plan, copied, allocations, device.index if device.type == "cuda" else None)
        self._calls[key] = call
        return call


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether its memory is that of TensorRT's kHWC8."""
    is_half_map = tensor.dtype == torch.float16 and tensor.dim() == 4 and tensor.shape[1] % 8 == 0
    return is_half_map and tensor.is_contiguous(memory_format=torch.channels_last)
