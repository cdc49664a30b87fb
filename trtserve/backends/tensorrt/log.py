"""Capture TensorRT's error log. Its calls fail by returning False or None, and only log the reason."""

import logging
import re
import threading
from collections import deque
from typing import Any

from trtserve.core.text import printable

_python_logger = logging.getLogger("trtserve.tensorrt")
_KEPT = 256
_MAX_QUOTED = 4
_CODED = re.compile(r"Error Code \d+: (?P<kind>[\w ]+?) \((?P<text>.*)\)")
_NO_DRIVER = "CUDA driver version is insufficient"  # TensorRT-RTX logs this whenever it builds without a GPU.
_SOURCE_PLACES = re.compile(r"\s+In \S+ at /\S+?:\d+|\[\w+\.\w+:[^\]]*\] |^\d+: ")
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (?:device )?memory|could not be allocated", re.IGNORECASE)
# A failed shape check has the same code as any failed execution, so exclude messages that mention CUDA or the DLA.
_BAD_SHAPES = re.compile(r"Error Code 7: (?!.*\b(?:CUDA|Cuda|cuda|DLA))|Shape Error|Condition '.*' violated")


class TensorRtLog:
    """The ILogger and its recent errors. There is one per library: TensorRT keeps the first logger that it gets."""

    def __init__(self, trt: Any) -> None:
        self.errors = 0  # A running count. Save it as a mark before a call, and pass it to `since` afterward.
        self._recent: deque[tuple[int, int, str]] = deque(maxlen=_KEPT)
        self._lock = threading.Lock()
        severe = trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR

        def log(_: Any, severity: Any, message: str) -> None:
            _python_logger.debug("%s", printable(message))
            if severity in severe:
                with self._lock:
                    self.errors += 1
                    self._recent.append((self.errors, threading.get_ident(), message))

        self.logger = subclass(trt.ILogger, log=log)

    def since(self, mark: int, *, any_thread: bool = False) -> list[str]:
        """Return this thread's errors since `mark`. Another thread's may describe another client's request."""
        return list(dict.fromkeys(map(plain, self._raw_since(mark, any_thread=any_thread))))

    def blames_shapes(self, mark: int) -> bool:
        """Whether this thread has logged an error about invalid shapes since `mark`."""
        return any(map(_BAD_SHAPES.search, self._raw_since(mark, any_thread=False)))

    def _raw_since(self, mark: int, *, any_thread: bool) -> list[str]:
        with self._lock:
            recent = [(thread, message) for number, thread, message in self._recent if number > mark]
        own = [message for thread, message in recent if thread == threading.get_ident()]
        return own or [message for _, message in recent if any_thread]


def plain(message: str) -> str:
    """Return a message without its error codes and source locations."""
    coded = [f"{'out of memory: ' * (kind == 'OutOfMemory')}{text}" for kind, text in _CODED.findall(message)]
    parts = [" ".join(_SOURCE_PLACES.sub("", part).split()).rstrip(".") for part in coded or [message]]
    return reasons(list(dict.fromkeys(parts)))


def subclass(base: Any, **methods: Any) -> Any:
    """Subclass one of TensorRT's callback classes with these methods, and return an instance."""
    return type(f"Trtserve{base.__name__}", (base,), {"__init__": lambda self: base.__init__(self), **methods})()


def without_noise(messages: list[str]) -> list[str]:
    return [message for message in messages if _NO_DRIVER not in message]


def reasons(messages: list[str]) -> str:
    telling = without_noise(messages) or messages
    return "; ".join(telling[:_MAX_QUOTED]) or "it gave no reason"


def is_out_of_memory(messages: list[str]) -> bool:
    return any(_OUT_OF_MEMORY.search(message) for message in messages)
