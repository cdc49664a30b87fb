"""Choose a backend, and say which and why. Nothing falls back in silence."""

from trtserve.backends import nvidia
from trtserve.backends.base import Availability, Backend
from trtserve.backends.cpu.backend import CpuBackend
from trtserve.core.errors import EngineError, UnavailableError
from trtserve.core.info import EngineInfo

_IMPLEMENTED: dict[str, Backend] = {"cpu": CpuBackend()}


def availability(name: str) -> Availability:
    if name in _IMPLEMENTED:
        return _IMPLEMENTED[name].probe()
    reasons = [nvidia.find_gpus().problem, "this release of trtserve has no TensorRT backend"]
    return Availability(False, "; ".join(filter(None, reasons)))


def choose(requested: str) -> tuple[Backend, str | None]:
    """The backend to build with, and a note if the choice was automatic."""
    if requested == "auto":
        reason = availability("tensorrt").detail
        return choose("cpu")[0], f"the CPU backend was chosen, because TensorRT cannot be used: {reason}"
    state = availability(requested)
    if not state.usable:
        remedy = "" if requested == "cpu" else ". Use --backend cpu to run on the processor"
        raise UnavailableError(f"the {requested} backend cannot be used: {state.detail}{remedy}")
    return _IMPLEMENTED[requested], None


def backend_for(info: EngineInfo, origin: str, *, has_source: bool) -> Backend:
    """The backend that runs a built engine."""
    if info.backend in _IMPLEMENTED:
        return choose(info.backend)[0]
    built_for = ", ".join(f"{key} {value}" for key, value in info.built_for.items())
    version, gpus = nvidia.installed_version(info.backend), nvidia.find_gpus().names
    found = f"{info.backend} {version}" if version else f"no {info.backend}"
    raise EngineError(
        f"{origin} was built for {built_for or info.backend}, and this machine has {found} and "
        f"{', '.join(gpus) or 'no GPU'} ({availability(info.backend).detail}). Rebuild it for this machine: "
        f"`trtserve build {origin} -o rebuilt.engine{'' if has_source else ' --source model.onnx'}`"
    )
