"""Import TensorRT, once, with its logger and its plugins."""

import ctypes
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trtserve.backends import nvidia, system_tensorrt
from trtserve.backends.tensorrt.log import TensorRtLog
from trtserve.backends.tensorrt.release import OLDEST, RTX, TENSORRT, TensorRtRelease
from trtserve.core import machine
from trtserve.core.errors import InputError, UnavailableError
from trtserve.core.text import dotted

_MODULES = {TENSORRT: "tensorrt", RTX: "tensorrt_rtx"}
_EXTRAS = {TENSORRT: "tensorrt", RTX: "rtx"}
_OLDEST_CUDA = 12
_lock = threading.Lock()


@dataclass(frozen=True)
class TensorRtLibrary:
    release: TensorRtRelease
    log: TensorRtLog
    _plugins: set[Path] = field(default_factory=set)

    def load_plugins(self, paths: Iterable[Path]) -> None:
        """Load plugin libraries. They stay loaded until the process exits."""
        with _lock:
            for path in paths:
                if path not in self._plugins:
                    self._load_plugin(path)
                    self._plugins.add(path)

    def _load_plugin(self, path: Path) -> None:
        try:
            # Older libraries register their plugins when they are opened. Newer ones export a list of creators.
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise InputError(f"cannot load the plugin library ({error}): build it for {self.release}") from None
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            self.release.trt.get_plugin_registry().load_library(str(path))


_libraries: dict[object, TensorRtLibrary] = {}


def missing(backend: str) -> str | None:
    """Return why TensorRT cannot be imported and how to install it, or None. This does not import it."""
    name = _MODULES[backend]
    if (sys.modules[name] if name in sys.modules else importlib.util.find_spec(name)) is not None:
        return None
    if backend == RTX:
        return f"TensorRT-RTX is not installed: {_install_advice(RTX)}"
    remedy = "run `sudo apt install nvidia-jetpack`" if machine.is_jetson() else _install_advice(TENSORRT)
    return system_tensorrt.hidden_tensorrt() or f"TensorRT is not installed: {remedy}"


def too_new_for_the_driver(backend: str) -> str | None:
    """Explain a TensorRT that needs a newer CUDA than the driver's. It would import, but fail to load any plan."""
    name, driver = _MODULES[backend], nvidia.driver_cuda_version()
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    origin = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)
    if driver is None or origin is None:
        return None
    # Only the wheel's name shows its CUDA version. A system TensorRT was installed with a matching driver.
    packages = Path(origin).parents[1].glob(f"{name}_cu[0-9][0-9]_bindings-*.dist-info")
    built_for = max((int(each.name.removeprefix(f"{name}_cu")[:2]) for each in packages), default=0)
    if built_for <= driver[0]:
        return None
    remedy = f"in a new environment, {_install_advice(backend)}, or " if driver[0] >= _OLDEST_CUDA else ""
    return (
        f"{name} is built for CUDA {built_for}, and the driver runs only CUDA {dotted(driver)}: "
        f"{remedy}upgrade the driver"
    )


def _install_advice(backend: str) -> str:
    """Recommend trtserve's extra: TensorRT's own package has no CUDA bindings, and may be an unsupported release."""
    driver = nvidia.driver_cuda_version()
    extra = _EXTRAS[backend] + (f"-cu{_OLDEST_CUDA}" if driver and driver[0] <= _OLDEST_CUDA else "")
    return f"install trtserve with its extra, as in `pip install '.[{extra}]'`"


def load_library(backend: str) -> TensorRtLibrary:
    if problem := missing(backend):
        raise UnavailableError(problem)
    try:
        trt = importlib.import_module(_MODULES[backend])
        release = TensorRtRelease(backend, trt)
        is_too_old = not release.is_rtx and release.version < OLDEST
    except Exception as error:  # A module that was built for another NumPy or CUDA can raise any exception.
        raise UnavailableError(f"{_MODULES[backend]} does not import ({error}): install it again") from None
    if is_too_old:
        raise UnavailableError(
            f"{release} is older than 8.6: upgrade it, or build with its own trtexec from what "
            "`trtserve export --format trtexec` writes"
        )
    with _lock:
        if trt not in _libraries:
            _libraries[trt] = TensorRtLibrary(release, TensorRtLog(trt))
            trt.init_libnvinfer_plugins(_libraries[trt].log.logger, "")
        return _libraries[trt]
