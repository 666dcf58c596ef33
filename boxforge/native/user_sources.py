"""The C++ that joins users' kernels to their declarations. It stands without their files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from boxforge.errors import InputError
from boxforge.ops.cpp_schema import cpp_schema
from boxforge.ops.schema import Op

_INCLUDE = re.compile(r'\s*#\s*include\s*([<"])(.+?)[>"]')


def generated_sources(ops: Sequence[Op], with_paths: bool = True) -> dict[str, str]:
    """By file name. With paths, the compiler's messages point into the user's own files."""
    by_kernel: dict[Path, list[Op]] = {}
    for op in sorted(ops, key=lambda op: op.name):
        by_kernel.setdefault(Path(str(op.kernel)), []).append(op)
    units = {f"op_{own[0].name}": (kernel, own) for kernel, own in by_kernel.items()}
    sources = {f"{name}.cu": _unit(name, *unit, with_paths) for name, unit in units.items()}
    if sources:
        sources["all_ops.cu"] = _index(list(units))
    return sources


def write_sources(sources: Mapping[str, str], folder: Path) -> list[Path]:
    for name, text in sources.items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in sources]


def write_as_one_unit(files: Iterable[str], path: Path) -> Path:
    """Our own sources compile as one file, since their headers take most of the time."""
    path.write_text("".join(f'#include "{file}"\n' for file in files))
    return path


def included_files(kernel: Path) -> list[Path]:
    """The kernel's file, and the user's headers that it includes."""
    seen: list[Path] = []
    _inlined(kernel, seen, [], False)
    return seen


def _inlined(file: Path, seen: list[Path], headers: list[str], with_paths: bool) -> list[str]:
    """Its lines, with the user's own headers written out. The others go into `headers`."""
    seen.append(file)
    try:
        text = file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    name = json.dumps(str(file) if with_paths else file.name, ensure_ascii=False)
    lines, depth = [f"#line 1 {name}"], 0
    for number, line in enumerate(text.split("\n"), start=1):
        depth += bool(re.match(r"\s*#\s*if", line)) - bool(re.match(r"\s*#\s*endif", line))
        if not (include := _INCLUDE.match(line)):
            lines.append("" if re.match(r"\s*#\s*pragma\s+once", line) else line)
        elif include[1] == '"' and (own := (file.parent / include[2]).resolve()).is_file():
            lines += [] if own in seen else _inlined(own, seen, headers, with_paths)
            lines.append(f"#line {number + 1} {name}")
        else:
            # Included ahead of the namespace too, it adds nothing where it stands.
            header = include[0].partition("include")[2].strip()
            ahead = [f"#line {number} {name}", f"#include {header}"]
            headers += [f"#if __has_include({header})", *ahead, "#endif"] if depth else ahead
            lines.append(line)
    return lines


def _unit(name: str, kernel: Path, ops: Sequence[Op], with_paths: bool) -> str:
    """The user's code has a namespace of its own, so that names in two kernels cannot clash."""
    headers = ['#include "boxforge/kernel.cuh"']
    body = _inlined(kernel, [], headers, with_paths)
    lines = [*headers, f"namespace {name} {{", *body, "}", f'#line 1 "{name}, generated"']
    lines += ["namespace boxforge {", f"void add_{name}(std::vector<OpSchema>& schemas) {{"]
    for op in ops:
        lines += [
            f"schemas.push_back({cpp_schema(op)});",
            "schemas.back().make_kernel = [](const Attributes& given) -> std::unique_ptr<Kernel> {",
            f"  return boxforge::make_kernel<struct ::{name}::{op.name}>(given);",
            "};",
        ]
    return "\n".join([*lines, "}", "}", ""])


def _index(names: Sequence[str]) -> str:
    lines = ['#include "core/schema.hpp"', "namespace boxforge {"]
    lines += [f"void add_{name}(std::vector<OpSchema>& schemas);" for name in names]
    lines += ["void add_user_ops(std::vector<OpSchema>& schemas) {"]
    return "\n".join([*lines, *(f"  add_{name}(schemas);" for name in names), "}", "}", ""])
