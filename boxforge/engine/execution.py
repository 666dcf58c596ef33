"""An engine's buffers and stream, and one frame's way through them.

Everything here needs the CUDA context to be current, and one caller at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from boxforge.engine import pycuda_calls
from boxforge.engine.context_calls import EngineTensor, ExecutionContext, Shape
from boxforge.engine.device_arrays import DeviceArray
from boxforge.engine.pycuda_calls import DeviceMemory, Stream, page_locked

Array = np.ndarray | DeviceArray

#: TensorRT's bound on an output that the data size can be far above anything that occurs.
_MOST_RESERVED_ON_A_BOUND = 64 << 20


class Buffers:
    """Memory by tensor name. Each is replaced only if it is too small."""

    def __init__(self) -> None:
        self._on_device: dict[str, DeviceMemory] = {}
        self._on_host: dict[str, np.ndarray] = {}

    def device(self, name: str, size: int) -> DeviceMemory:
        old = self._on_device.get(name)
        if old is None or old.size < size:
            self._on_device[name] = DeviceMemory(max(size, 2 * old.size if old else 0))
        return self._on_device[name]

    def host(self, name: str, size: int) -> np.ndarray:
        old = self._on_host.get(name)
        if old is None or old.size < size:
            self._on_host[name] = page_locked(max(size, 0 if old is None else 2 * old.size))
        return self._on_host[name][:size]

    def clear(self) -> None:
        self._on_device.clear()
        self._on_host.clear()


class _Lent(threading.local):
    """Each thread has its own, so that another's run cannot change what it is reading."""

    def __init__(self) -> None:
        self.buffers = Buffers()


class Execution:
    def __init__(self, engine: Any) -> None:
        own = self._own = Buffers()
        self._lent = _Lent()
        self._context = ExecutionContext(engine, lambda name, size: own.device(name, size).address)
        self.inputs = {
            name: tensor for name, tensor in self._context.tensors.items() if tensor.is_input
        }
        self.outputs = {
            name: tensor for name, tensor in self._context.tensors.items() if not tensor.is_input
        }
        self._input_shapes: dict[str, Shape] | None = None
        self._output_shapes: dict[str, Shape] = {}
        self._reserved = dict.fromkeys(self.outputs, 0)
        self._values_set_shapes = any(tensor.on_host for tensor in self.inputs.values())
        self._stream = Stream()
        try:
            self._allocate()
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Mapping[str, Array], outputs: str) -> dict[str, Array]:
        if any(isinstance(array, DeviceArray) and array.is_pending for array in inputs.values()):
            pycuda_calls.wait_for_all_streams()
        try:
            for name, array in inputs.items():
                self._put(self.inputs[name], array)
            self._set_shapes({name: array.shape for name, array in inputs.items()})
            decided = self._context.enqueue(self._stream.handle)
            results = {
                name: self._take(
                    self.outputs[name], decided[name] if -1 in shape else shape, outputs
                )
                for name, shape in self._output_shapes.items()
            }
        finally:  # Also after an error, since the caller may then free an input.
            self._stream.wait()
        if outputs == "copy":
            return {name: np.array(array) for name, array in results.items()}
        return results

    def close(self) -> None:
        """The stream is idle, since `run` always waits."""
        self._context.close()
        self._own.clear()
        self._lent = _Lent()
        self._stream.close()

    def _allocate(self) -> None:
        for tensor in self.inputs.values():
            self._bind(tensor, tensor.size(tensor.max))
        if self._values_set_shapes:  # Nothing tells the outputs' sizes before the first frame.
            return
        self._set_shapes({name: tensor.max for name, tensor in self.inputs.items()})
        for name, shape in self._output_shapes.items():
            if -1 in shape:
                size = min(self._context.largest_size(name), _MOST_RESERVED_ON_A_BOUND)
                self._own.device(name, size)
                self._own.host(name, size)
                self._reserved[name] = size

    def _bind(self, tensor: EngineTensor, size: int) -> None:
        address = self._own.host(tensor.name, size).ctypes.data
        if not tensor.on_host:
            address = self._own.device(tensor.name, size).address
        self._context.set_address(tensor.name, address)

    def _set_shapes(self, shapes: dict[str, Shape]) -> None:
        if shapes == self._input_shapes and not self._values_set_shapes:
            return
        self._input_shapes = None  # A refusal can leave some of them set.
        self._output_shapes = self._context.set_shapes(shapes)
        for name, shape in self._output_shapes.items():
            if -1 not in shape:
                size = max(self.outputs[name].size(shape), self._context.largest_size(name))
                self._reserved[name] = max(self._reserved[name], size)
                self._bind(self.outputs[name], size)
        self._input_shapes = shapes

    def _put(self, tensor: EngineTensor, array: Array) -> None:
        size = tensor.size(array.shape)
        if isinstance(array, DeviceArray):
            # Always a copy: TensorRT needs C order, 256-byte alignment and its own context.
            start = self._own.device(tensor.name, size).address
            for rows in array.packing(tensor.name):
                if rows.rows == 1:
                    self._stream.copy(start + rows.target, rows.source, rows.size)
                else:
                    self._stream.copy_rows(*rows._replace(target=start + rows.target))
            return
        staged = self._own.host(tensor.name, size)
        np.copyto(staged.view(tensor.dtype).reshape(array.shape), array)
        if size and not tensor.on_host:
            self._stream.upload(self._own.device(tensor.name, size).address, staged)

    def _take(self, tensor: EngineTensor, shape: Shape, outputs: str) -> Array:
        name, size = tensor.name, tensor.size(shape)
        room = max(size, self._reserved[name])
        if tensor.on_host:
            self._stream.wait()
            return self._own.host(name, size).view(tensor.dtype).reshape(shape).copy()
        source = self._own.device(name, size).address
        if outputs == "device":
            memory = self._lent.buffers.device(name, room)
            if size:
                self._stream.copy(memory.address, source, size)
            return DeviceArray(memory.address, shape, tensor.dtype, owner=memory)
        staged = (self._own if outputs == "copy" else self._lent.buffers).host(name, room)[:size]
        if size:
            self._stream.download(staged, source)
        return staged.view(tensor.dtype).reshape(shape)
