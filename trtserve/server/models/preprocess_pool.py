"""Preprocess one model's requests on other threads, so that neither the dispatch thread nor a context waits for that.

Items are sorted by their work into three queues, which run side by side, so a slow one never holds up a fast one.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trtserve.core.errors import ServerError
from trtserve.core.machine import busy_threads, usable_cores
from trtserve.core.tensors import Array
from trtserve.core.timing import LayerTime, lap_timer
from trtserve.processing.preprocessors.base import Cost, Item, Preprocessed, Preprocessor, concatenate, item_bytes
from trtserve.protocol.calls import Caller
from trtserve.protocol.status import cancellation, overflow
from trtserve.server.memory_budget import Charge, MemoryBudget
from trtserve.server.scheduling.base import ModelClosedError, SchedulerConfig
from trtserve.server.tasks import TaskGroup

_FULL = "the model has {} of images to decode"
_IMAGE, _TENSORS = "decoding the image", "the images' tensor"
_MOST_WORK = 4_000_000, 64_000_000, math.inf  # By queue: about a full HD photo, and about the largest from a camera.
_ORDINARY_ITEMS = 8  # A request's later items count as large.
_WAIT_SECONDS = 0.01
OnPreprocessed = Callable[[Preprocessed | Exception], None]


@dataclass(slots=True, eq=False)
class _PendingRequest:
    """One request's items. Each is preprocessed by whichever thread is free."""

    caller: Caller
    on_done: OnPreprocessed
    size: int
    tensors: Charge
    remaining: int
    rows: list[Preprocessed | None]
    laps: list[LayerTime] | None
    error: Exception | None = None


class _TooSlowError(Exception):
    """The item belongs in a later queue."""


class PreprocessPool:
    """It has the same limits as the model's queue."""

    def __init__(self, preprocessor: Preprocessor, config: SchedulerConfig, memory: MemoryBudget) -> None:
        preprocessor.load_libraries()
        self._preprocessor, self._limits, self._memory = preprocessor, (config.max_requests, config.max_bytes), memory
        self._count = self._bytes = 0
        self._queues = TaskGroup(usable_cores()), TaskGroup(usable_cores()), TaskGroup(1)
        self._decoding: set[Charge] = set()
        self._lock = threading.Lock()
        self._on_empty: Callable[[], None] | None = None  # Set by `close`.

    @property
    def waiting(self) -> tuple[int, int]:
        return self._count, self._bytes

    def submit(
        self, items: Array, caller: Caller, on_done: OnPreprocessed, laps: list[LayerTime] | None = None
    ) -> None:
        """Call `on_done` with the engine's inputs or an error, on any thread, or else raise `ModelClosedError`.

        `laps` gets the time of each step of each item.
        """
        caller.watch()
        tensor_bytes = len(items) * self._preprocessor.bytes_per_item
        size = sum(map(item_bytes, items)) + tensor_bytes
        try:
            tensors = self._memory.hold(tensor_bytes, _TENSORS)
        except ServerError as refusal:
            on_done(refusal.with_traceback(None))
            return
        with self._lock:
            if self._on_empty is not None:
                raise ModelClosedError
            if (rejection := overflow(_FULL, self._count, self._bytes, size, *self._limits)) is None:
                self._count, self._bytes = self._count + 1, self._bytes + size
        if rejection is not None:
            on_done(rejection)
            return
        request = _PendingRequest(caller, on_done, size, tensors, len(items), [None] * len(items), laps)
        for index, item in enumerate(items):
            self._put(0 if index < _ORDINARY_ITEMS else 1, request, index, item)

    def close(self, on_empty: Callable[[], None]) -> None:
        """Accept no more requests, and call `on_empty` once the accepted ones have been passed on."""
        with self._lock:
            self._on_empty, is_empty = on_empty, not self._count
        if is_empty:
            on_empty()

    def join(self, deadline: float) -> bool:
        return all(queue.join(deadline) for queue in self._queues)  # An item moves only to a later queue.

    def _put(self, level: int, request: _PendingRequest, index: int, item: Item) -> None:
        self._queues[level].start(partial(self._work, level, request, index, item))

    def _work(self, level: int, request: _PendingRequest, index: int, item: Item) -> None:
        if self._preprocess(level, request, index, item):
            self._count_item(request)
        else:
            self._put(level + 1, request, index, item)

    def _preprocess(self, level: int, request: _PendingRequest, index: int, item: Item) -> bool:
        """Returns False for an item that is too slow for this queue."""
        busy_threads.append(None)
        charge = Charge(self._memory, _IMAGE)
        try:
            if request.caller.cancelled:
                raise cancellation()
            if request.error is None:
                admit = partial(self._admit, level, request.caller, charge)
                lap = None if request.laps is None else lap_timer(request.laps)
                request.rows[index] = self._preprocessor.preprocess(item, index, admit, lap)
        except _TooSlowError:
            return False
        except Exception as error:
            error.__context__ = None  # A traceback would keep the pixels.
            request.error = request.error or error.with_traceback(None)
        finally:
            charge.release()
            self._decoding.discard(charge)
            busy_threads.pop()
        return True

    def _admit(self, level: int, caller: Caller, charge: Charge, cost: Cost) -> None:
        """Charge a step before it starts. A large image waits for the memory that this pool's others are using."""
        if cost.memory > self._memory.largest:
            raise self._memory.refusal(cost.memory, _IMAGE)
        if cost.work > _MOST_WORK[level]:
            raise _TooSlowError
        if (more := cost.memory - charge.size) <= 0:
            return
        if not level:
            charge.grow(more)
            return
        while not self._grow_in_turn(charge, more):
            if caller.cancelled:
                raise cancellation()
            time.sleep(_WAIT_SECONDS)

    def _grow_in_turn(self, charge: Charge, more: int) -> bool:
        with self._lock:
            self._decoding.discard(charge)  # No two threads may wait for each other.
            if self._decoding and not self._memory.has_room(more, charge.size):
                return False
            charge.grow(more)
            self._decoding.add(charge)
            return True

    def _count_item(self, request: _PendingRequest) -> None:
        with self._lock:
            request.remaining -= 1
            if request.remaining:
                return
        outcome = request.error or _batch_of(request)
        request.tensors.release()
        request.on_done(outcome)
        with self._lock:
            self._count, self._bytes = self._count - 1, self._bytes - request.size
            on_empty = None if self._count else self._on_empty
        if on_empty is not None:
            on_empty()


def _batch_of(request: _PendingRequest) -> Preprocessed | Exception:
    """The batch takes over the request's charge."""
    rows, request.rows = [row for row in request.rows if row is not None], []
    try:
        if len(rows) > 1:
            request.tensors.grow(request.tensors.size)
        batch = concatenate(rows)
    except (MemoryError, ServerError) as error:
        return error.with_traceback(None)
    request.tensors.set(sum(tensor.nbytes for tensor in batch.values()))
    request.tensors.keep_with(batch)
    return batch
