"""Problems of TensorRT, its headers, pycuda and boxforge's own install."""

from __future__ import annotations

import re
from collections.abc import Iterator

from boxforge.doctor.facts import Machine, Part, numbers
from boxforge.doctor.judging.hardware import has_usable_gpu
from boxforge.doctor.judging.problem import ERROR, NOTE, Problem, error_if, install_extra
from boxforge.native.toolchain import OLDEST_TENSORRT

_FROM_JETPACK = "run `sudo apt install nvidia-jetpack`"
_OPEN_VENV = "make the venv with `/usr/bin/python3 -m venv --system-site-packages`"


def _tensorrt_absent(machine: Machine) -> Iterator[Problem]:
    if not machine.tensorrt.is_absent:
        return
    if folder := machine.system_tensorrt:
        made_for = re.search(r"python(3\.\d+)", folder)
        if made_for and numbers(made_for[1]) != numbers(machine.python):
            text = f"{folder} is for Python {made_for[1]}, and this is {machine.python}"
        else:
            hider = "this environment hides" if machine.is_isolated else "this Python does not see"
            text = f"{hider} the system's tensorrt, in {folder}"
        yield Problem("tensorrt-hidden", error_if(machine.jetson), text, _OPEN_VENV)
    elif has_usable_gpu(machine):
        text = "there is a GPU, but no tensorrt package to build engines for it"
        fix = _FROM_JETPACK if machine.jetson else install_extra("tensorrt")
        if not machine.jetson and numbers(machine.driver.cuda)[0] == 12:
            fix = "run `pip install tensorrt-cu12`, which suits this driver"
        yield Problem("tensorrt-absent", NOTE, text, fix)


def _wheels(machine: Machine) -> Iterator[Problem]:
    """NVIDIA's wheels name their CUDA: tensorrt-cu12-libs, tensorrt-rtx-cu13."""
    supported = numbers(machine.driver.cuda)[0] if machine.gpu else None
    for family in ("tensorrt", "tensorrt-rtx"):
        named = (re.match(rf"{family}-cu(\d+)", name) for name in machine.tensorrt_wheels)
        wheels = {found.string: int(found[1]) for found in named if found}
        majors = sorted(set(wheels.values()))
        remove = f"run `pip uninstall {family} {' '.join(wheels)}`"
        if wheels and machine.jetson and numbers(machine.jetson.l4t) < (38, 0):
            text = f"pip's {family} wheels are not made for this JetPack, which has its own"
            yield Problem("wheels-on-jetson", ERROR, text, f"{remove}, then {_OPEN_VENV}")
        elif len(majors) > 1:
            text = f"{family} wheels for CUDA {majors[0]} and {majors[-1]} overwrite each other"
            kept = min(supported or majors[-1], majors[-1])
            fix = f"{remove}, then `pip install {family}-cu{kept}`"
            yield Problem("wheels-mixed", ERROR, text, fix)
        elif majors and supported and majors[0] > supported:
            yield Problem(
                "wheels-cuda",
                error_if(family == "tensorrt"),  # TensorRT-RTX builds without the GPU.
                f"the {family} wheels are for CUDA {majors[0]}, but the driver supports "
                f"{machine.driver.cuda}",
                f"update the driver, or {remove} and then `pip install {family}-cu{supported}`",
            )


def _tensorrt(machine: Machine) -> Iterator[Problem]:
    package, library = machine.tensorrt, machine.tensorrt_library
    if package.error:
        fix = "reinstall it, and check that LD_LIBRARY_PATH names no other TensorRT"
        if machine.jetson:
            fix = f"{_FROM_JETPACK}; a container also needs `--runtime nvidia`"
        yield from _broken("tensorrt", package, machine, fix)
    elif package.works and numbers(package.version) < OLDEST_TENSORRT:
        text = f"TensorRT {package.version} is older than 10.3"
        fix = "run `pip install --upgrade 'tensorrt>=10.3'`"
        yield Problem(
            "tensorrt-old", ERROR, text, "flash JetPack 6.1 or newer" if machine.jetson else fix
        )
    elif package.works and library.works and numbers(library.version) != numbers(package.version):
        yield Problem(
            "tensorrt-library",
            ERROR,
            f"the tensorrt package is {package.version}, but it loads {library.path}, which is "
            f"{library.version}",
            "take that folder out of LD_LIBRARY_PATH, or install both from one release",
        )


def _headers(machine: Machine) -> Iterator[Problem]:
    headers, runtime = machine.headers, machine.tensorrt
    release = "TensorRT {}.{}".format(*numbers(runtime.version))
    if numbers(runtime.version) < OLDEST_TENSORRT:
        release = "TensorRT 10.3 or newer"
    fix = f"point TENSORRT_ROOT at {release}, or unset it and install its libnvinfer-headers-dev"
    ours, theirs = numbers(headers.version), numbers(runtime.version)
    where = f"the headers in {headers.path} are {headers.version}"
    if headers.error:
        yield Problem("headers-broken", ERROR, headers.error, fix)
    elif headers.is_absent:
        if runtime.works and has_usable_gpu(machine):
            text = "there are no headers for the C++ plugin, which trtexec and servers need"
            yield Problem("headers-absent", NOTE, text, _FROM_JETPACK if machine.jetson else fix)
    elif ours < OLDEST_TENSORRT:
        yield Problem("headers-old", ERROR, f"{where}; the plugin needs 10.3 or newer", fix)
    elif runtime.works and ours != theirs:
        # A runtime keeps the interfaces of the earlier releases of its own major version.
        severity = error_if(ours[0] != theirs[0] or ours > theirs)
        text = f"{where}, but the runtime is {runtime.version}"
        yield Problem("headers-mismatch", severity, text, fix)


def _others(machine: Machine) -> Iterator[Problem]:
    yield from _broken("tensorrt_rtx", machine.rtx, machine, "reinstall tensorrt-rtx with pip")
    build = "run `pip install {}pycuda`, with nvcc on PATH"
    rebuild = build.format("--force-reinstall --no-deps --no-cache-dir ")
    yield from _broken("pycuda", machine.pycuda, machine, rebuild)
    if machine.pycuda.is_absent and machine.tensorrt.works and has_usable_gpu(machine):
        text = "without pycuda, `boxforge.load` cannot run an engine"
        yield Problem("pycuda-absent", NOTE, text, build.format(""))

    reinstall = "reinstall boxforge with pip, which needs a C++17 compiler"
    if error := machine.cpu_library.error:
        fix = "unset BOXFORGE_SIMD" if "BOXFORGE_SIMD" in error else reinstall
        yield Problem("cpu-library-broken", ERROR, f"the CPU library fails: {error}", fix)
    if error := machine.plan.error:
        text = f"`convert` cannot choose an engine: {error}"
        yield Problem("plan-broken", ERROR, text, f"fix any other error first, or {reinstall}")


def _broken(name: str, package: Part, machine: Machine, fix: str) -> Iterator[Problem]:
    if not package.error:
        return
    text, kind = f"{name} does not import: {package.error}", name.replace("_", "-")
    if "libcuda.so" in package.error and not machine.driver.path:
        yield Problem(f"{kind}-needs-driver", NOTE, text, "use it on a machine with a driver")
    else:
        yield Problem(f"{kind}-broken", ERROR, text, fix)


CHECKS = (_tensorrt_absent, _wheels, _tensorrt, _headers, _others)
