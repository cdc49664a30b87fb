"""A manual clock, and a simulated server that runs on it."""

import heapq

from trtserve import ServerError
from trtserve.bench.results import Workload


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class Server:
    """A connection to one FIFO worker. `seconds(number)` is a request's compute time, or None to reject it."""

    def __init__(self, clock, seconds, *, network=0.0, capacity=10**9, reports_times=True):
        self._clock, self._seconds, self._network, self._capacity, self._reports_times = (
            clock,
            seconds,
            network,
            capacity,
            reports_times,
        )
        self._free, self._due, self.sent = clock.now, [], []

    @property
    def can_send(self):
        return len(self._due) < self._capacity

    def send(self, number):
        now, seconds = self._clock.now, self._seconds(number)
        self.sent.append(now)
        if seconds is None:
            heapq.heappush(self._due, (now + self._network, number, ServerError("RESOURCE_EXHAUSTED", "full")))
            return
        start = max(now, self._free)
        self._free = start + seconds
        split = (1000 * (start - now), 1000 * seconds) if self._reports_times else None
        heapq.heappush(self._due, (self._free + self._network, number, split))

    def receive(self, seconds):
        self._clock.now = min([self._clock.now + seconds, *(due for due, *_ in self._due[:1])])
        responses = []
        while self._due and self._due[0][0] <= self._clock.now:
            responses.append(heapq.heappop(self._due)[1:])
        return responses


def workload(**changes):
    defaults = {"engine": "m", "backend": "cpu", "precision": "fp32", "shapes": {"x": (1, 4)}, "generated_inputs": True}
    return Workload(**defaults | {"batch": 1, "concurrency": 1, "rate": None, "is_served": False} | changes)
