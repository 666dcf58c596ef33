"""Reading ONNX files and running them in onnxruntime, with errors that name the cause."""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from boxforge.errors import MALFORMED, InputError, first_line
from boxforge.onnx_files import external, structure, weights
from boxforge.onnx_files.parsing import parse
from boxforge.onnx_files.refusals import why_refused
from boxforge.onnx_files.tensors import check_sizes
from boxforge.ops.schema import USER_DOMAIN
from boxforge.preprocessing import DTYPES, LARGEST_SIDE
from boxforge.subgraphs import names_read

#: The metadata entry that says how a model was converted.
RECORD_KEY = "boxforge"
_DEFAULT_SIDE = 640
_PROVIDERS = ["CPUExecutionProvider"]


def read_model(path: Path) -> onnx.ModelProto:
    """Checked, and with its nodes in order. A large model's weights are held: see `weights`."""
    model = parse(path)
    try:
        structure.check_and_sort(model)
        check_sizes(model)
        model = external.with_data(model, path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    from boxforge.ops.user_nodes import adopted  # It needs this module.

    return adopted(model)


def model_files(path: Path) -> Iterator[Path]:
    """The model's file, then those of its external data."""
    yield path
    yield from external.data_files(parse(path), path)


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give; old exporters list the weights as inputs too."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [one for one in model.graph.input if one.name not in stored]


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
    """Where a user's op has no function, it is a stand-in that runs the op's reference."""
    defined = {(one.domain, one.name, one.overload) for one in model.functions}
    called = {(one.domain, one.op_type, one.overload) for one in model.graph.node}
    if any(key[0] == USER_DOMAIN for key in called - defined):
        from boxforge.runtime import StagedSession  # It needs this module.

        return StagedSession(model, optimise, fuse_quantisers)
    try:
        if weights.is_large(model.graph):
            return _load_large(model, _options(optimise, fuse_quantisers))
        return _load_session(model.SerializeToString(), optimise, fuse_quantisers)
    except Exception as error:  # onnxruntime's errors have no common base.
        reason = why_refused(model, error)
        raise InputError(f"onnxruntime cannot load the model: {reason}") from None


def _load_session(
    content: bytes, optimise: bool, fuse_quantisers: bool, threads: int = 0
) -> onnxruntime.InferenceSession:
    options = _options(optimise, fuse_quantisers, threads)
    return onnxruntime.InferenceSession(content, options, providers=_PROVIDERS)


def _load_large(model: onnx.ModelProto, options: Any) -> onnxruntime.InferenceSession:
    graph = model.graph
    # It drops a weight that nothing mentions, and then refuses to be given it.
    used = {name for node in graph.node for name in names_read(node)}
    used.update(one.name for one in (*graph.input, *graph.output))
    lent = {
        one.name: onnxruntime.OrtValue.ortvalue_from_numpy(weights.values_of(one))
        for one in weights.held_tensors(graph)
        if one.name in used
    }
    if lent:
        options.add_external_initializers(list(lent), list(lent.values()))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=_PROVIDERS)
    session.lent_weights = lent  # They must live as long as it does.
    return session


def _options(optimise: bool, fuse_quantisers: bool, threads: int = 0) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    # Several sessions take turns, and an idle one should not keep a core busy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not fuse_quantisers:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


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
        pairs = ((int(key), name) for key, name in names.items() if str(key).isdecimal())
    with contextlib.suppress(ValueError):  # Python converts no number of thousands of digits.
        return {index: str(name) for index, name in pairs}
    return {}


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
    def of(
        cls, model: onnx.ModelProto, size: Sequence[int] | None = None, layout: str | None = None
    ) -> ImageInput:
        """`size` and `layout` settle what the file leaves open, and must not contradict it.

        By default they are those that the model has recorded.
        """
        inputs = fed_inputs(model)
        images = [one for one in inputs if len(declared_shape(one)) == 4] or inputs
        if len(images) > 1:  # Beside a colour image, a depth map or a [1, C, 1, 1] is not one.
            images = list(filter(_is_in_colour, images)) or images
        if len(images) != 1:
            names = ", ".join(one.name for one in images)
            raise InputError(f"the model has {len(images)} inputs ({names}), not one image")
        info, recorded = images[0], _recorded_preprocessing(model)
        declared = declared_shape(info)
        channels_last = _is_channels_last(info, layout, recorded.get("layout"))
        if channels_last:
            declared = [declared[axis] for axis in (0, 3, 1, 2)]
        if (dtype := element_type(info).name) not in DTYPES:
            raise InputError(f"input {info.name} is {dtype}, not float32, float16 or uint8")
        sizes = size, _as_size(recorded.get("size")), exported_size(model), [_DEFAULT_SIDE] * 2
        batch, channels, height, width = (
            dim if isinstance(dim, int) else usual
            for dim, usual in zip(declared, [1, 3, *next(filter(None, sizes))], strict=True)
        )
        if size and tuple(size) != (height, width):
            raise InputError(
                f"the size cannot be {size[1]}x{size[0]} (width x height): the file fixes input "
                f"{info.name} as {declared_shape(info)}. Export the model at that size, or dynamic"
            )
        shape = batch, channels, height, width
        return cls(info.name, tuple(declared), shape, channels_last, dtype)


def exported_size(model: onnx.ModelProto) -> list[int] | None:
    return _as_size(metadata_literal(model, "imgsz"))


def _as_size(size: Any) -> list[int] | None:
    is_pair = isinstance(size, list) and len(size) == 2
    fits = is_pair and all(isinstance(side, int) and 0 < side <= LARGEST_SIDE for side in size)
    return size if fits else None


def _recorded_preprocessing(model: onnx.ModelProto) -> dict[str, Any]:
    with contextlib.suppress(*MALFORMED):  # `Record.of` names the damage.
        return dict(json.loads(metadata(model)[RECORD_KEY])["preprocessing"])
    return {}


def _is_channels_last(info: onnx.ValueInfoProto, layout: str | None, recorded: Any) -> bool:
    shape = declared_shape(info)
    channels = {"nchw": shape[1], "nhwc": shape[3]} if len(shape) == 4 else {}
    possible = [key for key, dim in channels.items() if dim in (1, 3) or not isinstance(dim, int)]
    if layout and channels and layout not in possible:
        raise InputError(
            f"the layout cannot be {layout}: input {info.name} has shape {shape}, which would "
            f"be {channels[layout]} channels"
        )
    evident = [key for key in possible if channels[key] in (1, 3)]
    for one in (layout, recorded, *evident, "nchw"):
        if one in possible:
            return one == "nhwc"
    raise InputError(
        f"input {info.name} has shape {shape}, not [batch, 1 or 3, height, width]"
        + ". If its channels come last, give --layout nhwc" * bool(possible)
    )


def _is_in_colour(info: onnx.ValueInfoProto) -> bool:
    sizes = declared_shape(info)[1:]
    return len(sizes) == 3 and 3 in (sizes[0], sizes[2]) and 1 not in sizes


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
        feeds[info.name] = np.full(dims, size if takes_size(info) else 1, element_type(info))
    return feeds


def takes_size(info: onnx.ValueInfoProto) -> bool:
    """Only its name tells Paddle's im_shape from its scale_factor."""
    return declared_shape(info)[-1:] == [2] and any(word in info.name for word in ("shape", "size"))
