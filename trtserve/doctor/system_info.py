"""Collect this machine's backends, GPUs and libraries, with fixes. Native code loads only in a child process."""

import platform
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtserve.backends import nvidia, system_tensorrt
from trtserve.core.machine import package_version
from trtserve.core.text import dotted
from trtserve.core.version import VERSION
from trtserve.doctor import isolation
from trtserve.doctor.probes import AUTO, BACKEND_NAMES, CUDA, DLA, GPUS, MODULES
from trtserve.doctor.steps import StepResult

_PROBES = "trtserve.doctor.probes:Probes"
_SECONDS_FOR_A_PROBE = 120
_ROOT = Path("/")


@dataclass(frozen=True)
class BackendStatus:
    name: str
    usable: bool
    detail: str
    can_build: bool = False


@dataclass(frozen=True)
class GpuInfo:
    index: int
    name: str
    compute_capability: str | None
    memory_bytes: int | None
    integrated: bool | None


@dataclass(frozen=True)
class AutoChoice:
    backend: str | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class SystemInfo:
    """The report of `doctor --json`. Never rename or remove a field."""

    trtserve: str
    python: str
    platform: str
    backends: list[BackendStatus]
    gpus: list[str]
    jetpack: str | None
    dla_cores: int  # In the hardware, whether or not TensorRT can use them.
    tensorrt: str | None
    tensorrt_rtx: str | None
    libraries: dict[str, str | None]
    devices: list[GpuInfo]
    driver: str | None
    driver_cuda: str | None  # The newest CUDA version that the driver supports.
    cuda_library: str | None
    usable_dla_cores: int
    board: str | None
    power_mode: str | None
    auto: AutoChoice
    fixes: list[str]  # Each problem that was found, with its remedy.

    def version_of(self, backend: str) -> str | None:
        return {"tensorrt": self.tensorrt, "tensorrt-rtx": self.tensorrt_rtx}.get(backend)


def collect_system_info() -> SystemInfo:
    results = {result.name: result for result in isolation.run_steps(_PROBES, {}, _SECONDS_FOR_A_PROBE)}
    values = {name: result.value for name, result in results.items() if result.value is not None}
    gpus, cuda = values.get(GPUS, {}), values.get(CUDA, {})
    libraries = {name: _or_none(package_version, name, f"{name}-gpu") for name in MODULES}

    def failure(name: str) -> str:
        return f"it cannot be examined ({(results.get(name) or results[isolation.START]).error})"

    return SystemInfo(
        trtserve=VERSION,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        backends=[
            BackendStatus(name, **values[name]) if name in values else BackendStatus(name, False, failure(name))
            for name in BACKEND_NAMES
        ],
        gpus=list(gpus.get("names", ())),
        jetpack=nvidia.jetpack(),
        dla_cores=nvidia.dla_cores(),
        tensorrt=_or_none(nvidia.installed_version, "tensorrt"),
        tensorrt_rtx=_or_none(nvidia.installed_version, "tensorrt-rtx"),
        libraries=libraries,
        devices=[_gpu_info(gpu) for gpu in cuda.get("gpus", ())],
        driver=_driver_version(),
        driver_cuda=_dotted(cuda.get("cuda") or gpus.get("cuda")),
        cuda_library=cuda.get("library"),
        usable_dla_cores=values.get(DLA, 0),
        board=_read("proc/device-tree/model").strip("\0\n ") or None,
        power_mode=_power_mode(),
        auto=AutoChoice(**values[AUTO]) if AUTO in values else AutoChoice(None, failure(AUTO)),
        fixes=[*_gpu_fixes(gpus, cuda), *_install_fixes(results, libraries)],
    )


def _or_none(read: Callable[..., str | None], *names: str) -> str | None:
    try:
        return read(*names)
    except Exception:  # The package's metadata is damaged or unreadable.
        return None


def _dotted(version: Any) -> str | None:
    return dotted(version) if version else None


def _gpu_info(gpu: Mapping[str, Any]) -> GpuInfo:
    capability = _dotted(gpu.get("capability"))
    return GpuInfo(gpu["index"], gpu["name"], capability, gpu.get("memory_bytes"), gpu.get("integrated"))


def _gpu_fixes(gpus: Mapping[str, Any], cuda: Mapping[str, Any]) -> Iterator[str]:
    if hidden := _or_none(system_tensorrt.hidden_tensorrt):
        yield hidden
    yield from gpus.get("mismatches", ())
    # A missing NVIDIA driver is a problem only on a Jetson.
    if "problem" in cuda and (gpus.get("names") or gpus.get("cuda") or nvidia.jetpack()):
        yield cuda["problem"]


def _install_fixes(results: Mapping[str, StepResult], libraries: Mapping[str, str | None]) -> Iterator[str]:
    if missing := [name for name, version in libraries.items() if version is None]:
        yield f"some libraries are missing: run `pip install {' '.join(missing)}`"
    for name, result in results.items():
        if result.error is None or name in (*missing, DLA, AUTO):  # These two fail only after another probe has.
            continue
        if name == "onnxruntime":  # Its message already has the remedy.
            yield result.error
        elif name in libraries:
            yield f"{name} does not load ({result.error}): run `pip install --force-reinstall {name}`"
        elif name in (isolation.START, isolation.EXIT):
            said = f"; {result.log[-1].strip()}" if result.log else ""
            yield f"the {name} that loads the libraries fails ({result.error}{said}): make a new environment"
        else:
            what = f"the {name} backend" if name in BACKEND_NAMES else name
            yield f"{what} does not load ({result.error}): install it again"


def _driver_version() -> str | None:
    found = re.search(r"Kernel Module.*?\s(\d+(?:\.\d+)+)\s", _read("proc/driver/nvidia/version"))
    return found[1] if found else None


def _power_mode() -> str | None:
    """Return the Jetson's power mode, as `nvpmodel` last set it."""
    if (status := re.search(r"pmode:(\d+)", _read("var/lib/nvpmodel/status"))) is None:
        return None
    number = int(status[1])
    named = re.search(rf"^<\s*POWER_MODEL\s+ID={number}\s+NAME=([^\s>]+)", _read("etc/nvpmodel.conf"), re.MULTILINE)
    return f"{number} ({named[1]})" if named else str(number)


def _read(path: str) -> str:
    try:
        return (_ROOT / path).read_text(errors="replace")
    except OSError:
        return ""
