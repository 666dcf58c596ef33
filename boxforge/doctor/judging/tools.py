"""Problems of what compiles the plugin: nvcc, CMake, the C++ compiler and the cache."""

from __future__ import annotations

from collections.abc import Iterator

from boxforge.doctor.facts import Machine, numbers
from boxforge.doctor.judging.hardware import has_usable_gpu
from boxforge.doctor.judging.problem import ERROR, NOTE, Problem, error_if, install_extra

_OLDEST_CMAKE = (3, 18)


def _nvcc(machine: Machine) -> Iterator[Problem]:
    nvcc, gpu, supported = machine.nvcc, machine.gpu, machine.driver.cuda
    known = machine.nvcc_architectures
    fix = f"install the CUDA {supported or '12.6 or newer'} toolkit and set CUDACXX to its nvcc"
    if machine.jetson:
        fix = "run `sudo apt install nvidia-jetpack`, and set CUDACXX to /usr/local/cuda/bin/nvcc"
    if nvcc.error:
        if nvcc.version:
            fix = "install a g++ that this CUDA supports, or reinstall the toolkit with its headers"
        yield Problem("nvcc-broken", ERROR, f"nvcc does not work: {nvcc.error}", fix)
    if not gpu or not has_usable_gpu(machine):
        return
    if nvcc.is_absent:
        if numbers(supported)[0] >= 13 and not machine.jetson:
            fix = install_extra("nvcc")
        yield Problem("nvcc-absent", NOTE, "without nvcc, an engine cannot hold the plugin", fix)
    # A newer minor version is fine: the kernels are compiled for this very GPU, and need no PTX.
    elif supported and numbers(nvcc.version)[0] > numbers(supported)[0]:
        text = f"nvcc is CUDA {nvcc.version}, but the driver supports only {supported}"
        yield Problem(
            "nvcc-new", ERROR, text, fix if machine.jetson else f"update the driver, or {fix}"
        )
    elif nvcc.works and known and gpu.architecture not in known:
        text = f"nvcc {nvcc.version} cannot compile for the {gpu.name}, sm_{gpu.architecture}"
        yield Problem("nvcc-old", ERROR, text, fix)


def _builders(machine: Machine) -> Iterator[Problem]:
    cmake, compiler = machine.cmake, machine.compiler
    needs_cmake = machine.headers.works and machine.nvcc.works
    fix = "run `pip install --upgrade cmake`"
    if cmake.error:
        yield Problem("cmake-broken", ERROR, f"cmake does not work: {cmake.error}", fix)
    elif cmake.works and numbers(cmake.version) < _OLDEST_CMAKE:
        text = f"CMake {cmake.version} is older than the 3.18 that the C++ plugin needs"
        yield Problem("cmake-old", error_if(needs_cmake), text, fix)
    elif cmake.is_absent and needs_cmake:
        yield Problem("cmake-absent", NOTE, "the C++ plugin needs CMake", fix)

    if compiler.error:
        text = f"the C++ compiler does not work: {compiler.error}"
        yield Problem(
            "compiler-broken", ERROR, text, "install g++, and unset CXX or set it to that"
        )
    elif compiler.is_absent and (has_usable_gpu(machine) or not machine.nvcc.is_absent):
        yield Problem("compiler-absent", NOTE, "nvcc needs a C++17 compiler", "install g++")


def _cache(machine: Machine) -> Iterator[Problem]:
    if not machine.cache.is_writable:
        yield Problem(
            "cache-unwritable",
            error_if(machine.plan.adapter),
            f"the plugin cannot be compiled into {machine.cache.folder or 'a home folder'}",
            "set BOXFORGE_CACHE to a folder that you can write",
        )


CHECKS = (_nvcc, _builders, _cache)
