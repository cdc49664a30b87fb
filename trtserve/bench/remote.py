"""Load on a server: a closed loop at a fixed concurrency, or an open loop at a fixed rate."""

import random
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, count, islice, takewhile
from typing import Protocol

import numpy as np

from trtserve.bench.results import MAX_QUERIES, Recording, RoundLength
from trtserve.core.errors import ServerError

TIMEOUT_SECONDS = 120  # The longest time without any response.
MAX_IN_FLIGHT = 8192
_MIN_DRAIN_SECONDS = 5
UNSENT, UNANSWERED = "not sent, because too many were waiting", "not answered by the end"

# A request's number, with its queue and compute times in ms (None if the server omits them) or its error.
TimedResponse = tuple[int, tuple[float, float] | ServerError | None]


class ModelConnection(Protocol):
    """Sends prepared requests to one model, cycling through them."""

    @property
    def can_send(self) -> bool: ...

    def send(self, number: int) -> None: ...

    def receive(self, seconds: float) -> list[TimedResponse]:
        """Flush the pending requests, and wait up to `seconds` for responses."""
        ...


class RemoteLoop:
    def __init__(
        self,
        connection: ModelConnection,
        span: RoundLength,
        clock: Callable[[], float] = time.perf_counter,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._connection, self._span, self._clock, self._cpu_clock = connection, span, clock, cpu_clock
        self._origin = self._last_response = clock()
        self._cpu_origin, self._numbers = cpu_clock(), count()
        self._warm = self._origin + span.warm_up_seconds
        self._until = self._warm + span.seconds
        self._in_flight: dict[int, tuple[float, float]] = {}  # The scheduled and the actual send time.
        self._rows, self._splits = array("d"), array("d")
        self._failures: Counter[str] = Counter()
        self._kept = 0

    def closed(self, concurrency: int) -> Recording:
        """Keep `concurrency` requests in flight."""
        now, min_queries = self._origin, self._span.min_queries * concurrency
        while (now < self._until or self._kept < min_queries) and self._kept < MAX_QUERIES:
            for _ in range(concurrency - len(self._in_flight)):
                self._send(now, now)
            now = self._receive(TIMEOUT_SECONDS)
        share = self._cpu_share(now)
        while self._in_flight:
            self._receive(TIMEOUT_SECONDS)
        return self._recording(now, share, is_open=False)

    def open(self, rate: float, *, poisson: bool, seed: int = 0) -> Recording:
        """Send on schedule without waiting for responses. A delayed request is timed from its scheduled time."""
        times = _arrivals(self._warm, self._origin, rate, poisson, seed)
        end = min(max(self._until, self._warm + self._span.min_queries / rate), self._warm + MAX_QUERIES / rate)
        first, second = islice(_arrivals(self._warm, self._warm, rate, poisson, seed), 2)
        end = end if first < end else second  # By chance, a short round might hold no query.
        due, now, deadline = next(times), self._origin, end + max(self._span.seconds, _MIN_DRAIN_SECONDS)
        while due < end and now < deadline:
            while due <= now and due < end and self._may_send:
                self._send(due, now)
                due = next(times)
            now = self._receive(max(0, (due if self._may_send else deadline) - self._clock()))
        share = self._cpu_share(now)
        while self._in_flight and now < deadline:
            now = self._receive(deadline - now)
        unanswered = sum(start >= self._warm for start, _ in self._in_flight.values())
        self._failures += Counter({UNSENT: round((end - max(due, self._warm)) * rate), UNANSWERED: unanswered})
        return self._recording(end, share, is_open=True)

    @property
    def _may_send(self) -> bool:
        return len(self._in_flight) < MAX_IN_FLIGHT and self._connection.can_send

    def _send(self, due: float, now: float) -> None:
        if not self._in_flight:
            self._last_response = now
        self._in_flight[number := next(self._numbers)] = due, now
        self._connection.send(number)

    def _receive(self, seconds: float) -> float:
        responses, now = self._connection.receive(seconds), self._clock()
        for number, response in responses:
            start, sent = self._in_flight.pop(number)
            self._kept += start >= self._warm
            if isinstance(response, ServerError):
                self._failures[f"{response.status}: {response}"[:300]] += start >= self._warm
            elif now >= self._warm:
                self._rows.extend((start, sent, now))
                self._splits.extend(response or ())
        if responses:
            self._last_response = now
        elif self._in_flight and now - self._last_response >= TIMEOUT_SECONDS:
            raise ServerError("DEADLINE_EXCEEDED", f"no response came for {TIMEOUT_SECONDS} s: check the server's log")
        return now

    def _cpu_share(self, now: float) -> float:
        return (self._cpu_clock() - self._cpu_origin) / max(now - self._origin, 1e-9)

    def _recording(self, end: float, share: float, *, is_open: bool) -> Recording:
        starts, sent, ends = np.reshape(self._rows, (-1, 3)).T - self._origin
        parts = {"late": 1000 * (sent - starts)} if is_open else {}
        if len(self._splits) == 2 * len(starts):
            parts["queue"], parts["compute"] = np.reshape(self._splits, (-1, 2)).T
        return Recording(
            starts=starts,
            ends=ends,
            window=(self._warm - self._origin, end - self._origin),
            is_open=is_open,
            parts_ms=parts,
            failures=+self._failures,
            generator_share=share,
        )


def _arrivals(anchor: float, origin: float, rate: float, poisson: bool, seed: int) -> Iterator[float]:
    """Yield send times from `origin` on. Those from `anchor` on do not depend on the length of the warm-up."""
    if not poisson:
        return (anchor + step / rate for step in count(-int((anchor - origin) * rate)))

    def after(start: float, gaps: random.Random) -> Iterator[float]:
        return (start + elapsed for elapsed in accumulate(gaps.expovariate(rate) for _ in count()))

    early = takewhile(lambda each: each < anchor, after(origin, random.Random(2 * seed + 1)))
    return chain(early, after(anchor, random.Random(2 * seed)))
