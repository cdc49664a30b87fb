"""A server as a whole process: its log, its signals and its allocator."""

import ctypes
import logging
import os
import platform
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from trtserve.core.text import printable
from trtserve.serving.options import ServingOptions
from trtserve.transport.server import Server

log = logging.getLogger("trtserve")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SIGNAL_POLL_SECONDS = 0.1  # A signal may reach another thread, and Python then handles it when this one next wakes.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


class _Stop(BaseException):
    """Not an Exception, so that it also interrupts the loading of a model."""


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def serve_until_signal(paths: Sequence[Path], options: ServingOptions, *, host: str, port: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        _serve(Server(paths, options, host=host, port=port))
    finally:
        log.removeHandler(handler)
        for number, action in earlier.items():
            signal.signal(number, action)


def _keep_freed_memory() -> None:
    """glibc hands each large buffer back to the kernel, so every request would fault its pages in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _serve(server: Server) -> None:
    with server:
        try:
            for number in _STOP_SIGNALS:
                signal.signal(number, _stop)
            server.load()
            _keep_freed_memory()
            while True:
                time.sleep(_SIGNAL_POLL_SECONDS)
        except _Stop:
            log.info("stopping: finishing the accepted requests; a second signal ends the process at once")
    if server.cut_off_calls:
        log.error("stopped, cutting off the calls that outlasted --exit-timeout")
        os._exit(1)  # A run may still be going on, and tearing the interpreter down under it would crash.
    log.info("stopped")


def _stop(*received: object) -> NoReturn:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    raise _Stop
