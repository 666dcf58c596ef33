"""Describes this machine. It changes nothing, and loads no library of NVIDIA's itself."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from boxforge.doctor import system
from boxforge.doctor.children import ask, run
from boxforge.doctor.facts import Device, Driver, Machine, Part, Plan
from boxforge.errors import MissingCapabilityError, reason_of
from boxforge.native import toolchain

_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "CXX", "TENSORRT_ROOT"),
    *("LD_LIBRARY_PATH", "BOXFORGE_CACHE", "BOXFORGE_SIMD"),
)


def gather(seconds: float = 30) -> Machine:
    """The probes run side by side, and each may take `seconds`."""
    root = Path("/")
    with ThreadPoolExecutor(10) as pool:
        plan, tensorrt, rtx, pycuda, cpu_library = (
            pool.submit(ask, probe, seconds)
            for probe in ("plan", "tensorrt", "rtx", "pycuda", "cpu_library")
        )
        driver, nvcc = pool.submit(probe_driver, seconds), pool.submit(probe_nvcc, seconds)
        cmake = pool.submit(_program, toolchain.find_cmake, None, seconds)
        compiler = pool.submit(_program, _find_compiler, "CXX", seconds)
    package = tensorrt.result()
    library = package.pop("library", {})
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        is_isolated=system.is_isolated(),
        is_container=system.is_container(root),
        pci_gpus=system.count_pci_gpus(root),
        jetson=system.find_jetson(root),
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        driver=replace(driver.result(), version=system.driver_version(root)),
        nvcc=nvcc.result()[0],
        nvcc_architectures=nvcc.result()[1],
        tensorrt=Part(**package),
        tensorrt_library=Part(**library),
        system_tensorrt=system.system_tensorrt(root),
        tensorrt_wheels=system.tensorrt_wheels(),
        rtx=Part(**rtx.result()),
        headers=probe_headers(),
        cmake=cmake.result(),
        compiler=compiler.result(),
        pycuda=Part(**pycuda.result()),
        cpu_library=Part(**cpu_library.result()),
        cache=system.describe_cache(),
        plan=Plan(**plan.result()),
    )


def probe_driver(seconds: float) -> Driver:
    answer, unmasked = ask("driver", seconds), dict(os.environ)
    gpus = tuple(Device(**one) for one in answer.pop("gpus", ()))
    if unmasked.pop("CUDA_VISIBLE_DEVICES", None) is not None and "path" in answer and not gpus:
        answer["hidden_gpus"] = len(ask("driver", seconds, unmasked).get("gpus", ()))
    return Driver(**answer, gpus=gpus)


def probe_nvcc(seconds: float) -> tuple[Part, tuple[int, ...]]:
    """With the architectures that it compiles for."""
    nvcc = _program(toolchain.find_nvcc, "CUDACXX", seconds)
    if not nvcc.works:
        return nvcc, ()
    listed = run([nvcc.path, "--list-gpu-arch"], seconds).printed
    architectures = tuple(sorted({int(one) for one in re.findall(r"compute_(\d+)", listed)}))
    # Preprocessing an empty file finds missing headers and a host compiler that nvcc refuses.
    error = run([nvcc.path, "-E", "-x", "cu", os.devnull], seconds).error
    return replace(nvcc, error=error), architectures


def probe_headers() -> Part:
    try:
        headers = toolchain.find_any_tensorrt_headers()
    except MissingCapabilityError:
        root = os.environ.get("TENSORRT_ROOT")
        lack = (
            "holds no include/NvInferRuntime.h" if os.path.lexists(root or "") else "is not there"
        )
        return Part(error=f"TENSORRT_ROOT is {root}, which {lack}" if root else None)
    except (OSError, RuntimeError) as error:
        return Part(error=reason_of(error))
    return Part("{}.{}".format(*headers.version), str(headers.folder))


def _program(find: Callable[[], Path], variable: str | None, seconds: float) -> Part:
    """A program that `variable` names must be there. Any other may be absent."""
    try:
        path = find()
    except MissingCapabilityError as error:
        return Part(error=str(error) if variable and os.environ.get(variable) else None)
    except (OSError, ValueError) as error:
        return Part(error=reason_of(error))
    printed, failure = run([path, "--version"], seconds)
    found = re.search(r"(?:release|version|\)) (\d+\.\d+(?:\.\d+)?)", printed)
    if not found:
        return Part(path=str(path), error=failure or "it does not tell its version")
    return Part(found[1], str(path))


def _find_compiler() -> Path:
    named = shlex.split(os.environ.get("CXX", ""))
    # CXX may hold a launcher and options too: "ccache g++ -m64".
    programs = [word for word in named if not word.startswith("-")][-1:]
    for name in programs or ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return Path(found)
    raise MissingCapabilityError(f"CXX is {shlex.join(named)}, which is not a program")
