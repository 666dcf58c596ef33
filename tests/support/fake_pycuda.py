"""A strict double for `pycuda.driver`, on host memory. test_runtime_doubles holds it to pycuda.

Every call needs the context, a stream's work waits for a synchronise, and memory has bounds.
A fault raises AssertionError, which the code under test does not catch.
"""

import threading
import types

import numpy as np

POISON = 0xCD


class Gpu:
    """The state behind one fake driver."""

    def __init__(self):
        self.device, self.host, self.streams = {}, {}, []
        #: Work on somebody else's stream.
        self.foreign = []
        self.allocations = self.retained = 0
        self.memory_left = 1 << 30
        #: Faults in destructors, where raising would go unseen.
        self.faults = []
        self.thread = threading.local()
        self.driver = _driver(self)

    @property
    def depth(self):
        return getattr(self.thread, "depth", 0)

    def needs_context(self):
        assert self.depth, "no context is current"

    def destroyed(self, what):
        if not self.depth:
            self.faults.append(f"{what} was destroyed with no context")

    def allocate(self, table, size):
        self.needs_context()
        assert type(size) is int and size > 0
        if size > self.memory_left:
            raise self.driver.MemoryError("cuMemAlloc failed: out of memory")
        self.allocations += 1
        block = np.full(size + 256, POISON, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        table[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, table, address):
        self.destroyed("memory")
        table.pop(address)[:] = POISON

    def bytes_at(self, address, size, table=None):
        assert type(address) is int and type(size) is int
        for start, block in list((self.device if table is None else table).items()):
            if start <= address and address + size <= start + block.size:
                return block[address - start :][:size]
        raise AssertionError(f"{size} bytes at {address:#x} are in no allocation")

    def page_locked(self, array):
        assert array.flags.c_contiguous
        return self.bytes_at(array.ctypes.data, array.nbytes, self.host)

    def drain(self):
        for queue in self.streams:
            _drain(queue)


def _drain(queue):
    while queue:
        queue.pop(0)()


def _driver(gpu):
    class Error(Exception):
        pass

    class MemoryError(Error):
        pass

    def init(flags=0):
        gpu.is_initialised = True

    class Device:
        def __init__(self, ordinal, /):
            assert gpu.is_initialised and ordinal == 0

        def retain_primary_context(self):
            gpu.retained += 1
            return Context()

    class Context:
        def push(self):
            gpu.thread.depth = gpu.depth + 1

        @staticmethod
        def pop():
            gpu.needs_context()
            gpu.thread.depth -= 1

        @staticmethod
        def synchronize():
            gpu.needs_context()
            _drain(gpu.foreign)
            gpu.drain()

    class Stream:
        def __init__(self, flags=0):
            gpu.needs_context()
            assert flags == 0, "only blocking streams are modelled"
            gpu.streams.append([])
            self._index = len(gpu.streams) - 1

        @property
        def handle(self):
            return 100 + self._index

        def synchronize(self):
            gpu.needs_context()
            _drain(gpu.streams[self._index])

        def __del__(self):
            gpu.destroyed("a stream")

    def enqueue(stream, target, source):
        gpu.needs_context()
        assert isinstance(stream, Stream)
        target(), source()
        gpu.streams[stream._index].append(lambda: np.copyto(target(), source()))

    class DeviceAllocation:
        def __int__(self):
            return self._address

        def free(self):
            gpu.free(gpu.device, self._address)

    def mem_alloc(size, /):
        allocation = DeviceAllocation()
        allocation._address = gpu.allocate(gpu.device, size)
        return allocation

    class PagelockedHostAllocation:
        def free(self):
            gpu.free(gpu.host, self.__array_interface__["data"][0])

    def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
        assert dtype == np.uint8
        allocation = PagelockedHostAllocation()
        allocation._block = gpu.host[gpu.allocate(gpu.host, shape)]
        allocation.__array_interface__ = allocation._block.__array_interface__
        return np.asarray(allocation)

    def memcpy_htod_async(dest, src, stream=None):
        enqueue(stream, lambda: gpu.bytes_at(dest, src.nbytes), lambda: gpu.page_locked(src))

    def memcpy_dtoh_async(dest, src, stream=None):
        enqueue(stream, lambda: gpu.page_locked(dest), lambda: gpu.bytes_at(src, dest.nbytes))

    def memcpy_dtod_async(dest, src, size, stream=None):
        enqueue(stream, lambda: gpu.bytes_at(dest, size), lambda: gpu.bytes_at(src, size))

    class Memcpy2D:
        __slots__ = ("_dst", "_src", "dst_pitch", "height", "src_pitch", "width_in_bytes")

        def set_src_device(self, address, /):
            self._src = address

        def set_dst_device(self, address, /):
            self._dst = address

        def __call__(self, aligned):
            gpu.needs_context()
            assert aligned is False, "CUDA may refuse these pitches"
            assert min(self.src_pitch, self.dst_pitch) >= self.width_in_bytes
            gpu.drain()  # The default stream waits for the blocking ones.
            self._rows(self._dst, self.dst_pitch)[:] = self._rows(self._src, self.src_pitch)

        def _rows(self, address, pitch):
            span = gpu.bytes_at(address, pitch * (self.height - 1) + self.width_in_bytes)
            shape = self.height, self.width_in_bytes
            return np.lib.stride_tricks.as_strided(span, shape, (pitch, 1))

    module = types.ModuleType("pycuda.driver")
    vars(module).update({n: one for n, one in locals().items() if n not in _NOT_PYCUDAS})
    return module


_NOT_PYCUDAS = ("gpu", "enqueue", "module")
