"""Facts that can be read from files. `root` is the root of the file system."""

from __future__ import annotations

import os
import re
import site
import sys
from pathlib import Path

from boxforge.doctor.facts import Cache, Jetson
from boxforge.native.cache import cache_folder

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def find_jetson(root: Path) -> Jetson | None:
    release = re.search(
        r"R(\d+) \(release\), REVISION: ([\d.]+)", _text(root / "etc/nv_tegra_release")
    )
    tree = root / "proc/device-tree"
    if not release and "nvidia,tegra" not in _text(tree / "compatible"):
        return None
    l4t = f"{release[1]}.{release[2]}" if release else _debian_version(root, "nvidia-l4t-core")
    return Jetson(_text(tree / "model").strip("\0\n") or None, l4t)


def is_container(root: Path) -> bool:
    if any(os.path.lexists(root / mark) for mark in (".dockerenv", "run/.containerenv")):
        return True
    return bool(re.search("docker|kubepods|containerd|lxc", _text(root / "proc/1/cgroup")))


def count_pci_gpus(root: Path) -> int:
    return sum(
        _text(device / "vendor").strip() == _NVIDIA_VENDOR
        and _text(device / "class").startswith(_DISPLAY_CLASS)
        for device in _found(root, "sys/bus/pci/devices/*")
    )


def driver_version(root: Path) -> str | None:
    text = _text(root / "sys/module/nvidia/version") or _text(root / "proc/driver/nvidia/version")
    found = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)
    return found[0] if found else None


def system_tensorrt(root: Path) -> str | None:
    """One for this Python's version, if there are several."""
    packages = _found(root, "usr/lib/python3*/dist-packages/tensorrt")
    ours = "python{}.{}".format(*sys.version_info)
    return str(max(packages, key=lambda path: ours in path.parts)) if packages else None


def is_isolated() -> bool:
    """A venv made with --system-site-packages has the system's prefix among its own."""
    return not any(Path(prefix) == Path("/usr") for prefix in site.PREFIXES)


def tensorrt_wheels() -> dict[str, str]:
    wheels = {}
    for folder in reversed(sys.path):  # Only folder names are read: it is quick, and cannot fail.
        for info in _found(Path(folder), "tensorrt*-*.dist-info"):
            name, _, version = info.stem.rpartition("-")
            wheels[name.replace("_", "-")] = version
    return dict(sorted(wheels.items()))


def describe_cache() -> Cache:
    try:
        folder = cache_folder().absolute()
    except (RuntimeError, OSError):  # The user has no home.
        return Cache()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    is_writable = os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()
    libraries = tuple(map(str, _found(folder, "*/libboxforge_*.so")))
    return Cache(str(folder), is_writable, libraries)


def _debian_version(root: Path, package: str) -> str | None:
    entry = rf"^Package: {re.escape(package)}\n(?:.+\n)*?Version: ([\d.]+)"
    found = re.search(entry, _text(root / "var/lib/dpkg/status"), re.MULTILINE)
    return found[1] if found else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _found(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []
