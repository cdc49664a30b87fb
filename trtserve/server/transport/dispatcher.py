"""The work queue of a front end's event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from typing import Protocol

log = logging.getLogger("trtserve")
Work = Callable[[], None]
_CALLBACKS_BEFORE_DEFERRED = 256
_ROUNDS_BEFORE_POLLING = 4  # Then the sockets are polled, so that one client's backlog cannot starve the others.


class Flushable(Protocol):
    def flush(self) -> None: ...


class Dispatcher:
    """Runs work in rounds: the `ready` callbacks, the `deferred` ones, and one write to each `unflushed` connection.

    So requests that arrive together can be batched, and their replies share a system call.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.thread = 0  # The identifier of the loop's thread.
        self.ready: deque[Work] = deque()
        self.deferred: deque[Work] = deque()
        self.unflushed: dict[Flushable, None] = {}
        self.is_scheduled = False  # `run_pending` is running or scheduled, so new work need not wake the loop.

    def post(self, work: Work) -> None:
        """Run `work` on the loop's thread. Thread-safe."""
        self.ready.append(work)
        if not self.is_scheduled:
            self.is_scheduled = True
            # The thread-safe call wakes the loop through a socket, which its own thread can do without.
            schedule = self.loop.call_soon if get_ident() == self.thread else self.loop.call_soon_threadsafe
            with suppress(RuntimeError):  # The loop is closed: an inference finished after the shutdown.
                schedule(self.run_pending)

    def run_pending(self) -> None:
        ready, deferred, unflushed = self.ready, self.deferred, self.unflushed
        for _ in range(_ROUNDS_BEFORE_POLLING):
            try:
                if ready:
                    for _ in range(_CALLBACKS_BEFORE_DEFERRED):
                        ready.popleft()()
                        if not ready:
                            break
                while deferred:
                    deferred.popleft()()
                while unflushed:
                    unflushed.popitem()[0].flush()
            except Exception:
                log.exception("a call failed unexpectedly")
            if not ready:
                break
        self.is_scheduled = False
        if ready or deferred or unflushed:  # Another thread may have posted just before `is_scheduled` was cleared.
            self.is_scheduled = True
            self.loop.call_soon(self.run_pending)
