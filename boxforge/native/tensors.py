"""The ops on torch tensors: in the CPU library, or in the CUDA library on the current stream."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence

import torch

from boxforge.errors import InputError
from boxforge.native.cpu import cpu_library
from boxforge.native.cuda import cuda_library
from boxforge.native.library import CompiledOp
from boxforge.ops.schema import Op, Values

_TYPE_NAMES = {torch.float32: "float32", torch.float16: "float16"}


def library_for(device: torch.device) -> ctypes.CDLL:
    if device.type == "cpu":
        return cpu_library()
    if device.type != "cuda":
        raise InputError(f"tensors must be on the CPU or a CUDA device, not on {device}")
    major, minor = torch.cuda.get_device_capability(device)
    return cuda_library(major * 10 + minor)


class TensorOp(CompiledOp):
    def __init__(self, op: Op, values: Values, device: torch.device) -> None:
        super().__init__(op, values, library_for(device))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Rank-4 FP16 maps in torch's channels_last format are read in place, if they can be."""
        device = inputs[0].device
        if any(tensor.device != device for tensor in inputs):
            raise InputError(f"the tensors are on {', '.join(str(one.device) for one in inputs)}")
        slots = self.declared.input_slots(self.values)
        packed = [
            slot.dtype == "map" and _is_packed(tensor)
            for slot, tensor in zip(slots, inputs, strict=True)
        ]
        inputs = [
            one if keep else one.contiguous() for one, keep in zip(inputs, packed, strict=True)
        ]
        specs = tuple((tuple(one.shape), _TYPE_NAMES.get(one.dtype, "void")) for one in inputs)
        plan = self.plan(specs, channel_last=tuple(packed))
        *outputs, workspace = (
            torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for shape, dtype in [*plan.outputs, ((plan.workspace_size,), "uint8")]
        )
        on_gpu = device.type == "cuda"
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
            plan.run([one.data_ptr() for one in (*inputs, *outputs)], workspace.data_ptr(), stream)
        return outputs


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether its memory is that of TensorRT's kHWC8."""
    is_half_map = tensor.dtype == torch.float16 and tensor.dim() == 4 and tensor.shape[1] % 8 == 0
    return is_half_map and tensor.is_contiguous(memory_format=torch.channels_last)
