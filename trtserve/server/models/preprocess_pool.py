"""Decode one model's preprocessor, away from the dispatch thread and from the contexts."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from trtserve.core.machine import usable_cores
from trtserve.core.tensors import Array
from trtserve.processing.preprocessors.image import ImagePreprocessor
from trtserve.processing.preprocessors.image_files import import_readers
from trtserve.protocol.calls import Call
from trtserve.protocol.status import cancellation, overflow
from trtserve.server.models.settings import Scheduling
from trtserve.server.scheduling.dynamic_batcher import ModelClosedError

_FULL = "the model has {} of images to decode"


@dataclass(slots=True, eq=False)
class _Roll:
    """One request's files. Each is decoded by whichever thread is free."""

    call: Call
    then: Callable[[Array | Exception], None]
    size: int
    left: int
    samples: list[Array | None]
    error: Exception | None = None


class PreprocessPool:
    def __init__(self, preprocessor: ImagePreprocessor, scheduling: Scheduling) -> None:
        import_readers()
        self.preprocessor, self._bounds = preprocessor, (scheduling.max_requests, scheduling.max_bytes)
        self.count = self.bytes = 0  # Of the requests that it holds.
        self._files: SimpleQueue[tuple[_Roll, int, bytes] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._when_empty: Callable[[], None] | None = None  # Set once it is closed.

    def submit(self, files: Sequence[bytes], call: Call, then: Callable[[Array | Exception], None]) -> None:
        """Raise `ModelClosedError`; or else `then` gets the engine's input or the error, on any thread."""
        call.watch()
        size = sum(map(len, files)) + len(files) * self.preprocessor.bytes_each
        with self._lock:
            if self._when_empty is not None:
                raise ModelClosedError
            if (refusal := overflow(_FULL, self.count, self.bytes, size, *self._bounds)) is None:
                self.count, self.bytes = self.count + 1, self.bytes + size
                self._threads = self._threads or [self._start_thread() for _ in range(usable_cores())]
        if refusal is not None:
            then(refusal)
            return
        roll = _Roll(call, then, size, len(files), [None] * len(files))
        for index, content in enumerate(files):
            self._files.put((roll, index, content))

    def close(self, then: Callable[[], None]) -> None:
        """Take no more requests, and call `then` once the accepted ones have been passed on."""
        with self._lock:
            self._when_empty, is_empty = then, not self.count
        if is_empty:
            self._shut(then)

    def join(self, deadline: float) -> bool:
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._work, name="trtserve-decoder", daemon=True)
        thread.start()
        return thread

    def _work(self) -> None:
        while (task := self._files.get()) is not None:
            self._develop(*task)
            del task

    def _develop(self, roll: _Roll, index: int, content: bytes) -> None:
        try:
            if roll.call.cancelled:
                raise cancellation()
            if roll.error is None:
                roll.samples[index] = self.preprocessor.decode(index, content)
        except Exception as error:
            roll.error = roll.error or error.with_traceback(None)  # Its frames would keep the pixels.
        with self._lock:
            roll.left -= 1
            if roll.left:
                return
        roll.then(roll.error or self._stacked(roll))
        with self._lock:
            self.count, self.bytes = self.count - 1, self.bytes - roll.size
            then = None if self.count else self._when_empty
        if then is not None:
            self._shut(then)

    def _stacked(self, roll: _Roll) -> Array | Exception:
        samples = [each for each in roll.samples if each is not None]
        try:
            return (np.stack(samples) if samples[1:] else samples[0]).reshape(self.preprocessor.shape(len(samples)))
        except MemoryError as error:
            return error

    def _shut(self, then: Callable[[], None]) -> None:
        then()
        for _ in self._threads:
            self._files.put(None)
