"""The TensorRT stand-in on the host-memory libcuda, so that a real CUDA library sits between it and the product.

Use it only in a process that `libcuda.process.run` started.
"""

import ctypes
import sys
from types import SimpleNamespace

from tests.standin.libcuda.control import Control
from tests.standin.tensorrt import make_module
from trtserve.backends.cuda.loader import load_driver


def install(version):
    bridge = _Bridge()
    sys.modules["tensorrt"] = make_module(version, bridge)
    return bridge


class _Bridge:
    """The part of `StandInDriver` that the TensorRT stand-in uses."""

    def __init__(self):
        self.control, self.libcuda = Control(), ctypes.CDLL("libcuda.so.1")
        self.live, self.misuses, self._streams = set(), [], {}
        self._devices = [SimpleNamespace(gpu=gpu, used=0, fault=None) for gpu in load_driver().gpus]

    def misuse(self, message):
        self.misuses.append(message)
        raise AssertionError(message)

    def stack(self):
        return [] if (index := self.control.current_gpu()) is None else [self._devices[index]]

    def current(self, expected=None):
        if not self.stack() or (expected is not None and self.stack()[0] is not expected):
            self.misuse("the wrong CUDA context is current, or none")
        return self.stack()[0]

    def view(self, address, size, device):
        return self.control.view(address, size)

    def stream(self, handle):
        return self._streams.setdefault(handle, _Stream(self, handle))


class _Stream:
    def __init__(self, bridge, handle):
        self._bridge, self.handle = bridge, handle

    @property
    def captured(self):
        status = ctypes.c_int()
        assert not self._bridge.libcuda.cuStreamIsCapturing(ctypes.c_void_p(self.handle), ctypes.byref(status))
        return [] if status.value else None

    capture_failed = property(fset=lambda self, _: self._bridge.control.spoil_capture(self.handle))

    def enqueue(self, work, on_queued):
        if self.captured is None:
            on_queued()
        queued = work if self.captured is None else lambda: (on_queued(), work())
        assert not self._bridge.control.enqueue(self.handle, queued)

    def synchronize(self):
        assert not self._bridge.libcuda.cuStreamSynchronize(ctypes.c_void_p(self.handle))
