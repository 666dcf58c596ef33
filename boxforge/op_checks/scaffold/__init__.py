"""A working op to start from."""

from __future__ import annotations

import re
import string
import unicodedata
from pathlib import Path

from boxforge.errors import InputError
from boxforge.files.scratch import sweep
from boxforge.files.writing import StrPath, check_output, staged
from boxforge.ops.declaring import is_name_taken

FILES = ("kernel.cu", "op.py")
_TEMPLATES = Path(__file__).with_name("templates")
#: The op's struct would hide these from the kernel file.
_KERNEL_TYPES = (
    *("Attributes", "Call", "Elements", "Kernel", "Lifetime", "Plan", "TensorShape", "Tiling"),
)


def new_op(folder: StrPath, *, force: bool = False) -> str:
    """Writes op.py and kernel.cu into a new or empty folder, and returns the op's name.

    With `force`, any folder will do, and those two files are replaced.
    """
    target = Path(folder).resolve()
    check_output(target, is_folder=True)
    sweep(target)
    if not force and target.exists() and any(target.iterdir()):
        raise InputError(f"{folder} is not empty: choose another name, or give --force")
    name = op_name(target.name)
    with staged(target, FILES) as staging:
        for file in FILES:
            template = string.Template((_TEMPLATES / f"{file}.template").read_text("utf-8"))
            (staging / file).write_text(template.substitute(name=name), "utf-8")
    return name


def op_name(text: str) -> str:
    """In CamelCase, which no C++ keyword is. One that cannot be used gets Custom in front."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    words = re.findall(r"[A-Za-z0-9]+", plain)
    if not words:
        raise InputError(f"cannot name an op after {text!r}: use Latin letters, as in my-op")
    name = "".join(w.capitalize() if w.isupper() else w[0].upper() + w[1:] for w in words)
    may_be_macro = name.isupper()
    if name[0].isdigit() or may_be_macro or name in _KERNEL_TYPES or is_name_taken(name):
        return f"Custom{name}"
    return name
