"""The jobs that wait for a context: in which order they go, with whom, and how many there may be."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from trtserve.core.errors import ServerError
from trtserve.protocol.status import overflow, queue_full
from trtserve.server.models.settings import Scheduling
from trtserve.server.scheduling.batch import InferenceRequest

_FULL = "the model's queue is full, with {}"
_MERGE_LOOKAHEAD = 256  # Bounds the time spent under the lock when a long queue holds many different shapes.


def companions(waiting: Iterable[InferenceRequest], max_rows: int, most: int) -> tuple[list[InferenceRequest], bool]:
    """The first job with those that can run with it, up to `most` in all, and whether waiting could add no more."""
    others = iter(waiting)
    jobs = [next(others)]
    key, room, passed, is_full = jobs[0].key, max_rows - jobs[0].rows, 0, False
    if key is None or room <= 0:
        return jobs, True
    for job in others:
        if not room or len(jobs) == most or passed == _MERGE_LOOKAHEAD:
            return jobs, True
        if job.key == key and job.rows <= room:
            jobs.append(job)
            room -= job.rows
        else:
            passed += 1
            is_full |= job.key == key
    return jobs, is_full or not room


class RequestQueue:
    """Its owner holds a lock around each call. Times are by `perf_counter_ns`."""

    def __init__(self, scheduling: Scheduling) -> None:
        self._scheduling = scheduling
        self._lanes: dict[
            tuple[int, bool], deque[InferenceRequest]
        ] = {}  # By level, and then by whether they have timed out.
        self.count = self.bytes = 0
        self.next_timeout = math.inf  # None passes sooner.

    def refusal(self, job: InferenceRequest) -> ServerError | None:
        scheduling = self._scheduling
        refusal = overflow(_FULL, self.count, self.bytes, job.size, scheduling.max_requests, scheduling.max_bytes)
        if refusal is None and (most := scheduling.policy(job.level).max_requests):
            waiting = sum(len(self._lanes.get((job.level, is_late), ())) for is_late in (False, True))
            if waiting >= most:
                return queue_full(_FULL, f"{most:,} requests", "max_queue_size in its config.pbtxt")
        return refusal

    def add(self, job: InferenceRequest) -> None:
        if (lane := self._lanes.get((job.level, job.is_late))) is None:
            lane = deque()
            kept = [entry for entry in self._lanes.items() if entry[1]]
            self._lanes = dict(sorted([*kept, ((job.level, job.is_late), lane)], key=lambda entry: entry[0]))
        lane.append(job)
        self.count += 1
        self.bytes += job.size
        if job.timeout_ns:
            self.next_timeout = min(self.next_timeout, job.queued + job.timeout_ns)

    def take(self, most: int, now: int, *, may_wait: bool) -> list[InferenceRequest] | int:
        """The next run's jobs, or for how many nanoseconds more they should wait for company."""
        scheduling = self._scheduling
        jobs, is_full = companions(self._in_order(), scheduling.max_rows, most)
        if scheduling.delay_ns or scheduling.preferred_rows:
            left = min(job.queued for job in jobs) + scheduling.delay_ns - now if may_wait else 0
            totals = list(accumulate(job.rows for job in jobs))
            preferred = [count for count, rows in enumerate(totals, 1) if rows in scheduling.preferred_rows]
            if preferred and (left > 0 or not scheduling.delay_ns):
                jobs = jobs[: preferred[-1]]
            elif left > 0 and not is_full and totals[-1] < max(scheduling.preferred_rows, default=math.inf):
                return left
        for job in jobs:
            self._lanes[job.level, job.is_late].remove(job)
            self.bytes -= job.size
        self.count -= len(jobs)
        return jobs

    def sweep(self, now: int) -> list[InferenceRequest]:
        """Take out what was cancelled or has timed out. Where the policy is to delay, the latter goes to the back."""
        jobs, ended, late = list(self._in_order()), [], []
        self._lanes, self.count, self.bytes, self.next_timeout = {}, 0, 0, math.inf
        for job in jobs:
            has_timed_out = 0 < job.timeout_ns <= now - job.queued
            if job.call.cancelled or (has_timed_out and not self._scheduling.policy(job.level).delays):
                ended.append(job)
            elif has_timed_out:
                late.append(job)
            else:
                self.add(job)
        for job in late:
            job.timeout_ns, job.is_late = 0, True
            self.add(job)
        return ended

    def _in_order(self) -> Iterator[InferenceRequest]:
        return chain.from_iterable(self._lanes.values())
