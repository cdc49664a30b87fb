"""Run a server as the whole job of a process, until a signal stops it."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from trtserve.core.exiting import exit_now
from trtserve.core.option_names import option
from trtserve.server.allocator import use_one_heap
from trtserve.server.options import ServerOptions

log = logging.getLogger("trtserve")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SIGNAL_POLL_SECONDS = 0.1  # Python handles a signal that reached another thread only when this thread wakes.
_OPEN_FILES = 16384


class _Stop(BaseException):
    """Raised by the signal handler. It is not an Exception, so that it also interrupts the loading of a model."""


class ServerInstance(Protocol):
    """One run of a server: `LocalServer`, or Ray's `ClusterServer`.

    Entering it starts listening, so health probes work while the models load. Leaving it is a graceful shutdown.
    """

    addresses: dict[str, str]  # The "host:port" of each open port, by its name.
    cut_off_calls: bool  # Set at shutdown if some requests outlasted the exit timeout.

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> None: ...

    def load(self) -> None: ...

    def tune_process(self) -> None:
        """Tune the garbage collector and the allocator. Only for a process that does nothing but serve."""

    def wait_for_runs(self) -> None:
        """After a shutdown that cut off requests, wait for the inferences that had already started."""

    def reason_to_exit(self) -> str | None:
        """The option and the fault, if the process should exit in order to be restarted."""

    def reload_credentials(self) -> None: ...


class Hangups:
    """Catches SIGHUP, and blocks it until `take` is first called.

    Every thread and process that starts meanwhile inherits the block, and passes it on. So a SIGHUP to all of the
    server's processes ends no worker, build, Python model or process of Ray, even while that one is starting.
    """

    _has_arrived = False

    def __enter__(self) -> "Hangups":
        if sys.platform != "win32":
            self._handler = signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_has_arrived", True))
            self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            signal.signal(signal.SIGHUP, self._handler)

    def take(self) -> bool:
        """Return whether the signal has arrived since the last call."""
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        if has_arrived := self._has_arrived:
            self._has_arrived = False
        return has_arrived


def serve_until_signal(
    make_server: Callable[[], ServerInstance],
    options: ServerOptions,
    on_ready: Callable[[ServerInstance], None],
    stop: threading.Event,
    hangups: Hangups,
) -> None:
    from trtserve.server.logs import logging_to_stderr  # `Server` imports this file, and must import nothing heavy.

    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        use_one_heap()
        _allow_many_connections()
        with logging_to_stderr(options):
            _serve(make_server(), on_ready, stop, hangups)
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)


def _allow_many_connections() -> None:
    """Raise the soft limit on open files. The usual 1,024 protects only programs that call `select`."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _serve(
    server: ServerInstance, on_ready: Callable[[ServerInstance], None], stop: threading.Event, hangups: Hangups
) -> None:
    reason = None
    with server:
        try:
            for number in _STOP_SIGNALS:
                signal.signal(number, _stop)
            server.load()
            server.tune_process()
            on_ready(server)
            while not stop.is_set():  # Not `stop.wait`, whose lock a signal handler's exception could leave held.
                time.sleep(_SIGNAL_POLL_SECONDS)
                if (reason := server.reason_to_exit()) is not None:
                    log.error("stopping, as %s", reason)
                    break
                if hangups.take():
                    server.reload_credentials()
        except _Stop:
            log.info("stopping: finishing the accepted requests; a second signal ends the process at once")
    if server.cut_off_calls:
        log.error("stopped, cutting off the calls that outlasted %s", option("exit_timeout"))
        exit_now(1)  # A run may still be going on, and tearing the interpreter down under it would crash.
    log.info("stopped")
    if reason is not None:
        exit_now(1)  # Freeing what a lost GPU or a stuck run holds may hang.


def _stop(*received: object) -> NoReturn:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    raise _Stop
