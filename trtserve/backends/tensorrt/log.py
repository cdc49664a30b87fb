"""TensorRT fails with False or None, and gives the reason only to its logger."""

import logging
import re
import threading
from collections import deque
from typing import Any

from trtserve.core.text import printable

_everything = logging.getLogger("trtserve.tensorrt")
_KEPT = 256
_MAX_QUOTED = 4
_CODED = re.compile(r"Error Code \d+: (?P<kind>[\w ]+?) \((?P<text>.*)\)")
_NO_DRIVER = "CUDA driver version is insufficient"  # TensorRT-RTX says so whenever it builds without a GPU.
_SOURCE_PLACES = re.compile(r"\s+In \S+ at /\S+?:\d+|\[\w+\.\w+:[^\]]*\] |^\d+: ")
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (?:device )?memory|could not be allocated", re.IGNORECASE)
# A failed check of shapes has the code of any failed execution, so those that name CUDA or the DLA are left out.
_BAD_SHAPES = re.compile(r"Error Code 7: (?!.*\b(?:CUDA|Cuda|cuda|DLA))|Shape Error|Condition '.*' violated")


class Log:
    """One for each library, because the first logger that TensorRT is given serves the whole process."""

    def __init__(self, trt: Any) -> None:
        self.errors = 0  # How many there have been. Note it before a call, and ask for those since.
        self._recent: deque[tuple[int, int, str]] = deque(maxlen=_KEPT)
        self._lock = threading.Lock()
        severe = trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR

        def log(_: Any, severity: Any, message: str) -> None:
            _everything.debug("%s", printable(message))
            if severity in severe:
                with self._lock:
                    self.errors += 1
                    self._recent.append((self.errors, threading.get_ident(), message))

        self.logger = subclass(trt.ILogger, log=log)

    def since(self, mark: int, *, any_thread: bool = False) -> list[str]:
        """The calling thread's errors: another's may speak of another client's request."""
        return list(dict.fromkeys(map(plain, self._raw_since(mark, any_thread=any_thread))))

    def blames_shapes(self, mark: int) -> bool:
        """Whether the calling thread has since had sizes that the model's operators cannot take."""
        return any(map(_BAD_SHAPES.search, self._raw_since(mark, any_thread=False)))

    def _raw_since(self, mark: int, *, any_thread: bool) -> list[str]:
        with self._lock:
            recent = [(thread, message) for number, thread, message in self._recent if number > mark]
        own = [message for thread, message in recent if thread == threading.get_ident()]
        return own or [message for _, message in recent if any_thread]


def plain(message: str) -> str:
    """Without error codes and places in TensorRT's source."""
    coded = [f"{'out of memory: ' * (kind == 'OutOfMemory')}{text}" for kind, text in _CODED.findall(message)]
    parts = [" ".join(_SOURCE_PLACES.sub("", part).split()).rstrip(".") for part in coded or [message]]
    return reasons(list(dict.fromkeys(parts)))


def subclass(base: Any, **methods: Any) -> Any:
    """An instance of a new subclass of one of TensorRT's callback classes."""
    return type(f"Trtserve{base.__name__}", (base,), {"__init__": lambda self: base.__init__(self), **methods})()


def without_noise(messages: list[str]) -> list[str]:
    return [message for message in messages if _NO_DRIVER not in message]


def reasons(messages: list[str]) -> str:
    telling = without_noise(messages) or messages
    return "; ".join(telling[:_MAX_QUOTED]) or "it gave no reason"


def is_out_of_memory(messages: list[str]) -> bool:
    return any(_OUT_OF_MEMORY.search(message) for message in messages)
