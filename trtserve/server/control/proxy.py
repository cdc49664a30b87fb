"""Call an object that may live on another thread or in another process."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from trtserve.core.errors import ServerError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_MAX_WAITING = 1024


class ProcessEndedError(ServerError):
    """The other process has ended."""


class Proxy(Protocol[T_co]):
    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """The outcome of `method(the object, *arguments)`."""
        ...


class DirectProxy(Generic[T]):
    """On the caller's own thread, so that a signal can interrupt it."""

    def __init__(self, target: T) -> None:
        self._target = target

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        _fulfill(future, method, self._target, *arguments)
        return future


class ThreadedProxy(Generic[T]):
    """In order on one thread for the `slow` methods, and on another for the rest."""

    def __init__(self, target: T, slow: Collection[Callable[..., Any]]) -> None:
        self._target, self._slow = target, slow
        self._lanes: dict[bool, SimpleQueue[tuple[Any, ...] | None]] = {False: SimpleQueue(), True: SimpleQueue()}

    def start(self) -> None:
        for lane in self._lanes.values():
            threading.Thread(target=_serve, args=(lane,), name="trtserve-control", daemon=True).start()

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if (lane := self._lanes[method in self._slow]).qsize() < _MAX_WAITING:
            lane.put((future, method, self._target, *arguments))
        else:
            future.set_exception(
                ServerError("RESOURCE_EXHAUSTED", f"{_MAX_WAITING:,} such calls wait: try again later")
            )
        return future

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.put(None)


def _serve(lane: SimpleQueue[tuple[Any, ...] | None]) -> None:
    while (task := lane.get()) is not None:
        _fulfill(*task)
        del task


def _fulfill(future: Future[Any], method: Callable[..., Any], *arguments: Any) -> None:
    try:
        result = method(*arguments)
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)
