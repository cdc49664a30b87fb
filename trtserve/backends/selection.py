"""Choose a backend and report why. There is no silent fallback."""

from trtserve.backends.base import Availability, Backend
from trtserve.backends.cpu.backend import CpuBackend
from trtserve.backends.tensorrt.backend import TensorRtBackend
from trtserve.backends.tensorrt.release import RTX, TENSORRT
from trtserve.core.config import GPU_OPTIONS, BuilderConfig, given_options, uses_dla
from trtserve.core.errors import EngineError, UnavailableError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option

CPU = CpuBackend()
GPU_BACKENDS = {name: TensorRtBackend(name) for name in (TENSORRT, RTX)}
_BACKENDS: dict[str, Backend] = {**GPU_BACKENDS, "cpu": CPU}


def availability(name: str) -> Availability:
    return _BACKENDS[name].probe()


def working_gpu_backend() -> tuple[Backend | None, str]:
    """Return the first usable GPU backend and its description, or None and the reason."""
    reasons: list[str] = []
    for backend in GPU_BACKENDS.values():
        if (state := backend.probe()).usable:
            return backend, state.detail
        if backend.name == TENSORRT or (state.can_build and state.detail not in reasons[0]):
            reasons.append(state.detail)
    return None, "; ".join(reasons)


def choose_backend(config: BuilderConfig) -> tuple[Backend, str | None]:
    """Return the backend to build with, and a note if the choice was automatic or the engine cannot run here."""
    gpu_options = given_options(config, *GPU_OPTIONS)
    in_a_rebuild = f"; in a rebuild, {option('dla_core', -1)} drops the DLA" if uses_dla(config) else ""
    if config.backend == "auto":
        backend, detail = working_gpu_backend()
        if backend is not None:
            return backend, f"the {backend.name} backend was chosen, because this machine has {detail}"
        if gpu_options:
            raise UnavailableError(f"{gpu_options} needs TensorRT, which cannot be used: {detail}{in_a_rebuild}")
        return _require("cpu")[0], f"the CPU backend was chosen, because TensorRT cannot be used: {detail}"
    if config.backend == "cpu" and gpu_options:
        raise UnavailableError(f"the cpu backend does not support {gpu_options}: leave it out{in_a_rebuild}")
    return _require(config.backend)


def _require(name: str) -> tuple[Backend, str | None]:
    state = availability(name)
    if not (state.usable or state.can_build):
        remedy = "" if name == "cpu" else f". Use {option('backend', 'cpu')} to run on the CPU"
        raise UnavailableError(f"the {name} backend cannot be used: {state.detail}{remedy}")
    note = None if state.usable else f"the engine has not been run, and cannot run here: {state.detail}"
    return _BACKENDS[name], note


def backend_for(info: EngineInfo, origin: str) -> Backend:
    """Return the backend that runs a built engine."""
    if info.backend not in _BACKENDS:
        raise EngineError(f"{origin} is for the backend {info.backend!r}, which this release lacks: upgrade trtserve")
    return _require("cpu")[0] if info.backend == "cpu" else _BACKENDS[info.backend]
