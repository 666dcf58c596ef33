"""Which GPU architectures an nvcc compiles for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from boxforge.errors import MissingCapabilityError
from boxforge.native.cache import run_tool

#: The first CUDA whose nvcc knows each architecture. plugins/cmake/nvcc.cmake has the same list.
FIRST_CUDA = {
    75: "10.0",
    80: "11.0",
    86: "11.1",
    87: "11.4",
    89: "11.8",
    90: "11.8",
    100: "12.8",
    103: "12.9",
    110: "13.0",
    120: "12.8",
    121: "12.9",
}


def known_architectures(nvcc: Path) -> list[int]:
    listing = run_tool(nvcc, "--list-gpu-code")
    return sorted({int(number) for number in re.findall(r"sm_(\d+)", listing)})


def check_architectures(nvcc: Path, architectures: Iterable[int]) -> None:
    """Raises MissingCapabilityError for one that this nvcc lacks, and says which CUDA has it."""
    known = known_architectures(nvcc)
    for architecture in map(int, architectures):
        if architecture in known:
            continue
        has = f"{nvcc} compiles only for {', '.join(map(str, known))}"
        if architecture in FIRST_CUDA:
            raise MissingCapabilityError(
                f"sm_{architecture} needs CUDA {FIRST_CUDA[architecture]} or newer, and {has}: "
                "install that CUDA, and set CUDACXX to its nvcc"
            )
        raise MissingCapabilityError(
            f"{has}: if sm_{architecture} is what you mean, set CUDACXX to an nvcc that knows it"
        )
