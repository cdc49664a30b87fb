"""The order of work on the loop: callbacks, then what was deferred behind them, then one write to each connection."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

log = logging.getLogger("trtserve")
Work = Callable[[], None]
_CALLBACKS_BEFORE_DEFERRED = 256
_ROUNDS_BEFORE_POLLING = 4  # So that a client with a long backlog lets the others be heard.


class Flushable(Protocol):
    def flush(self) -> None: ...


class Dispatcher:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.thread = 0
        self.ready: deque[Work] = deque()
        self.deferred: deque[Work] = deque()
        self.unflushed: dict[Flushable, None] = {}
        self.is_due = False  # A pump is running or about to, so that new work needs no wake-up.

    def post(self, work: Work) -> None:
        """From any thread."""
        self.ready.append(work)
        if not self.is_due:
            self.is_due = True
            with suppress(RuntimeError):  # The server has stopped, and a run outlived its call.
                self.loop.call_soon_threadsafe(self.pump)

    def pump(self) -> None:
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
        self.is_due = False
        if ready or deferred or unflushed:  # Also what another thread posted while it saw a pump as due.
            self.is_due = True
            self.loop.call_soon(self.pump)
