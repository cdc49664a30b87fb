"""The `doctor` probes that load native code. They run in a child process, because a broken library may crash."""

import ctypes
import importlib
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from trtserve.backends import nvidia
from trtserve.backends.cpu.library import load_onnxruntime
from trtserve.core.errors import UnavailableError

BACKEND_NAMES = ("tensorrt", "tensorrt-rtx", "cpu")
MODULES = {
    "onnxruntime": "onnxruntime",
    "onnx": "onnx",
    "onnx-ir": "onnx_ir",
    "numpy": "numpy",
    "grpcio": "grpc",
    "protobuf": "google.protobuf.message",
    "pillow": "PIL.Image",
}
GPUS, CUDA, DLA, AUTO = "the NVIDIA driver", "the CUDA library", "TensorRT's DLA cores", "the choice of a backend"
_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76  # CUdevice_attribute


class Probes:
    def __init__(self) -> None:
        self.steps: dict[str, Callable[[], Any]] = {
            **{package: partial(_load, module) for package, module in MODULES.items()},
            GPUS: _gpus,
            CUDA: _cuda,
            **{name: partial(_availability, name) for name in BACKEND_NAMES},
            DLA: _usable_dla_cores,
            AUTO: _automatic_choice,
        }

    def needs_restart(self) -> bool:
        return False


def _load(module: str) -> None:
    if module == "onnxruntime":
        load_onnxruntime()
    else:
        importlib.import_module(module)


def _gpus() -> dict[str, Any]:
    from trtserve.backends.tensorrt.library import too_new_for_the_driver

    mismatches = list(filter(None, map(too_new_for_the_driver, ("tensorrt", "tensorrt-rtx"))))
    return {"names": nvidia.find_gpus().names, "cuda": nvidia.driver_cuda_version(), "mismatches": mismatches}


def _cuda() -> dict[str, Any]:
    from trtserve.backends.cuda import loader

    try:
        driver = loader.load_driver()
    except UnavailableError as problem:
        return {"problem": str(problem), "gpus": [_describe_gpu(*each) for each in enumerate(nvidia.find_gpus().names)]}
    return {"library": driver.name, "cuda": driver.cuda_version, "gpus": [asdict(gpu) for gpu in driver.gpus]}


def _describe_gpu(index: int, name: str) -> dict[str, Any]:
    """Describe a GPU through the driver library, for when no CUDA binding is installed."""
    from trtserve.backends.cuda.libcuda import Libcuda

    device, memory = ctypes.c_int(), ctypes.c_size_t()
    values = {attribute: ctypes.c_int() for attribute in (_MAJOR, _MINOR, _INTEGRATED)}
    try:
        driver = Libcuda().releasing_gil
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
            or any(driver.cuDeviceGetAttribute(ctypes.byref(value), key, device) for key, value in values.items())
        )
    except (OSError, AttributeError):
        failed = True
    major, minor, integrated = (value.value for value in values.values())
    facts = {"capability": (major, minor), "memory_bytes": memory.value, "integrated": bool(integrated)}
    return {"index": index, "name": name, **({} if failed else facts)}


def _availability(name: str) -> dict[str, Any]:
    from trtserve.backends.selection import availability

    return asdict(availability(name))


def _usable_dla_cores() -> int:
    from trtserve.backends.selection import availability

    return usable_dla_cores(0) if availability("tensorrt").usable else 0


def usable_dla_cores(index: int) -> int:
    """Count the DLA cores that TensorRT can build for. Call it only if the TensorRT backend is usable."""
    from trtserve.backends.tensorrt.backend import open_device
    from trtserve.backends.tensorrt.library import load_library

    library, device = load_library("tensorrt"), open_device(index)
    if not (library.release.has_dla and device.gpu.integrated):  # Avoid creating a context on a discrete GPU.
        return 0
    with device:
        return int(library.release.trt.Runtime(library.log.logger).num_DLA_cores)


def _automatic_choice() -> dict[str, Any]:
    from trtserve.backends.selection import choose_backend
    from trtserve.core.config import BuilderConfig

    backend, note = choose_backend(BuilderConfig())
    return {"backend": backend.name, "reason": str(note).partition(", because ")[2] or str(note)}
