"""Look for NVIDIA hardware and software, without loading TensorRT."""

import ctypes
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from trtserve.core.machine import TEGRA_RELEASE, package_version

_PACKAGES = {
    "tensorrt": ("tensorrt", "tensorrt-cu13-bindings", "tensorrt-cu12-bindings", "tensorrt-bindings"),
    "tensorrt-rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings"),
}
_JETPACK_BY_L4T = {32: "4", 34: "5", 35: "5", 36: "6", 38: "7"}


@dataclass(frozen=True)
class Gpus:
    names: tuple[str, ...]
    problem: str | None = None  # Why there is none.


def find_gpus() -> Gpus:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Gpus((), "no NVIDIA driver is installed")
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return Gpus((), f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    names = []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode(errors="replace"))
    return Gpus(tuple(names), None if names else "the NVIDIA driver finds no GPU")


def installed_version(backend: str) -> str | None:
    return package_version(*_PACKAGES.get(backend, ()))


def jetpack() -> str | None:
    """The JetPack generation and the Jetson Linux release, or None off a Jetson."""
    try:
        release = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", TEGRA_RELEASE.read_text(errors="replace"))
    except OSError:
        return None
    if release is None:
        return "unknown"
    return f"{_JETPACK_BY_L4T.get(int(release[1]), 'unknown')} (Jetson Linux {release[1]}.{release[2]})"


def dla_cores() -> int:
    return len(list(Path("/dev").glob("nvhost-ctrl-nvdla[0-9]")))
