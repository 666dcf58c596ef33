"""Reading ONNX files and running them in onnxruntime, with errors that name the cause."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from boxforge.errors import InputError, first_line

_DEFAULT_SIDE = 640
_LOOKALIKES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint: export it to ONNX first",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
    b"ftrt": "a TensorRT engine, not an ONNX model",
}


def read_model(path: Path) -> onnx.ModelProto:
    model = _parse(path)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot read the external data of {path}: {first_line(error)}") from None
    return model


def model_files(path: Path) -> Iterator[Path]:
    """The model's file, then those of its external data."""
    yield path
    graph = _parse(path).graph
    constants = (attribute.t for node in graph.node for attribute in node.attribute)
    for tensor in (*graph.initializer, *constants):
        yield from (
            path.parent / one.value for one in tensor.external_data if one.key == "location"
        )


def _parse(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    for start, explanation in _LOOKALIKES.items():
        if content.startswith(start):
            raise InputError(f"{path} is {explanation}")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)
    except DecodeError:
        model.Clear()
    if not model.graph.node or not model.opset_import:
        raise InputError(f"{path} is truncated or is not an ONNX model")
    return model


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give; old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [one for one in model.graph.input if one.name not in weights]


def declared_shape(info: onnx.ValueInfoProto) -> list[int | str | None]:
    dims = info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in dims]


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy that also returns these tensors."""
    exposed = copy_of(model)
    present = {output.name for output in model.graph.output}
    for name in dict.fromkeys(names):
        if name not in present:
            exposed.graph.output.add(name=name)
    return exposed


def open_session(
    model: onnx.ModelProto, optimise: bool = True, fuse_quantisers: bool = True
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Several sessions take turns, and an idle one should not keep a core busy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not fuse_quantisers:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        content = model.SerializeToString()
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base.
        raise InputError(f"onnxruntime cannot load the model: {first_line(error)}") from None


def run_session(session: Any, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    try:
        values = session.run(None, feeds)
    except Exception as error:
        raise InputError(f"onnxruntime cannot run the model: {first_line(error)}") from None
    return dict(zip((output.name for output in session.get_outputs()), values, strict=True))


def run_on(session: Any, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Feeds it those of `tensors` that it takes."""
    return run_session(session, {one.name: tensors[one.name] for one in session.get_inputs()})


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def metadata_literal(model: onnx.ModelProto, key: str) -> Any:
    """A metadata entry written as a Python or JSON literal, or None."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(metadata(model).get(key, "None"))
    return None


def class_names(model: onnx.ModelProto) -> dict[int, str]:
    names = metadata_literal(model, "names")
    pairs = enumerate(names) if isinstance(names, list) else []
    if isinstance(names, dict):
        pairs = [(int(key), name) for key, name in names.items() if str(key).isdecimal()]
    return {index: str(name) for index, name in pairs}


def element_type(info: onnx.ValueInfoProto) -> np.dtype:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    except KeyError:
        raise InputError(f"input {info.name} is not a tensor") from None


@dataclass(frozen=True)
class ImageInput:
    """A detector's image. Its sizes are listed as batch, channels, height, width in any layout."""

    name: str
    declared: tuple[int | str | None, ...]
    #: The shape that is checked and built: a dynamic batch is 1, a dynamic size the export's.
    shape: tuple[int, int, int, int]
    channels_last: bool = False
    dtype: str = "float32"

    @property
    def size_axes(self) -> tuple[int, int]:
        return (1, 2) if self.channels_last else (2, 3)

    def is_dynamic(self, axis: int) -> bool:
        return not isinstance(self.declared[axis], int)

    def tensor(self, images: np.ndarray) -> np.ndarray:
        """Preprocessed images [batch, channels, height, width] as the model takes them."""
        laid_out = images.transpose(0, 2, 3, 1) if self.channels_last else images
        return np.ascontiguousarray(laid_out, self.dtype)

    @classmethod
    def find(cls, model: onnx.ModelProto) -> ImageInput | None:
        with contextlib.suppress(InputError):
            return cls.of(model)
        return None

    @classmethod
    def of(cls, model: onnx.ModelProto) -> ImageInput:
        inputs = fed_inputs(model)
        images = [one for one in inputs if len(declared_shape(one)) == 4] or inputs
        if len(images) != 1:
            names = ", ".join(one.name for one in images)
            raise InputError(f"the model has {len(images)} inputs ({names}), not one image")
        info, declared = images[0], declared_shape(images[0])
        channels_last = len(declared) == 4 and declared[1] not in (1, 3) and declared[3] in (1, 3)
        if channels_last:
            declared = [declared[axis] for axis in (0, 3, 1, 2)]
        if len(declared) != 4 or (isinstance(declared[1], int) and declared[1] not in (1, 3)):
            raise InputError(
                f"input {info.name} has shape {declared}, not [batch, 1 or 3, height, width]"
            )
        if (dtype := element_type(info).name) not in ("float32", "float16", "uint8"):
            raise InputError(f"input {info.name} is {dtype}, not float32, float16 or uint8")
        size = metadata_literal(model, "imgsz")
        is_size = isinstance(size, list) and len(size) == 2
        if not (is_size and all(isinstance(side, int) and 0 < side <= 8192 for side in size)):
            size = [_DEFAULT_SIDE, _DEFAULT_SIDE]
        batch, channels, height, width = (
            dim if isinstance(dim, int) else usual
            for dim, usual in zip(declared, [1, 3, *size], strict=True)
        )
        shape = batch, channels, height, width
        return cls(info.name, tuple(declared), shape, channels_last, dtype)


def sample_feeds(
    model: onnx.ModelProto, image: ImageInput | None, shape: Sequence[int] | None = None
) -> dict[str, np.ndarray]:
    """Black images of `shape`, and ones for any other input, which suits a scale factor."""
    batch, _, *size = shape = shape or (image.shape if image else (1, 1, 1, 1))
    feeds = {}
    for info in fed_inputs(model):
        if image and info.name == image.name:
            feeds[info.name] = image.tensor(np.zeros(shape, np.float32))
            continue
        dims = [
            dim if isinstance(dim, int) else 1 if axis else batch
            for axis, dim in enumerate(declared_shape(info))
        ]
        # Only its name tells Paddle's im_shape from its scale_factor.
        is_size = dims[-1:] == [2] and any(word in info.name for word in ("shape", "size"))
        feeds[info.name] = np.full(dims, size if is_size else 1, element_type(info))
    return feeds
