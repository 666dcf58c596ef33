"""Two ways to call a plugin: from Python with the bindings' types, or from C++ as TensorRT does."""

import ctypes
from dataclasses import dataclass

import numpy as np

from boxforge.errors import BoxforgeError

#: The values of TensorRT's enums.
FLOAT, HALF, INT8, INT32 = range(4)
LINEAR, CHW2, HWC8 = range(3)
FIELD_TYPES = {np.dtype("f4"): 1, np.dtype("f8"): 2, np.dtype("i4"): 5, np.dtype("u1"): 6}
BUILD, RUNTIME = range(2)
_FIELD_DTYPES = {code: dtype for dtype, code in FIELD_TYPES.items()}


@dataclass
class Desc:
    type: int
    format: int
    dims: tuple
    max: tuple = ()


class FromPython:
    """Fields are {name: array}. Failures raise BoxforgeError."""

    def __init__(self, trt, creator):
        self.trt, self.creator = trt, creator

    def key(self, plugin=None):
        one = plugin or self.creator
        return one.plugin_name if plugin else one.name, one.plugin_version, one.plugin_namespace

    def advertised(self):
        return [(one.name, int(one.type), one.size) for one in self.creator.field_names]

    def create(self, arrays, phase=BUILD):
        trt = self.trt
        fields = [
            trt.PluginField(name, array, trt.PluginFieldType(FIELD_TYPES[array.dtype]))
            for name, array in arrays.items()
        ]
        collection = trt.PluginFieldCollection_(trt.PluginFieldCollection(fields))
        return self.creator.create_plugin("node", collection, trt.TensorRTPhase(phase))

    def copy(self, plugin):
        return plugin.clone()

    def attach(self, plugin):
        return plugin.attach_to_context(None)

    def destroy(self, plugin):
        plugin.destroy()

    def serialised(self, plugin):
        fields = plugin.get_fields_to_serialize()
        return {one.name: np.array(one.data).view(_FIELD_DTYPES[int(one.type)]) for one in fields}

    def timing_cache_id(self, plugin):
        return plugin.timing_cache_id

    def output_types(self, plugin, types):
        answer = plugin.get_output_data_types(list(map(self.trt.DataType, types)))
        assert len(answer) == plugin.num_outputs
        return list(map(int, answer))

    def supports(self, plugin, position, inputs, outputs):
        tensors = self._dynamic(inputs + outputs)
        return plugin.supports_format_combination(position, tensors, len(inputs))

    def configure(self, plugin, inputs, outputs):
        plugin.configure_plugin(self._dynamic(inputs), self._dynamic(outputs))
        return plugin.get_workspace_size(self._dynamic(inputs), self._dynamic(outputs))

    def change_shapes(self, plugin, inputs, outputs):
        plugin.on_shape_change(self._descs(inputs), self._descs(outputs))

    def enqueue(self, plugin, inputs, outputs, addresses, workspace, stream=0):
        descs, count = (self._descs(inputs), self._descs(outputs)), len(inputs)
        plugin.enqueue(*descs, addresses[:count], addresses[count:], workspace, stream)

    def _descs(self, descs):
        made = [self.trt.PluginTensorDesc() for _ in descs]
        for one, desc in zip(made, descs, strict=True):
            one.type, one.format = self.trt.DataType(desc.type), self.trt.TensorFormat(desc.format)
            one.dims = self.trt.Dims(desc.dims)
        return made

    def _dynamic(self, descs):
        made = [self.trt.DynamicPluginTensorDesc() for _ in descs]
        for one, plain, desc in zip(made, self._descs(descs), descs, strict=True):
            one.desc, one.max = plain, self.trt.Dims(desc.max)
        return made


def _struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_int, _pointer = ctypes.c_int32, ctypes.c_void_p
_Dims = _struct(rank=_int, sizes=ctypes.c_int64 * 8)
_Desc = _struct(dims=_Dims, type=_int, format=_int, scale=ctypes.c_float)
_Dynamic = _struct(desc=_Desc, min=_Dims, max=_Dims, opt=_Dims)
_Field = _struct(name=ctypes.c_char_p, data=_pointer, type=_int, length=_int)
_Collection = _struct(count=_int, fields=ctypes.POINTER(_Field))


def _array(kind, items):
    return (kind * len(items))(*items)


def _dims(shape):
    return _Dims(len(shape), tuple(shape))


def _desc(desc):
    return _Desc(_dims(desc.dims), desc.type, desc.format)


def _dynamic(descs):
    return _array(_Dynamic, [_Dynamic(_desc(one), max=_dims(one.max)) for one in descs])


def _require(succeeded, step):
    if not succeeded:
        raise BoxforgeError(f"{step} failed")


def open_driver(path):
    driver = ctypes.CDLL(str(path))
    driver.creator_key.restype = driver.plugin_key.restype = ctypes.c_char_p
    driver.advertised.restype = driver.serialised.restype = ctypes.POINTER(_Collection)
    driver.create.restype = driver.copy.restype = driver.attach.restype = _pointer
    driver.timing_cache_id.restype = ctypes.c_char_p
    driver.workspace_size.restype = ctypes.c_size_t
    driver.getCreators.restype = ctypes.POINTER(_pointer)
    return driver


class FromCpp:
    """The same, through tests/native/python_plugin_driver.cpp. The GIL is released."""

    def __init__(self, driver, address):
        self.driver, self.creator = driver, _pointer(address)

    @classmethod
    def of_python_creator(cls, driver, creator):
        # pybind11 keeps the address of the C++ object right after Python's own header.
        return cls(driver, _pointer.from_address(id(creator) + object.__basicsize__).value)

    @classmethod
    def of_cpp_adapter(cls, driver, name):
        count = _int()
        addresses = driver.getCreators(ctypes.byref(count))[: count.value]
        return next(one for one in (cls(driver, at) for at in addresses) if one.key()[0] == name)

    def key(self, plugin=None):
        ask = self.driver.plugin_key if plugin else self.driver.creator_key
        return tuple(ask(plugin or self.creator, part).decode() for part in range(3))

    def advertised(self):
        fields = self._fields(self.driver.advertised(self.creator))
        assert not any(one.data for one in fields)
        return [(one.name.decode(), one.type, one.length) for one in fields]

    def create(self, arrays, phase=BUILD):
        """The data is unaligned, as in an engine file, and overwritten afterwards."""
        buffers = [np.frombuffer(b"\0" + one.tobytes(), np.uint8).copy() for one in arrays.values()]
        fields = [
            _Field(name.encode(), buffer.ctypes.data + 1, FIELD_TYPES[array.dtype], array.size)
            for (name, array), buffer in zip(arrays.items(), buffers, strict=True)
        ]
        collection = _Collection(len(fields), _array(_Field, fields))
        plugin = self.driver.create(self.creator, ctypes.byref(collection), phase)
        for buffer in buffers:
            buffer.fill(255)
        return self._plugin(plugin)

    def copy(self, plugin):
        return self._plugin(self.driver.copy(plugin))

    def attach(self, plugin):
        return self._plugin(self.driver.attach(plugin))

    def destroy(self, plugin):
        self.driver.destroy(plugin)

    def serialised(self, plugin):
        arrays = {}
        for one in self._fields(self.driver.serialised(plugin)):
            dtype = _FIELD_DTYPES[one.type]
            data = ctypes.string_at(one.data, one.length * dtype.itemsize)
            arrays[one.name.decode()] = np.frombuffer(data, dtype)
        return arrays

    def timing_cache_id(self, plugin):
        return self.driver.timing_cache_id(plugin)

    def output_types(self, plugin, types):
        count = self.driver.output_count(plugin)
        both = _array(_int, [*types, *[-1] * count])
        _require(not self.driver.output_types(plugin, both, len(types), count), "the types")
        return both[len(types) :]

    def output_shapes(self, plugin, shapes):
        count = self.driver.output_count(plugin)
        both = _array(_Dims, list(map(_dims, [*shapes, *[()] * count])))
        _require(not self.driver.output_shapes(plugin, both, len(shapes), count), "the shapes")
        return [tuple(one.sizes[: one.rank]) for one in both[len(shapes) :]]

    def supports(self, plugin, position, inputs, outputs):
        tensors = _dynamic(inputs + outputs)
        return bool(self.driver.supports(plugin, position, tensors, len(inputs), len(outputs)))

    def configure(self, plugin, inputs, outputs):
        arguments = plugin, _dynamic(inputs + outputs), len(inputs), len(outputs)
        _require(not self.driver.configure(*arguments), "configurePlugin")
        return self.driver.workspace_size(*arguments)

    def change_shapes(self, plugin, inputs, outputs):
        descs = _array(_Desc, list(map(_desc, inputs + outputs)))
        status = self.driver.change_shapes(plugin, descs, len(inputs), len(outputs))
        _require(not status, "onShapeChange")

    def enqueue(self, plugin, inputs, outputs, addresses, workspace, stream=0):
        descs = _array(_Desc, list(map(_desc, inputs + outputs)))
        memory = _array(_pointer, addresses), _pointer(workspace), _pointer(stream)
        _require(not self.driver.enqueue(plugin, descs, len(inputs), *memory), "enqueue")

    def _plugin(self, address):
        _require(address, "making a plugin")
        return _pointer(address)

    def _fields(self, collection):
        return collection.contents.fields[: collection.contents.count]
