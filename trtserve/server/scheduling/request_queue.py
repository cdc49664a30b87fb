"""A model's request queue: its priorities, timeouts and limits, and which requests form the next batch."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice

from trtserve.core.errors import ServerError
from trtserve.core.token_budget import TokenBudget
from trtserve.protocol.status import overflow, queue_full
from trtserve.server.scheduling.base import InferenceRequest, SchedulerConfig

_FULL = "the model's queue is full, with {}"
_MERGE_LOOKAHEAD = 256  # Bounds the time spent under the lock when a long queue holds many different shapes.


def next_batch(waiting: Iterable[InferenceRequest], max_rows: int, most: int) -> tuple[list[InferenceRequest], bool]:
    """The first request and those that can be batched with it, up to `most` in all, and whether the batch is full."""
    others = iter(waiting)
    batch = [next(others)]
    key, room, skipped, is_full = batch[0].traits.merge_key, max_rows - batch[0].traits.rows, 0, False
    if key is None or room <= 0:
        return batch, True
    for request in others:
        if not room or len(batch) == most or skipped == _MERGE_LOOKAHEAD:
            return batch, True
        traits = request.traits
        if traits.merge_key == key and traits.rows <= room:
            batch.append(request)
            room -= traits.rows
        else:
            skipped += 1
            is_full |= traits.merge_key == key
    return batch, is_full or not room


def next_padded_batch(
    waiting: Iterable[InferenceRequest], max_rows: int, most: int, budget: TokenBudget
) -> tuple[list[InferenceRequest], bool]:
    """As `next_batch`, for rows of tokens. The first request is joined by those nearest to it in length."""
    others = iter(waiting)
    batch = [next(others)]
    key, rows, length, is_full = batch[0].traits.merge_key, batch[0].traits.rows, batch[0].traits.length, False
    if key is None:
        return batch, True
    alike = [each for each in islice(others, max(_MERGE_LOOKAHEAD, max_rows)) if each.traits.merge_key == key]
    for request in sorted(
        alike, key=lambda each: (each.traits.priority, each.is_late, abs(each.traits.length - length))
    ):
        if len(batch) == most:
            return batch, True
        traits = request.traits
        if budget.is_worth_padding(rows, length, traits.rows, traits.length):
            if rows + traits.rows <= max_rows and budget.fits(rows + traits.rows, max(length, traits.length)):
                batch.append(request)
                rows, length = rows + traits.rows, max(length, traits.length)
            else:
                is_full = True
    return batch, is_full or rows >= max_rows or not budget.fits(rows + 1, length)


class RequestQueue:
    """Not thread-safe: the scheduler holds its lock around each call. Times are from `perf_counter_ns`."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._queues: dict[tuple[int, bool], deque[InferenceRequest]] = {}  # Sorted by priority, then by `is_late`.
        self.count = self.bytes = 0
        self.next_timeout = math.inf  # No request times out before this.

    def __iter__(self) -> Iterator[InferenceRequest]:
        return chain.from_iterable(self._queues.values())

    def rejection(self, request: InferenceRequest) -> ServerError | None:
        """The error for a request that does not fit, or None."""
        if request.is_admitted:
            return None
        config, traits = self._config, request.traits
        error = overflow(_FULL, self.count, self.bytes, traits.size, config.max_requests, config.max_bytes)
        if error is None and (most := config.policy(traits.priority).max_requests):
            waiting = sum(len(self._queues.get((traits.priority, is_late), ())) for is_late in (False, True))
            if waiting >= most:
                return queue_full(_FULL, f"{most:,} requests", "max_queue_size in its config.pbtxt")
        return error

    def add(self, request: InferenceRequest) -> None:
        traits = request.traits
        if (queue := self._queues.get(key := (traits.priority, request.is_late))) is None:
            queue = deque()
            in_use = [entry for entry in self._queues.items() if entry[1]]
            self._queues = dict(sorted([*in_use, (key, queue)], key=lambda entry: entry[0]))
        queue.append(request)
        self.count += 1
        self.bytes += traits.size
        if traits.timeout_ns and not request.is_late:
            self.next_timeout = min(self.next_timeout, request.arrived + traits.timeout_ns)

    def take(self, most: int, now: int, *, may_wait: bool) -> list[InferenceRequest] | int:
        """Remove and return the next batch, or return the nanoseconds to wait for it to fill."""
        config = self._config
        if config.tokens is None:
            batch, is_full = next_batch(self, config.max_rows, most)
        else:
            batch, is_full = next_padded_batch(self, config.max_rows, most, config.tokens)
        if config.delay_ns or config.preferred_rows:
            left = min(request.arrived for request in batch) + config.delay_ns - now if may_wait else 0
            totals = list(accumulate(request.traits.rows for request in batch))
            preferred = [count for count, rows in enumerate(totals, 1) if rows in config.preferred_rows]
            if preferred and (left > 0 or not config.delay_ns):
                batch = batch[: preferred[-1]]
            elif left > 0 and not is_full and totals[-1] < max(config.preferred_rows, default=math.inf):
                return left
        for request in batch:
            self._queues[request.traits.priority, request.is_late].remove(request)
            self.bytes -= request.traits.size
        self.count -= len(batch)
        return batch

    def take_all(self) -> list[InferenceRequest]:
        requests = list(self)
        self._queues, self.count, self.bytes, self.next_timeout = {}, 0, 0, math.inf
        return requests

    def sweep(self, now: int) -> list[InferenceRequest]:
        """Remove and return the cancelled and timed-out requests. A DELAY policy moves the latter to the back."""
        ended, late = [], []
        for request in self.take_all():
            has_timed_out = not request.is_late and 0 < request.traits.timeout_ns <= now - request.arrived
            if request.caller.cancelled or (has_timed_out and not self._config.policy(request.traits.priority).delays):
                ended.append(request)
            elif has_timed_out:
                late.append(request)
            else:
                self.add(request)
        for request in late:
            request.is_late = True
            self.add(request)
        return ended
