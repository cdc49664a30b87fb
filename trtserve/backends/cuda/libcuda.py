"""The NVIDIA driver's own library, for the few calls that a binding lacks or gets wrong."""

import ctypes
import sys

from trtserve.backends.cuda.errors import cuda_error
from trtserve.core.errors import ExecutionError

DRIVER_FILE = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_LAST_STATUS = 999

STREAM_NON_BLOCKING = 1
PINNED_PORTABLE_AND_MAPPED = 3
ALIGNMENT = 256  # TensorRT demands it. CUDA promises it of device memory, but not of pinned memory.


class Libcuda:
    """Raises OSError where no driver is installed. Each `cu...` function returns a status."""

    def __init__(self) -> None:
        self.releasing_gil = ctypes.CDLL(DRIVER_FILE)
        self.holding_gil = ctypes.PyDLL(DRIVER_FILE)

    def initialize(self) -> int:
        return int(self.releasing_gil.cuInit(0))

    def cuda_version(self) -> tuple[int, int]:
        version = ctypes.c_int()
        self.holding_gil.cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000, version.value % 1000 // 10

    def status_name(self, status: int) -> str:
        return self._text("cuGetErrorName", status) or f"CUDA error {status}"

    def status_described_as(self, description: str) -> int | None:
        statuses = range(1, _LAST_STATUS + 1)
        return next((each for each in statuses if self._text("cuGetErrorString", each) == description), None)

    def error(self, status: int, doing: str) -> ExecutionError:
        return cuda_error(int(status), self.status_name(int(status)), doing)

    def _text(self, function: str, status: int) -> str | None:
        text = ctypes.c_char_p()
        getattr(self.holding_gil, function)(status, ctypes.byref(text))
        return text.value.decode(errors="replace") if text.value else None
