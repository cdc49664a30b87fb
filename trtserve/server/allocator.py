"""Tune the garbage collector and glibc's allocator for a server."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def return_freed_memory() -> None:
    """Give free heap memory back to the system. Loading a model leaves several freed copies of its weights there."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_for_serving() -> None:
    """Call this once the models are loaded, and only in a process that does nothing but serve."""
    gc.freeze()  # Otherwise each full collection would walk everything that was loaded, and delay every request.
    # By default glibc returns each large buffer to the kernel, so every request would fault its pages in again.
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
