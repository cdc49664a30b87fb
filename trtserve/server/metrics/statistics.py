"""A model's request counts and times. Those of several worker processes can be added together."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import partial
from operator import add

from trtserve.core.shapes import Shape
from trtserve.core.timing import LayerTime, in_order, summed
from trtserve.server.metrics.custom import CustomMetrics, Readings, summed_readings

# Triton's own bounds of 100, 500, 2,000 and 5,000 ms are among these.
BOUNDS_US = (50, *(step * 10**power for power in range(2, 8) for step in (1, 2, 5)))
_BOUNDS_NS = [1000 * bound for bound in BOUNDS_US]
_bucket = partial(bisect_left, _BOUNDS_NS)
REJECTED, CANCELED, BACKEND, OTHER = FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")  # Triton's labels.
Layer = tuple[str, tuple[str, ...]]  # Its name and its nodes.
Success = tuple[int, int, int, int, int, float]  # The arguments of `record_success`, and the time.
_ADDED_AT_ONCE = 256


def _buckets() -> list[int]:
    return [0] * (len(_BOUNDS_NS) + 1)


@dataclass(slots=True)
class Counts:
    """Times are sums over the requests that succeeded, unless their names say otherwise."""

    successes: int = 0
    success_ns: int = 0
    queue_ns: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0
    success_buckets: list[int] = field(default_factory=_buckets)
    queue_buckets: list[int] = field(default_factory=_buckets)
    infer_buckets: list[int] = field(default_factory=_buckets)
    failures: Counter[str] = field(default_factory=Counter)  # By reason.
    failure_ns: int = 0
    cache_hits: int = 0
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    last_request: float = 0  # In seconds since 1970.
    runs_by_rows: Counter[int] = field(default_factory=Counter)
    run_ns_by_rows: Counter[int] = field(default_factory=Counter)

    @property
    def rows(self) -> int:
        return sum(rows * count for rows, count in self.runs_by_rows.items())

    def add_successes(self, successes: Sequence[Success]) -> None:
        total, queue, inputs, infer, outputs, ends = zip(*successes, strict=True)
        self.successes += len(successes)
        self.success_ns += sum(total)
        self.queue_ns += sum(queue)
        self.input_ns += sum(inputs)
        self.infer_ns += sum(infer)
        self.output_ns += sum(outputs)
        self.last_request = max(self.last_request, *ends)
        for buckets, times in (self.success_buckets, total), (self.queue_buckets, queue), (self.infer_buckets, infer):
            for bucket, count in Counter(map(_bucket, times)).items():
                buckets[bucket] += count

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts()
        for each in fields(self):
            ours, theirs = getattr(self, each.name), getattr(other, each.name)
            setattr(total, each.name, list(map(add, ours, theirs)) if isinstance(ours, list) else ours + theirs)
        total.last_request = max(self.last_request, other.last_request)
        return total


@dataclass(frozen=True)
class Samples:
    """The totals of the real runs that were sampled, and run again under the profiler."""

    count: int = 0
    run_ms: float = 0  # The sum over the real runs.
    layer_ms: dict[Layer, float] = field(default_factory=dict)  # Each layer's sum, in execution order.
    shapes: dict[str, Shape] = field(default_factory=dict)  # The inputs of the last sample.
    processing: tuple[LayerTime, ...] = ()  # The sums of the rows that are no layers, which the metrics leave out.

    def __add__(self, other: "Samples") -> "Samples":
        layer_ms = self.layer_ms | {layer: ms + self.layer_ms.get(layer, 0) for layer, ms in other.layer_ms.items()}
        shapes, processing = other.shapes or self.shapes, summed(self.processing + other.processing)
        return Samples(self.count + other.count, self.run_ms + other.run_ms, layer_ms, shapes, processing)

    def mean_layers(self) -> tuple[LayerTime, ...]:
        layers = (LayerTime(name, nodes, ms) for (name, nodes), ms in self.layer_ms.items())
        return in_order(summed([*layers, *self.processing], self.count))


@dataclass(frozen=True, kw_only=True)
class Report:
    """A snapshot of one version of one model."""

    counts: Counts
    samples: Samples
    waiting: int
    waiting_bytes: int
    load_seconds: float
    tags: dict[str, str]
    custom: Readings = field(default_factory=dict)  # A Python model's own counters and histograms.
    custom_gauges: Readings = field(default_factory=dict)

    def __add__(self, other: "Report") -> "Report":
        return Report(
            counts=self.counts + other.counts,
            samples=self.samples + other.samples,
            waiting=self.waiting + other.waiting,
            waiting_bytes=self.waiting_bytes + other.waiting_bytes,
            load_seconds=max(self.load_seconds, other.load_seconds),
            tags=self.tags,
            custom=summed_readings([self.custom, other.custom]),
            custom_gauges=summed_readings([self.custom_gauges, other.custom_gauges]),
        )


Reports = dict[tuple[str, str], Report]  # By name and version.
SERVER = "", ""  # The key of a report that holds only the series of no model, so that they are summed like the others.


class Statistics:
    """The live counters of one model version. They are thread-safe, and kept across a reload so that none decreases."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = Counts()
        # Not yet in `_counts`. Adding many at once takes a fraction of the time.
        self._successes: list[Success] = []
        self._runs: list[tuple[int, int]] = []
        self.load_seconds = 0.0  # Of the latest load.
        self.custom = CustomMetrics()

    def record_run(self, rows: int, ns: int) -> None:
        self._runs.append((rows, ns))
        if len(self._runs) >= _ADDED_AT_ONCE:
            self._add_recorded()

    def record_success(self, total_ns: int, queue_ns: int, input_ns: int, infer_ns: int, output_ns: int) -> None:
        self._successes.append((total_ns, queue_ns, input_ns, infer_ns, output_ns, time.time()))
        if len(self._successes) >= _ADDED_AT_ONCE:
            self._add_recorded()

    def _add_recorded(self) -> None:
        counts = self._counts
        with self._lock:
            successes, runs = self._successes[:], self._runs[:]
            del self._successes[: len(successes)], self._runs[: len(runs)]  # Other threads may have appended more.
            for rows, ns in runs:
                counts.runs_by_rows[rows] += 1
                counts.run_ns_by_rows[rows] += ns
            if successes:
                counts.add_successes(successes)

    def record_failure(self, reason: str, ns: int) -> None:
        counts = self._counts
        with self._lock:
            counts.failures[reason] += 1
            counts.failure_ns += ns
            counts.last_request = time.time()

    def record_cache_lookup(self, ns: int, *, is_hit: bool) -> None:
        counts = self._counts
        with self._lock:
            if is_hit:
                counts.cache_hits += 1
                counts.cache_hit_ns += ns
            else:
                counts.cache_misses += 1
                counts.cache_miss_ns += ns

    def counts(self) -> Counts:
        self._add_recorded()
        with self._lock:
            return deepcopy(self._counts)
