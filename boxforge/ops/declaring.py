"""Checks a user's declaration, so that a slip is named before anything is compiled."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from boxforge.errors import InputError
from boxforge.ops.schema import (
    LARGEST_SIZE,
    MAX_RANK,
    Attribute,
    ByChoice,
    Multiple,
    Op,
    Symbol,
    Tensor,
    leaves,
)

_KINDS = ("int", "float", "ints", "floats", "choice")
_DTYPES = ("float", "float32", "float16", "int32", "int8")
#: TensorRT's parser has importers by these names, which ONNX does not list.
_PARSERS_OWN = (
    *("ImageScaler", "ParametricSoftplus", "ScaledTanh"),
    *("FallbackPluginImporter", "LocalFunctionImporter"),
)


def check_declaration(op: Op) -> None:
    if problem := next(_problems(op), None):
        raise InputError(f"the declaration of {op.name} is wrong: {problem}")


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name))


def is_name_taken(name: str) -> bool:
    import onnx.defs

    return name.startswith(("Boxforge", "TRT_")) or name in _PARSERS_OWN or onnx.defs.has(name)


def _problems(op: Op) -> Iterator[str]:
    if not _is_name(op.name):
        yield "its name must be letters, digits and _, as it also names the kernel's struct"
    if "__variant_" in str(op.name):
        yield "its name must not hold __variant_, which marks an op's functions in a file"
    if is_name_taken(op.name):
        yield "its name is taken, and TensorRT's parser would never look for the plugin"
    if not isinstance(op.version, int) or op.version < 1:
        yield "version must be a positive integer"
    for field, kind in (("attributes", Attribute), ("inputs", Tensor), ("outputs", Tensor)):
        items = getattr(op, field)
        is_list = isinstance(items, (tuple, list))
        if not (is_list and all(isinstance(item, kind) for item in items)):
            yield f"{field} must be a list of {kind.__name__}"
        for item in items:
            if not _is_name(item.name):
                yield f"{item.name!r} is not a plain name"
    if not (op.inputs and op.outputs and callable(op.reference)):
        yield "it needs an input, an output and a reference function"
    tensors = [*op.inputs, *op.outputs]
    names = Counter[object](attribute.name for attribute in op.attributes)
    names.update((tensor.name, tensor.when) for tensor in tensors)
    yield from (f"{name} is declared twice" for name, count in names.items() if count > 1)
    for attribute in op.attributes:
        yield from (f"attribute {attribute.name} {problem}" for problem in _of_attribute(attribute))
    for tensor in tensors:
        yield from (f"{tensor.name} {problem}" for problem in _of_tensor(tensor, op))


def _of_attribute(attribute: Attribute) -> Iterator[str]:
    if attribute.kind not in _KINDS:
        yield f"must be of kind {', '.join(_KINDS)}"
    if attribute.name in ("plugin_version", "plugin_namespace"):
        yield "has a name that TensorRT keeps for itself"
    are_plain = all(
        re.fullmatch(r"[\w.+-]+", str(choice), re.ASCII) for choice in attribute.choices
    )
    if (attribute.kind == "choice") != bool(attribute.choices) or not are_plain:
        yield 'needs both the kind "choice" and choices that are plain words, or neither'
    if not -math.inf < attribute.low <= attribute.high < math.inf:
        yield "needs a finite range: give both low and high, or neither"
    if attribute.kind in ("int", "ints") and not (
        attribute.low >= -LARGEST_SIZE - 1 and attribute.high <= LARGEST_SIZE
    ):
        yield "must fit 32 bits, since TensorRT cuts it to that"
    if attribute.default is not None:
        try:
            attribute.check(attribute.default)
        except InputError as error:
            yield f"has a bad default: {error}"


def _of_tensor(tensor: Tensor, op: Op) -> Iterator[str]:
    kinds = {attribute.name: attribute.kind for attribute in op.attributes}
    choices = {attribute.name: attribute.choices for attribute in op.attributes}
    if tensor.dtype not in _DTYPES:
        yield f"must have one of the types {', '.join(_DTYPES)}"
    if not isinstance(tensor.dims, (tuple, list)) or len(tensor.dims) > MAX_RANK:
        yield f"needs a list of at most {MAX_RANK} sizes"
    if ... in tensor.dims[1:]:
        yield "may have ... only as its first size"
    if ... in tensor.dims and not any(... in tensor.dims for tensor in op.inputs):
        yield "has ..., which no input has"
    if tensor.dtype == "float" and not any(tensor.dtype == "float" for tensor in op.inputs):
        yield 'is a "float", and no input is: say "float32" or "float16"'
    if tensor.each and kinds.get(tensor.each) not in ("ints", "floats"):
        yield f"repeats for {tensor.each}, which is no list attribute"
    if tensor.when and tensor.when[1] not in choices.get(tensor.when[0], ()):
        yield f"depends on {tensor.when}, which is no attribute and choice"
    bound = {dim.name for tensor in op.inputs for dim in tensor.dims if isinstance(dim, Symbol)}
    for leaf in (leaf for dim in tensor.dims if dim is not ... for leaf in leaves(dim)):
        if isinstance(leaf, Symbol):
            if leaf.name not in bound or not _is_name(leaf.name):
                yield f"uses the size {leaf.name}, which no input has on its own"
            if not 0 <= leaf.low <= leaf.high <= LARGEST_SIZE:
                yield f"gives {leaf.name} an empty range, or one beyond 32 bits"
        elif isinstance(leaf, Multiple):
            if kinds.get(leaf.attribute) != "int":
                yield f"takes a size from {leaf.attribute}, which is no int attribute"
        elif isinstance(leaf, ByChoice):
            if leaf.attribute not in choices or len(choices[leaf.attribute]) != len(leaf.sizes):
                yield f"needs one size for each choice of {leaf.attribute}"
        elif not isinstance(leaf, int) or abs(leaf) > LARGEST_SIZE:
            yield f'has the size {leaf!r}: use an integer, or a Symbol such as Symbol("N")'
