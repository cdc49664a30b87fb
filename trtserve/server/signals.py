"""A server as a whole process: its signals and its limits."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from trtserve.core.errors import DeviceLostError
from trtserve.server.logs import logging_to_stderr
from trtserve.server.options import ServerOptions

log = logging.getLogger("trtserve")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SIGNAL_POLL_SECONDS = 0.1  # A signal may reach another thread, and Python then handles it when this one next wakes.
_OPEN_FILES = 16384


class _Stop(BaseException):
    """Not an Exception, so that it also interrupts the loading of a model."""


class _Server(Protocol):
    cut_off_calls: bool

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> None: ...

    def load(self) -> None: ...

    def settle(self) -> None: ...

    def check_live(self) -> None:
        """Raise if the process should end, so that it is started again."""


def serve_until_signal(make_server: Callable[[], _Server], options: ServerOptions) -> None:
    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        _allow_many_connections()
        with logging_to_stderr(options):
            _serve(make_server())
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is there only for programs that call `select`."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _serve(server: _Server) -> None:
    is_lost = False
    with server:
        try:
            for number in _STOP_SIGNALS:
                signal.signal(number, _stop)
            server.load()
            server.settle()
            while True:
                time.sleep(_SIGNAL_POLL_SECONDS)
                server.check_live()
        except _Stop:
            log.info("stopping: finishing the accepted requests; a second signal ends the process at once")
        except DeviceLostError as error:
            log.error("stopping, as --exit-on-gpu-fault asks: %s", str(error))
            is_lost = True
    if server.cut_off_calls:
        log.error("stopped, cutting off the calls that outlasted --exit-timeout")
        os._exit(1)  # A run may still be going on, and tearing the interpreter down under it would crash.
    log.info("stopped")
    if is_lost:
        os._exit(1)  # Freeing what a lost GPU holds may hang.


def _stop(*received: object) -> NoReturn:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    raise _Stop
