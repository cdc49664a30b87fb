"""Closed-loop load on a local engine: each stream is a thread that runs one query after another."""

import threading
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import numpy as np

from trtserve.bench.results import MAX_QUERIES, Recording, RoundLength
from trtserve.core.tensors import Arrays
from trtserve.core.timing import Phases

Query = Callable[[Arrays], Any]  # On a GPU, it returns the `Phases` of the run.
Clock = Callable[[], float]
_PARTS = tuple(name.removesuffix("_ms") for name in Phases._fields)


@dataclass
class _Stream:
    query: Query
    dropped: int = 0
    starts: "array[float]" = field(default_factory=lambda: array("d"))
    ends: "array[float]" = field(default_factory=lambda: array("d"))
    parts: "array[float]" = field(default_factory=lambda: array("d"))


class LocalLoop:
    def __init__(
        self,
        requests: Sequence[Arrays],
        span: RoundLength,
        *,
        idle_seconds: float = 0,
        clock: Clock = time.perf_counter,
        sleep: Callable[[float], object] | None = None,
    ) -> None:
        self._requests, self._span, self._clock, self._idle_seconds = requests, span, clock, idle_seconds
        self._stopped = threading.Event()
        self._sleep = sleep or self._stopped.wait
        self._unfinished: list[None] = []  # A counter that needs no lock.

    def record(self, queries: Sequence[Query]) -> Recording:
        """Run each of `queries` in its own thread. All continue until the last is done, to keep the load constant."""
        streams, origin = [_Stream(query) for query in queries], self._clock()
        self._unfinished = [None] * len(streams)
        with ThreadPoolExecutor(len(streams), "trtserve-stream") as pool:
            try:
                running = [pool.submit(self._run, each, origin, MAX_QUERIES // len(streams)) for each in streams]
                for future in wait(running, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                self._unfinished.clear()
                self._stopped.set()
        parts = np.concatenate([each.parts for each in streams]).reshape(-1, len(_PARTS))
        return Recording(
            starts=np.concatenate([each.starts for each in streams]) - origin,
            ends=np.concatenate([each.ends for each in streams]) - origin,
            window=(self._span.warm_up_seconds, min(each.ends[-1] for each in streams) - origin),
            dropped=sum(each.dropped for each in streams),
            parts_ms=dict(zip(_PARTS, parts.T, strict=True)) if len(parts) else {},
        )

    def _run(self, stream: _Stream, origin: float, max_queries: int) -> None:
        query, clock, unfinished, idle_seconds = stream.query, self._clock, self._unfinished, self._idle_seconds
        starts, ends, warmed_up = stream.starts, stream.ends, origin + self._span.warm_up_seconds
        until, min_queries, kept, is_done = warmed_up + self._span.seconds, self._span.min_queries, 0, False
        for request in cycle(self._requests):
            start = clock()
            phases = query(request)
            end = clock()
            if end >= warmed_up:  # A query that crosses the end of the warm-up counts in part.
                starts.append(start)
                ends.append(end)
                if type(phases) is Phases:
                    stream.parts.extend(phases)
                kept += start >= warmed_up
                if not is_done and ((end >= until and kept >= min_queries) or kept >= max_queries):
                    is_done = True
                    del unfinished[-1:]
            else:
                stream.dropped += 1
            if not unfinished or kept >= max_queries:
                return
            if idle_seconds:
                self._sleep(idle_seconds)
