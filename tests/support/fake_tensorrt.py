"""A double for a loaded TensorRT engine: it runs an ONNX model on the fake GPU's memory."""

import enum
import json
import math
import sys
import types

import numpy as np
import onnx

from boxforge.engine import tensorrt_calls
from boxforge.errors import BoxforgeError
from boxforge.models import declared_shape, element_type, fed_inputs
from boxforge.native import toolchain
from boxforge.runners.loaded import Model
from tests.support.fake_pycuda import Gpu

DataType = enum.Enum("DataType", "FLOAT HALF INT8 UINT8 INT32 INT64 BOOL")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
TensorFormat = enum.Enum("TensorFormat", "LINEAR HWC8")


def write_engine(path, model, profile=None, **traits):
    """`traits`: needs_plugin, on_host (input names), format, and bound (bytes of any output)."""
    header = json.dumps({"profile": profile or {}, **traits}).encode()
    path.write_bytes(b"ftrt" + header + b"\n" + model.SerializeToString())
    return path


def install(monkeypatch):
    """Makes this a machine with a GPU. Its `loads` are the arguments of each deserialisation."""
    gpu = Gpu()
    gpu.loads, gpu.contexts = [], 0

    def deserialise(engine, plugin, version_compatible=False):
        gpu.needs_context()
        gpu.loads.append((engine, plugin, version_compatible))
        header, _, model = engine.read_bytes()[4:].partition(b"\n")
        traits = json.loads(header) if model else None
        if not traits or (traits.get("needs_plugin") and not plugin and not version_compatible):
            raise BoxforgeError(f"TensorRT cannot load {engine}")
        return ICudaEngine(gpu, onnx.ModelProto.FromString(model), traits)

    tensorrt = types.ModuleType("tensorrt")
    tensorrt.IOutputAllocator = IOutputAllocator
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setitem(sys.modules, "pycuda.driver", gpu.driver)
    monkeypatch.setattr(tensorrt_calls, "deserialise", deserialise)
    monkeypatch.setattr(toolchain, "find_gpu", lambda: toolchain.Gpu("Double", 87))
    monkeypatch.setattr(toolchain, "is_installed", lambda name: name == "tensorrt")
    monkeypatch.setattr(toolchain, "tensorrt_version", lambda: "10.3.0")
    return gpu


class IOutputAllocator:
    def __init__(self):
        self._is_initialised = True


class _Unsolvable:
    """Dims with a rank of -1."""

    def __len__(self):
        return -1

    def __getitem__(self, index):
        raise IndexError


class ICudaEngine:
    def __init__(self, gpu, model, traits):
        self._gpu, self._traits, self._run = gpu, traits, Model(model).run
        self._inputs = [one.name for one in fed_inputs(model)]
        self._infos = {one.name: one for one in (*fed_inputs(model), *model.graph.output)}
        self._from_data = set()
        for node in model.graph.node:
            if node.op_type == "NonZero" or self._from_data.intersection(node.input):
                self._from_data.update(node.output)

    def __del__(self):
        self._gpu.destroyed("an engine")

    @property
    def num_io_tensors(self):
        return len(self._infos)

    def get_tensor_name(self, index):
        return list(self._infos)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode["INPUT" if name in self._inputs else "OUTPUT"]

    def get_tensor_dtype(self, name):
        kind = element_type(self._infos[name]).name
        return DataType[{"float32": "FLOAT", "float16": "HALF"}.get(kind, kind.upper())]

    def get_tensor_format(self, name):
        return TensorFormat[self._traits.get("format", "LINEAR")]

    def get_tensor_location(self, name):
        return TensorLocation["HOST" if name in self._traits.get("on_host", ()) else "DEVICE"]

    def get_tensor_shape(self, name):
        return [n if isinstance(n, int) else -1 for n in declared_shape(self._infos[name])]

    def get_tensor_profile_shape(self, name, profile_index):
        assert profile_index == 0
        return [self._traits["profile"][name][end] for end in ("min", "opt", "max")]

    def create_execution_context(self):
        self._gpu.needs_context()
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._gpu = engine, engine._gpu
        self._shapes = {name: engine.get_tensor_shape(name) for name in engine._inputs}
        self._addresses, self._allocators, self._solved = {}, {}, {}
        self._gpu.contexts += 1

    def __del__(self):
        self._gpu.destroyed("an execution context")
        self._gpu.contexts -= 1

    def set_input_shape(self, name, shape):
        assert type(shape) is tuple and all(type(n) is int for n in shape)
        low, _, high = self._engine.get_tensor_profile_shape(name, 0)
        fits = all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))
        self._shapes[name] = list(shape) if fits else self._shapes[name]
        return fits

    def set_tensor_address(self, name, memory):
        assert type(memory) is int and memory % 256 == 0
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        assert output_allocator._is_initialised and name not in self._allocators
        self._allocators[name] = output_allocator
        return True

    def get_tensor_shape(self, name):
        if (outputs := self._on_ones()) is None:
            return _Unsolvable()
        is_open = name in self._engine._from_data
        return self._engine.get_tensor_shape(name) if is_open else list(outputs[name].shape)

    def get_max_output_size(self, name):
        return self._engine._traits.get("bound", self._on_ones()[name].nbytes)

    def execute_async_v3(self, stream_handle):
        self._gpu.needs_context()
        queue, addresses = self._gpu.streams[stream_handle - 100], dict(self._addresses)
        if not self._allocators:
            queue.append(lambda: self._store(self._compute(), addresses))
            return True
        while queue:  # As TensorRT does, it waits for the data that decide the sizes.
            queue.pop(0)()
        outputs = self._compute()
        for name, allocator in self._allocators.items():
            size, old = max(outputs[name].nbytes, 1), addresses.get(name, 0)
            addresses[name] = allocator.reallocate_output_async(name, old, size, 256, stream_handle)
            if not addresses[name]:
                return False
            allocator.notify_shape(name, list(outputs[name].shape))
        queue.append(lambda: self._store(outputs, addresses))
        return True

    def _is_on_host(self, name):
        return self._engine.get_tensor_location(name) == TensorLocation.HOST

    def _read(self, name):
        dtype, shape = element_type(self._engine._infos[name]), self._shapes[name]
        table = self._gpu.host if self._is_on_host(name) else None
        raw = self._gpu.bytes_at(self._addresses[name], math.prod(shape) * dtype.itemsize, table)
        return raw.view(dtype).reshape(shape).copy()

    def _on_ones(self):
        sizes = {name: self._read(name) for name in self._shapes if self._is_on_host(name)}
        if (key := repr((self._shapes, sizes))) not in self._solved:
            infos = self._engine._infos
            ones = {n: np.ones(one, element_type(infos[n])) for n, one in self._shapes.items()}
            try:
                self._solved[key] = self._engine._run(ones | sizes)
            except BoxforgeError:
                self._solved[key] = None
        return self._solved[key]

    def _compute(self):
        return self._engine._run({name: self._read(name) for name in self._shapes})

    def _store(self, outputs, addresses):
        for name, array in outputs.items():
            raw = np.frombuffer(array.tobytes(), np.uint8)
            self._gpu.bytes_at(addresses[name], raw.size)[:] = raw
