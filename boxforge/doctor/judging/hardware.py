"""Problems of the board, the driver and the GPU."""

from __future__ import annotations

from collections.abc import Iterator

from boxforge.doctor.facts import Machine, numbers
from boxforge.doctor.judging.problem import ERROR, NOTE, Problem, error_if

OLDEST_ARCHITECTURE = 75
_OLDEST_L4T = (36, 4)
_DRIVER_FIXES = {
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        "libcuda and the kernel module are of two versions: reboot after a driver update, and "
        "take any cuda/compat folder out of LD_LIBRARY_PATH"
    ),
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": (
        "this GPU cannot use CUDA's forward compatibility: remove the cuda-compat package, and "
        "update the driver"
    ),
    "CUDA_ERROR_SYSTEM_NOT_READY": "start nvidia-fabricmanager, of the driver's version",
}


def _jetpack(machine: Machine) -> Iterator[Problem]:
    if (board := machine.jetson) and board.l4t and numbers(board.l4t) < _OLDEST_L4T:
        yield Problem(
            "jetpack-old",
            ERROR,
            f"L4T {board.l4t} is older than JetPack 6.1, the first with TensorRT 10.3",
            "flash JetPack 6.1 or newer, which needs an Orin or a Thor",
        )


def _driver(machine: Machine) -> Iterator[Problem]:
    driver = machine.driver
    if machine.gpu:
        return
    if driver.hidden_gpus:
        mask = machine.environment.get("CUDA_VISIBLE_DEVICES", "")
        yield Problem(
            "gpu-hidden",
            NOTE,
            f"CUDA_VISIBLE_DEVICES is {mask!r}, which hides every GPU of {driver.hidden_gpus}",
            "unset CUDA_VISIBLE_DEVICES, or set it to 0",
        )
    elif driver.error == "CUDA_ERROR_STUB_LIBRARY":
        yield Problem(
            "driver-stub",
            error_if(driver.version or machine.jetson),
            f"{driver.path} is the toolkit's stub for linking, not a driver",
            "to use a GPU, take the stubs folder out of LD_LIBRARY_PATH and ld.so.conf",
        )
    elif driver.error and (driver.error != "CUDA_ERROR_NO_DEVICE" or machine.jetson):
        usual = "see what `nvidia-smi` and `dmesg` say, then reboot or reinstall the driver"
        if machine.jetson:
            usual = _gpu_access(machine)
        fix = _DRIVER_FIXES.get(driver.error, usual)
        yield Problem("driver-broken", ERROR, f"the driver fails: {driver.error}", fix)
    elif machine.is_container:
        lack = "the driver sees no GPU" if driver.path else "there is no NVIDIA driver"
        yield Problem("container-no-gpu", NOTE, f"in this container {lack}", _gpu_access(machine))
    elif machine.pci_gpus or machine.jetson:
        package = "nvidia-l4t-cuda" if machine.jetson else "NVIDIA's driver"
        text = "this machine has an NVIDIA GPU, but no driver serves it"
        yield Problem("driver-absent", NOTE, text, f"install {package}, and reboot")


def _gpu_access(machine: Machine) -> str:
    if not machine.is_container:
        return "run `sudo usermod -aG video,render $USER`, and log in again"
    flag = "--runtime nvidia" if machine.jetson else "--gpus all"
    return (
        f"to use the host's GPU, install the NVIDIA Container Toolkit there and run with `{flag}`"
    )


def _architecture(machine: Machine) -> Iterator[Problem]:
    if not (gpu := machine.gpu) or gpu.architecture >= OLDEST_ARCHITECTURE:
        return
    architectures = [one.architecture for one in machine.driver.gpus]
    fix = "convert for another machine with --target, and build the engine there"
    if max(architectures) >= OLDEST_ARCHITECTURE:
        newest = machine.driver.gpus[architectures.index(max(architectures))]
        fix = f"choose the {newest.name} with CUDA_VISIBLE_DEVICES"
    yield Problem(
        "gpu-old",
        error_if(not machine.tensorrt.is_absent),
        f"the {gpu.name} is sm_{gpu.architecture}; the plugin needs at least sm_75",
        fix,
    )


def has_usable_gpu(machine: Machine) -> bool:
    return machine.gpu is not None and machine.gpu.architecture >= OLDEST_ARCHITECTURE


CHECKS = (_jetpack, _driver, _architecture)
