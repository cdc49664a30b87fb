"""From recordings to figures, and the reasons to doubt them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from trtserve.bench.recording import MAX_QUERIES, Recording
from trtserve.bench.statistics import Distribution, histogram
from trtserve.core.errors import ExecutionError
from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array

_BLOCKS, _LEAST_IN_A_BLOCK = 10, 3
_FEW_QUERIES = 100
_UNSTEADY, _DRIFT = 0.1, 0.15
_BUSY_GENERATOR, _HOST_SHARE, _KEEPING_UP = 0.75, 0.3, 0.9
_PYTHON_BOUND_MS = 0.05  # Of a run for each stream. Below it, the streams mostly wait for the interpreter's lock.


@dataclass(frozen=True, kw_only=True)
class Load:
    batch: int | None = None  # None for the inputs as they are.
    concurrency: int | None = None  # Streams, or requests in flight. None in an open loop.
    rate: float | None = None
    poisson: bool = False


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What was measured."""

    engine: str
    backend: str
    precision: str
    shapes: dict[str, Shape]  # Of the first request.
    generated_inputs: bool
    batch: int  # The samples in a query.
    concurrency: int | None
    rate: float | None
    is_served: bool
    poisson: bool = False


@dataclass(frozen=True, kw_only=True)
class Result:
    setting: Setting
    queries: int
    seconds: float
    queries_per_second: float
    latency_ms: Distribution
    parts_ms: dict[str, float]  # Means.
    failures: dict[str, int]
    blocks: list[tuple[float, float]]  # The rate and the median of each round, or of each stretch of a single one.
    histogram: list[tuple[float, float, int]]
    warnings: list[str] = field(default_factory=list)

    @property
    def samples_per_second(self) -> float:
        return self.queries_per_second * self.setting.batch


def summarize(setting: Setting, rounds: Sequence[Recording]) -> Result:
    failures = sum((each.failures for each in rounds), Counter[str]())
    if not all(each.kept.any() for each in rounds):
        why = f" ({failures.most_common(1)[0][0]})" if failures else ""
        raise ExecutionError(f"{setting.engine} answered no query after the warm-up{why}: lower the load")
    latencies = np.concatenate([each.latency_ms for each in rounds])
    seconds = sum(each.window[1] - each.window[0] for each in rounds)
    count = 1 if rounds[1:] else min(_BLOCKS, len(latencies) // _LEAST_IN_A_BLOCK // (setting.concurrency or 1)) or 1
    result = Result(
        setting=setting,
        queries=len(latencies),
        seconds=seconds,
        queries_per_second=sum(each.queries_between(*each.window) for each in rounds) / seconds,
        latency_ms=Distribution.of(latencies),
        parts_ms=_mean_parts(setting, rounds, latencies),
        failures=dict(failures.most_common(10)),
        blocks=[block for each in rounds for block in _blocks(each, count)],
        histogram=histogram(latencies),
    )
    result.warnings.extend((*_doubts(result, failures), *_bottlenecks(result, rounds)))
    return result


def _mean_parts(setting: Setting, rounds: Sequence[Recording], latencies: Array) -> dict[str, float]:
    known = [
        each.mean_parts_ms | {name: times[each.kept].mean() for name, times in each.parts_ms.items()} for each in rounds
    ]
    weights, names = [each.kept.sum() for each in rounds], set(known[0]).intersection(*known)
    parts = {name: float(np.average([each[name] for each in known], weights=weights)) for name in sorted(names)}
    if not setting.is_served:
        parts.pop("enqueue", None)  # It overlaps the others.
        return parts or {"compute": float(latencies.mean())}
    return parts | ({"network": max(0, float(latencies.mean()) - sum(parts.values()))} if "queue" in parts else {})


def _blocks(recording: Recording, count: int) -> Iterator[tuple[float, float]]:
    starts, latencies = recording.starts[recording.kept], recording.latency_ms
    for start, end in pairwise(np.linspace(*recording.window, count + 1).tolist()):
        within = latencies[(start <= starts) & (starts < end)]
        rate = max(recording.queries_between(start, end), 1e-9) / (end - start)
        yield rate, float(np.median(within if len(within) else latencies))


def _doubts(result: Result, failures: Counter[str]) -> Iterator[str]:
    if failures:
        counts = f"{failures.total():,} of {failures.total() + result.queries:,} queries failed"
        yield f"{counts}, and the figures leave them out; mostly {failures.most_common(1)[0][0]}"
    if result.queries < _FEW_QUERIES:
        yield f"with only {result.queries} queries, p99 is just the slowest: give a longer --duration"
    if result.queries >= MAX_QUERIES:
        yield f"a round ends at {MAX_QUERIES:,} queries, so it may have lasted less than --duration"
    if len(result.blocks) < _LEAST_IN_A_BLOCK:
        return
    rates, medians = np.transpose(result.blocks)
    figure, values = ("throughput", rates) if result.setting.rate is None else ("median latency", medians)
    third = len(values) // 3
    drift, spread = values[-third:].mean() / values[:third].mean() - 1, values.std() / values.mean()
    if abs(drift) > _DRIFT:
        yield (
            f"the figures are unsteady: the {figure} {'rose' if drift > 0 else 'fell'} by {abs(drift):.0%} meanwhile. "
            "Give a longer --warm-up, and look for other work or for throttling"
        )
    elif spread > _UNSTEADY:
        yield f"the figures are unsteady: the {figure} varies by {spread:.0%}. Stop other work, or measure for longer"


def _bottlenecks(result: Result, rounds: Sequence[Recording]) -> Iterator[str]:
    setting, parts, mean = result.setting, result.parts_ms, result.latency_ms.mean
    streams, share = setting.concurrency or 1, max(each.generator_share for each in rounds)
    if share > _BUSY_GENERATOR:
        yield f"the load generator is the bottleneck: it kept its core {share:.0%} busy, and the server may do more"
    elif parts.get("late", 0) > _HOST_SHARE * mean:
        yield f"the load generator is the bottleneck: its requests left {parts['late']:.3g} ms late, which is counted"
    elif setting.rate and result.queries_per_second < _KEEPING_UP * _offered(rounds) and result.queries > _BLOCKS:
        yield f"the server does not keep up with {setting.rate:g} queries a second, so latency grows with --duration"
    if "h2d" in parts and streams == 1 and (host := 1 - sum(parts.values()) / mean) > _HOST_SHARE:
        yield f"the host is the bottleneck: the GPU idles for {host:.0%} of each run. Try more --streams, or a batch"
    if not setting.is_served and streams > 1 and 1000 / result.queries_per_second < _PYTHON_BOUND_MS:
        yield "the load generator is the bottleneck: runs this short mostly wait for Python's lock. Try a larger batch"


def _offered(rounds: Sequence[Recording]) -> float:
    """Random arrivals do not come at quite the rate that was asked for."""
    queries = sum(int(each.kept.sum()) + each.failures.total() for each in rounds)
    return queries / sum(each.window[1] - each.window[0] for each in rounds)
