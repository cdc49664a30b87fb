"""What this machine has, and what to do about what it lacks. No native code is loaded into this process."""

import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trtserve.backends import nvidia, system_tensorrt
from trtserve.core.machine import package_version
from trtserve.core.text import dotted
from trtserve.core.version import VERSION
from trtserve.doctor import board, isolation
from trtserve.doctor.probes import AUTO, BACKEND_NAMES, CUDA, DLA, GPUS, MODULES
from trtserve.doctor.steps import Ending

_PROBES = "trtserve.doctor.probes:Probes"
_SECONDS_FOR_A_PROBE = 120


@dataclass(frozen=True)
class BackendState:
    name: str
    usable: bool
    detail: str
    can_build: bool = False


@dataclass(frozen=True)
class GpuFacts:
    index: int
    name: str
    compute_capability: str | None
    memory_bytes: int | None
    integrated: bool | None


@dataclass(frozen=True)
class Choice:
    backend: str | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Findings:
    """This is the document of `doctor --json`, so fields are only ever added."""

    trtserve: str
    python: str
    platform: str
    backends: list[BackendState]
    gpus: list[str]
    jetpack: str | None
    dla_cores: int  # The hardware's.
    tensorrt: str | None
    tensorrt_rtx: str | None
    libraries: dict[str, str | None]
    devices: list[GpuFacts]
    driver: str | None
    driver_cuda: str | None  # The newest CUDA that it runs.
    cuda_library: str | None
    usable_dla_cores: int
    board: str | None
    power_mode: str | None
    auto: Choice
    fixes: list[str]  # What is wrong, each with its remedy.

    def version_of(self, backend: str) -> str | None:
        return {"tensorrt": self.tensorrt, "tensorrt-rtx": self.tensorrt_rtx}.get(backend)


def examine() -> Findings:
    endings = {ending.name: ending for ending in isolation.run_steps(_PROBES, {}, _SECONDS_FOR_A_PROBE)}
    values = {name: ending.value for name, ending in endings.items() if ending.value is not None}
    gpus, cuda = values.get(GPUS, {}), values.get(CUDA, {})
    libraries = {name: _or_none(package_version, name, f"{name}-gpu") for name in MODULES}

    def failure(name: str) -> str:
        return f"it cannot be examined ({(endings.get(name) or endings[isolation.START]).error})"

    return Findings(
        trtserve=VERSION,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        backends=[
            BackendState(name, **values[name]) if name in values else BackendState(name, False, failure(name))
            for name in BACKEND_NAMES
        ],
        gpus=list(gpus.get("names", ())),
        jetpack=nvidia.jetpack(),
        dla_cores=nvidia.dla_cores(),
        tensorrt=_or_none(nvidia.installed_version, "tensorrt"),
        tensorrt_rtx=_or_none(nvidia.installed_version, "tensorrt-rtx"),
        libraries=libraries,
        devices=[_gpu_facts(gpu) for gpu in cuda.get("gpus", ())],
        driver=board.driver_version(),
        driver_cuda=_dotted(cuda.get("cuda") or gpus.get("cuda")),
        cuda_library=cuda.get("library"),
        usable_dla_cores=values.get(DLA, 0),
        board=board.model(),
        power_mode=board.power_mode(),
        auto=Choice(**values[AUTO]) if AUTO in values else Choice(None, failure(AUTO)),
        fixes=[*_gpu_fixes(gpus, cuda), *_install_fixes(endings, libraries)],
    )


def _or_none(read: Callable[..., str | None], *names: str) -> str | None:
    try:
        return read(*names)
    except Exception:  # Damaged metadata, or a folder that may not be read.
        return None


def _dotted(version: Any) -> str | None:
    return dotted(version) if version else None


def _gpu_facts(gpu: Mapping[str, Any]) -> GpuFacts:
    capability = _dotted(gpu.get("capability"))
    return GpuFacts(gpu["index"], gpu["name"], capability, gpu.get("memory_bytes"), gpu.get("integrated"))


def _gpu_fixes(gpus: Mapping[str, Any], cuda: Mapping[str, Any]) -> Iterator[str]:
    if hidden := _or_none(system_tensorrt.hidden_tensorrt):
        yield hidden
    yield from gpus.get("mismatches", ())
    # A machine with no NVIDIA driver at all is not at fault, unless it is a Jetson.
    if "problem" in cuda and (gpus.get("names") or gpus.get("cuda") or nvidia.jetpack()):
        yield cuda["problem"]


def _install_fixes(endings: Mapping[str, Ending], libraries: Mapping[str, str | None]) -> Iterator[str]:
    if missing := [name for name, version in libraries.items() if version is None]:
        yield f"some libraries are missing: run `pip install {' '.join(missing)}`"
    for name, ending in endings.items():
        if ending.error is None or name in (*missing, DLA, AUTO):  # The last two fail only after another has.
            continue
        if name == "onnxruntime":  # Its own message has the remedy.
            yield ending.error
        elif name in libraries:
            yield f"{name} does not load ({ending.error}): run `pip install --force-reinstall {name}`"
        elif name in (isolation.START, isolation.EXIT):
            said = f"; {ending.log[-1].strip()}" if ending.log else ""
            yield f"the {name} that loads the libraries fails ({ending.error}{said}): make a new environment"
        else:
            what = f"the {name} backend" if name in BACKEND_NAMES else name
            yield f"{what} does not load ({ending.error}): install it again"
