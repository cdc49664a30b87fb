"""Steer the garbage collector and glibc's allocator."""

import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def return_freed_memory() -> None:
    """Loading a model frees several copies of its weights, in the middle of the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_for_serving() -> None:
    """For a process that only serves, once its models are loaded."""
    gc.freeze()  # Or each full collection would walk all that was loaded, and hold up every request.
    # glibc hands each large buffer back to the kernel, so every request would fault its pages in again.
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
