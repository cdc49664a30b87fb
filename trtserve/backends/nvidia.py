"""Detect NVIDIA hardware and software without loading TensorRT."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

from trtserve.backends.cuda.libcuda import DRIVER_FILE
from trtserve.backends.system_tensorrt import version_of, visible_tensorrt
from trtserve.backends.tensorrt.release import parse_version
from trtserve.core.machine import TEGRA_RELEASE, package_version

_PACKAGES = {
    "tensorrt": ("tensorrt", "tensorrt-cu13-bindings", "tensorrt-cu12-bindings", "tensorrt-bindings"),
    "tensorrt-rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings"),
}
_JETPACK_BY_L4T = {32: "4", 34: "5", 35: "5", 36: "6", 38: "7", 39: "7"}
_DEVICES = Path("/dev")


@dataclass(frozen=True)
class DetectedGpus:
    names: tuple[str, ...]
    problem: str | None = None  # Why no GPU was found.


def find_gpus() -> DetectedGpus:
    try:
        driver = ctypes.CDLL(DRIVER_FILE)
    except OSError:
        return DetectedGpus((), "no NVIDIA driver is installed")
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return DetectedGpus((), f"the NVIDIA driver finds no usable GPU (CUDA error {status})")
    names = []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode(errors="replace"))
    return DetectedGpus(tuple(names), None if names else "the NVIDIA driver finds no GPU")


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None without a driver. It needs no GPU."""
    try:
        driver = ctypes.CDLL(DRIVER_FILE)
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


def installed_version(backend: str) -> str | None:
    version = package_version(*_PACKAGES.get(backend, ()))
    if version is None and backend == "tensorrt" and (package := visible_tensorrt()):
        return version_of(package)  # A system package that is symlinked into this environment has no metadata.
    return version


def release_number(version: str) -> int:
    """Encode a version as trtexec and calibration caches do: 8601 for 8.6.1, and 100300 for 10.3.0."""
    major, minor, patch = (*parse_version(version), 0, 0, 0)[:3]
    return major * (1000 if 5 < major < 10 else 10000) + 100 * minor + patch


def jetpack() -> str | None:
    """Return the JetPack generation and the Jetson Linux release, or None if this is not a Jetson."""
    try:
        release = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", TEGRA_RELEASE.read_text(errors="replace"))
    except OSError:  # A container gets the Jetson's devices, but not always this file.
        return "unknown" if (_DEVICES / "nvmap").exists() else None
    if release is None:
        return "unknown"
    return f"{_JETPACK_BY_L4T.get(int(release[1]), 'unknown')} (Jetson Linux {release[1]}.{release[2]})"


def dla_cores() -> int:
    """Count the DLA cores in the hardware. A TensorRT without DLA support, as in JetPack 7.2.1, cannot use them."""
    return len(list(_DEVICES.glob("nvhost-ctrl-nvdla[0-9]")))
