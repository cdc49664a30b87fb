"""Calls between a supervisor and its worker, both ways, over a socket pair that no other process holds."""

import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from trtserve.core.errors import TrtserveError
from trtserve.protocol.status import refusal
from trtserve.server.control.proxy import ProcessEndedError, Proxy

_CALL, _RESULT, _ERROR = range(3)


class IpcChannel:
    """An `Proxy` for the object at the other end. Asking never blocks, even if that process is stuck."""

    def __init__(self, end: socket.socket) -> None:
        self._connection = Connection(end.detach())
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._numbers = itertools.count()
        self._unanswered: dict[int, Future[Any]] = {}
        self.ended = threading.Event()

    def introduce(self, greeting: Any) -> None:
        self._outbox.put(greeting)

    def greeting(self) -> Any:
        return self._connection.recv()

    def start(self, own: Proxy[Any]) -> None:
        """`own` answers the other end's calls."""
        threading.Thread(target=self._listen, args=(own,), name="trtserve-link", daemon=True).start()
        threading.Thread(target=self._speak, name="trtserve-link", daemon=True).start()

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        number = next(self._numbers)
        future = self._unanswered[number] = Future[Any]()
        self._outbox.put((_CALL, number, (method, *arguments)))
        if self.ended.is_set():
            self._fail_unanswered()
        return future

    def _speak(self) -> None:
        while (message := self._outbox.get()) is not None:
            with suppress(OSError):  # The listener notices that the other end has gone.
                self._connection.send(message)
            del message
        self._connection.close()

    def _listen(self, own: Proxy[Any]) -> None:
        try:
            while True:
                self._receive(own, *self._connection.recv())
        except (EOFError, OSError):
            pass
        finally:
            self.ended.set()
            self._fail_unanswered()
            self._outbox.put(None)

    def _receive(self, own: Proxy[Any], kind: int, number: int, content: Any) -> None:
        if kind == _CALL:
            own.submit(*content).add_done_callback(partial(self._answer, number))
        elif (future := self._unanswered.pop(number, None)) is not None:
            future.set_result(content) if kind == _RESULT else future.set_exception(content)

    def _answer(self, number: int, future: Future[Any]) -> None:
        if not isinstance(error := future.exception(), Exception):
            self._outbox.put((_RESULT, number, future.result()))
        else:  # Only our own errors are sure to survive the journey.
            self._outbox.put((_ERROR, number, error if isinstance(error, TrtserveError) else refusal(error)))

    def _fail_unanswered(self) -> None:
        for number in list(self._unanswered):
            if (future := self._unanswered.pop(number, None)) is not None:
                future.set_exception(ProcessEndedError("UNAVAILABLE", "a process of the server has ended: try again"))
