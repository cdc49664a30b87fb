"""Load cuda-bindings or pycuda, or explain why neither works and how to fix that."""

import importlib
import os
import threading
from typing import TYPE_CHECKING

from trtserve.backends.cuda.libcuda import Libcuda
from trtserve.core.errors import ExecutionError, UnavailableError
from trtserve.core.machine import is_jetson

if TYPE_CHECKING:
    from trtserve.backends.cuda.interface import CudaDriver

_CHOICE = "TRTSERVE_CUDA"
# In order of preference: our module for each library, and the imports that fail if the library is not installed.
_LIBRARIES = {
    "cuda-bindings": ("trtserve.backends.cuda.bindings", ("cuda", "cuda.cuda")),
    "pycuda": ("trtserve.backends.cuda.pycuda_driver", ("pycuda",)),
}
_STUB_LIBRARY, _NO_DEVICE, _DRIVER_MISMATCH = 34, 100, 803

_lock = threading.Lock()
_loaded: "CudaDriver | None" = None


def load_driver() -> "CudaDriver":
    """Return the process's driver, which has at least one GPU. Raise UnavailableError otherwise; a retry may work."""
    global _loaded
    with _lock:
        if _loaded is None:
            _loaded = _load()
        return _loaded


def _load() -> "CudaDriver":
    requested = os.environ.get(_CHOICE)
    if requested and requested not in _LIBRARIES:
        raise UnavailableError(f"{_CHOICE} is {requested!r}: set it to {' or '.join(_LIBRARIES)}, or unset it")
    libcuda = _start_libcuda()
    problems = []
    for library in [requested] if requested else _LIBRARIES:
        try:
            return _open(library, libcuda)
        except UnavailableError as problem:
            problems.append(str(problem))
    if requested == "pycuda":
        remedy = (
            f"build it for this CUDA with `pip install --force-reinstall --no-cache-dir pycuda`, or unset {_CHOICE}"
        )
    else:
        remedy = f"run `pip install 'cuda-bindings=={libcuda.cuda_version()[0]}.*'`"
    raise UnavailableError(f"{', and '.join(problems)}: {remedy}")


def _start_libcuda() -> Libcuda:
    """Initialize the driver before any binding, so that a missing driver is not reported as a broken binding."""
    try:
        libcuda = Libcuda()
    except OSError:
        install, expose = ("JetPack", "--runtime nvidia") if is_jetson() else ("one", "--gpus all")
        raise UnavailableError(
            f"no NVIDIA driver is installed: install {install}, or start this container with `{expose}`"
        ) from None
    if status := libcuda.initialize():
        raise UnavailableError(
            f"the NVIDIA driver finds no usable GPU ({libcuda.status_name(status)}): {_remedy_for_start(status)}"
        )
    return libcuda


def _remedy_for_start(status: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if status == _NO_DEVICE and visible is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, so correct or unset it"
    if status == _STUB_LIBRARY:
        return "take the CUDA toolkit's `stubs` folder out of LD_LIBRARY_PATH"
    if status == _DRIVER_MISMATCH:
        return "the driver's library and its kernel module differ, so restart the machine if it was just upgraded"
    if is_jetson():
        return "check that this user is in the groups `video` and `render`"
    return "check that `nvidia-smi` lists one"


def _open(library: str, libcuda: Libcuda) -> "CudaDriver":
    ours, theirs = _LIBRARIES[library]
    try:
        module = importlib.import_module(ours)
    except Exception as failure:  # A module that was built for another NumPy or CUDA can raise any exception.
        absent = isinstance(failure, ModuleNotFoundError) and failure.name in theirs
        raise UnavailableError(f"{library} {'is not installed' if absent else f'does not load ({failure})'}") from None
    major, minor = libcuda.cuda_version()
    if major < module.BUILT_FOR_CUDA:
        raise UnavailableError(
            f"{library} {module.VERSION} is for CUDA {module.BUILT_FOR_CUDA} but the driver is for {major}.{minor}"
        )
    try:
        driver: CudaDriver = module.open_driver(libcuda)
    except (ExecutionError, RuntimeError) as failure:  # cuda-bindings raises RuntimeError for a missing function.
        raise UnavailableError(f"{library} {module.VERSION} does not start ({failure})") from None
    if not driver.gpus:
        raise UnavailableError(f"{library} finds no GPU")
    return driver
