"""Raw benchmark timings, the results that are computed from them, and warnings about their reliability."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from trtserve.bench.statistics import Distribution, Ratio, histogram
from trtserve.core.errors import ExecutionError
from trtserve.core.option_names import option
from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array
from trtserve.core.version import VERSION

MAX_QUERIES = 5_000_000  # A round ends early at this count, since each query takes up to 48 bytes to record.
_LATENCY_PARTS = ("late", "network", "queue", "h2d", "compute", "d2h")
_ROUNDING_SECONDS = 1e-9  # Evenly spaced arrivals fall exactly on an interval's bound.
_BLOCKS, _MIN_BLOCK_QUERIES, _FEW_QUERIES = 10, 3, 100
_MAX_SPREAD, _MAX_DRIFT = 0.1, 0.15
_BUSY_GENERATOR, _HOST_SHARE, _KEEPING_UP = 0.75, 0.3, 0.9
_GIL_BOUND_MS = 0.05  # Streams whose runs are shorter than this mostly wait for the GIL.


@dataclass(frozen=True, kw_only=True)
class RoundLength:
    """The length of a round: after the warm-up, at least `seconds`, and at least `min_queries` for each stream."""

    warm_up_seconds: float
    seconds: float
    min_queries: int = 3


@dataclass(frozen=True, kw_only=True)
class Recording:
    """The timings of one round's successful queries that ended after the warm-up, in seconds from the round's start."""

    starts: Array  # In an open loop, the scheduled send times.
    ends: Array
    window: tuple[float, float]  # From the end of the warm-up to the end of the full load.
    dropped: int = 0  # The number of queries that ended during the warm-up.
    is_open: bool = False
    parts_ms: dict[str, Array] = field(default_factory=dict)  # The latency breakdown of each query.
    mean_parts_ms: dict[str, float] = field(default_factory=dict)  # The parts for which only a mean is known.
    failures: Counter[str] = field(default_factory=Counter)  # By error message, after the warm-up.
    generator_share: float = 0  # The fraction of a core that the load generator used.

    @property
    def kept(self) -> Array:
        """A mask of the queries that started after the warm-up."""
        return self.starts >= self.window[0]

    @property
    def latency_ms(self) -> Array:
        latencies: Array = 1000 * (self.ends - self.starts)[self.kept]
        return latencies

    def queries_between(self, start: float, end: float) -> float:
        """Count the queries in an interval.

        In a closed loop, a query that crosses a bound counts in proportion, or the error could reach the concurrency.
        In an open loop it may only be queued there, so it counts at its end time minus the lowest latency. That shift
        covers a server whose first response comes long after the warm-up.
        """
        if self.is_open:
            ends = self.ends - np.min(self.ends - self.starts) + _ROUNDING_SECONDS
            return float(np.count_nonzero((start < ends) & (ends <= end)))
        overlap = np.minimum(self.ends, end) - np.maximum(self.starts, start)
        across = overlap > 0
        return float(np.sum(overlap[across] / (self.ends - self.starts)[across]))


@dataclass(frozen=True, kw_only=True)
class Load:
    """The load to generate: a closed loop has `concurrency`, and an open loop has `rate`."""

    batch: int | None = None  # None keeps the inputs' own batch size.
    concurrency: int | None = None
    rate: float | None = None
    poisson: bool = False


@dataclass(frozen=True, kw_only=True)
class Workload:
    """An engine, with the inputs and the load that it is measured under."""

    engine: str
    backend: str
    precision: str
    shapes: dict[str, Shape]  # The first request's.
    generated_inputs: bool
    batch: int
    concurrency: int | None
    rate: float | None
    is_served: bool
    poisson: bool = False


@dataclass(frozen=True)
class Block:
    """One round, or one interval of a single round. Noise is estimated from the differences between blocks."""

    queries_per_second: float
    p50_ms: float


@dataclass(frozen=True, kw_only=True)
class BenchmarkRun(Workload):
    """The measurement of one engine under one load. A query is a request, and a sample is one item of its batch.

    Attributes:
        latency_ms: Has `min`, `mean`, `p50`, `p90`, `p95`, `p99` and `max`.
        late_ms, network_ms, queue_ms, h2d_ms, compute_ms, d2h_ms: The parts of the mean latency, or None.
        failures: The number of failed queries, by error message. The other figures exclude them.
        histogram: The lower bound, upper bound and count of each latency bin. It is not in the JSON report.

    Example:
        for run in trtserve.benchmark("model.engine", batch=[1, 4], duration=0.1).runs:
            print(run.batch, run.samples_per_second, run.latency_ms.p99)
    """

    queries: int
    seconds: float
    queries_per_second: float
    samples_per_second: float
    latency_ms: Distribution
    late_ms: float | None
    network_ms: float | None
    queue_ms: float | None
    h2d_ms: float | None
    compute_ms: float | None
    d2h_ms: float | None
    failures: dict[str, int]
    warnings: list[str]
    blocks: list[Block] = field(repr=False)
    histogram: list[tuple[float, float, int]] = field(repr=False)


@dataclass(frozen=True)
class EngineComparison:
    """One engine relative to the first, under the same load. `run` and `against` are indices into `Benchmark.runs`.

    Each ratio has a `value`, a 95% confidence interval from `low` to `high`, and `is_significant`.

    Example:
        (comparison,) = trtserve.benchmark(["model.engine", "int8.engine"], duration=0.1, warm_up=0).comparisons
        print(comparison.samples_per_second.value, comparison.p50.is_significant)
    """

    run: int
    against: int
    samples_per_second: Ratio
    p50: Ratio


@dataclass(frozen=True)
class BaselineCheck:
    """One run relative to its baseline. `run` is an index into `Benchmark.runs`. It passed if `regressions` is empty.

    Example:
        before = trtserve.benchmark("model.engine", duration=0.1)
        (check,) = trtserve.benchmark("model.engine", duration=0.1, baseline=before).baseline
        print(check.queries_per_second.value, check.regressions)
    """

    run: int
    queries_per_second: Ratio
    p50: Ratio
    regressions: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class TuningChoice:
    """The settings that gave the most throughput within a latency budget.

    Attributes:
        run: The index into `Benchmark.runs` of their measurement, whose `concurrency` is the load that they sustain.
        contexts, max_batch: The server options to use. Both are None if the search was on a running server.
        commands: The shell commands that serve the engine with these options.

    Example:
        result = trtserve.benchmark("grpc://localhost:8001/model", latency_budget=500, concurrency=[1, 2], duration=0.1)
        if result.choice is not None:
            print(result.runs[result.choice.run].concurrency)
    """

    run: int
    contexts: int | None = None
    max_batch: int | None = None
    commands: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Benchmark(BenchmarkRun):
    """The result of `benchmark`. Its attributes are the keys of `trtserve bench --json`.

    It repeats the figures of the first run, or of the run that a latency budget search chose.

    Attributes:
        runs: Every measurement, ordered by load and then by engine.
        passed: False after a regression against the baseline, or if no setting met the latency budget.
        data: The path of the inputs, if they came from files.
        warnings: Those of all the runs, and of the engines.

    Example:
        result = trtserve.benchmark("model.engine", duration=0.1)
        print(result.queries_per_second, result.latency_ms.p99, result.warnings)
    """

    trtserve_version: str = VERSION
    machine: str
    data: str | None
    passed: bool
    runs: list[BenchmarkRun] = field(repr=False)
    comparisons: list[EngineComparison]
    baseline: list[BaselineCheck]
    latency_budget_ms: float | None
    choice: TuningChoice | None
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report, as `trtserve bench --json` prints it and as `baseline` reads it."""
        document: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        for run in (document, *document["runs"]):
            del run["histogram"]
        return document


def latency_parts(run: BenchmarkRun) -> dict[str, float]:
    """Return the parts of the mean latency that were measured, in the order in which a query meets them."""
    return {name: ms for name in _LATENCY_PARTS if (ms := getattr(run, f"{name}_ms")) is not None}


def describe_load(workload: Workload) -> str:
    return f"batch {workload.batch}, {describe_traffic(workload)}"


def describe_traffic(workload: Workload) -> str:
    if workload.rate is not None:
        return f"{workload.rate:g} a second{' at random' * workload.poisson}"
    streams = "stream" if workload.concurrency == 1 else "streams"
    return f"{workload.concurrency} {'in flight' if workload.is_served else streams}"


def summarize(workload: Workload, rounds: Sequence[Recording]) -> BenchmarkRun:
    failures = sum((each.failures for each in rounds), Counter[str]())
    if not all(each.kept.any() for each in rounds):
        why = f" ({failures.most_common(1)[0][0]})" if failures else ""
        raise ExecutionError(f"{workload.engine} answered no query after the warm-up{why}: lower the load")
    latencies = np.concatenate([each.latency_ms for each in rounds])
    seconds = float(sum(each.window[1] - each.window[0] for each in rounds))
    count = 1 if rounds[1:] else min(_BLOCKS, len(latencies) // _MIN_BLOCK_QUERIES // (workload.concurrency or 1)) or 1
    rate = sum(each.queries_between(*each.window) for each in rounds) / seconds
    parts = _mean_parts(workload, rounds, latencies)
    breakdown: dict[str, Any] = {f"{name}_ms": parts.get(name) for name in _LATENCY_PARTS}
    run = BenchmarkRun(
        **vars(workload) | breakdown,
        queries=len(latencies),
        seconds=seconds,
        queries_per_second=rate,
        samples_per_second=rate * workload.batch,
        latency_ms=Distribution.of(latencies),
        failures=dict(failures.most_common(10)),
        warnings=[],
        blocks=[block for each in rounds for block in _blocks(each, count)],
        histogram=histogram(latencies),
    )
    run.warnings.extend((*_reliability_warnings(run, failures), *_bottleneck_warnings(run, rounds)))
    return run


def merged_warnings(runs: Sequence[BenchmarkRun], checks: Sequence[BaselineCheck]) -> Iterator[str]:
    """Yield one warning of each kind, labeled with the first run that has it."""
    found = [(run, each) for run in runs for each in run.warnings]
    found += [(runs[check.run], each) for check in checks for each in check.warnings]
    kinds: dict[str, list[tuple[BenchmarkRun, str]]] = {}
    for run, warning in found:
        kinds.setdefault(re.sub(r"[\d,]+", "", warning.partition(":")[0]), []).append((run, warning))
    has_several_engines = len({each.engine for each in runs}) > 1
    for (run, warning), *others in kinds.values():
        label = f"{run.engine}, " * has_several_engines + describe_load(run)
        more = f" (likewise in {len(others)} more)" if others else ""
        yield f"{label}{more}: {warning}" if runs[1:] else warning


def _mean_parts(workload: Workload, rounds: Sequence[Recording], latencies: Array) -> dict[str, float]:
    known = [
        each.mean_parts_ms | {name: times[each.kept].mean() for name, times in each.parts_ms.items()} for each in rounds
    ]
    weights, names = [each.kept.sum() for each in rounds], set(known[0]).intersection(*known)
    parts = {name: float(np.average([each[name] for each in known], weights=weights)) for name in sorted(names)}
    if not workload.is_served:
        return parts or {"compute": float(latencies.mean())}
    return parts | ({"network": max(0, float(latencies.mean()) - sum(parts.values()))} if "queue" in parts else {})


def _blocks(recording: Recording, count: int) -> Iterator[Block]:
    starts, latencies = recording.starts[recording.kept], recording.latency_ms
    for start, end in pairwise(np.linspace(*recording.window, count + 1).tolist()):
        within = latencies[(start <= starts) & (starts < end)]
        rate = max(recording.queries_between(start, end), 1e-9) / (end - start)
        yield Block(rate, float(np.median(within if len(within) else latencies)))


def _reliability_warnings(run: BenchmarkRun, failures: Counter[str]) -> Iterator[str]:
    if failures:
        counts = f"{failures.total():,} of {failures.total() + run.queries:,} queries failed"
        yield f"{counts}, and the results exclude them; mostly {failures.most_common(1)[0][0]}"
    if run.queries < _FEW_QUERIES:
        yield f"p99 is just the slowest query, of only {run.queries}: give a longer {option('duration')}"
    if run.queries >= MAX_QUERIES:
        yield f"a round ends at {MAX_QUERIES:,} queries, so it may have lasted less than {option('duration')}"
    if len(run.blocks) < _MIN_BLOCK_QUERIES:
        return
    figure = "throughput" if run.rate is None else "median latency"
    values = np.array([each.queries_per_second if run.rate is None else each.p50_ms for each in run.blocks])
    third = len(values) // 3
    drift, spread = values[-third:].mean() / values[:third].mean() - 1, values.std() / values.mean()
    if abs(drift) > _MAX_DRIFT:
        yield (
            f"the results are unstable: the {figure} {'rose' if drift > 0 else 'fell'} by {abs(drift):.0%} during the "
            f"run. Give a longer {option('warm_up')}, and check for other busy processes or for throttling"
        )
    elif spread > _MAX_SPREAD:
        yield f"the results are unstable: the {figure} varies by {spread:.0%}. Stop other work, or measure for longer"


def _bottleneck_warnings(run: BenchmarkRun, rounds: Sequence[Recording]) -> Iterator[str]:
    parts, mean = latency_parts(run), run.latency_ms.mean
    streams, share = run.concurrency or 1, max(each.generator_share for each in rounds)
    if share > _BUSY_GENERATOR:
        yield f"the load generator is the bottleneck: it kept its core {share:.0%} busy, so the server may be faster"
    elif (run.late_ms or 0) > _HOST_SHARE * mean:
        yield f"the load generator is the bottleneck: it sent requests {run.late_ms:.3g} ms late, which adds to latency"
    elif run.rate and run.queries_per_second < _KEEPING_UP * _offered_rate(rounds) and run.queries > _BLOCKS:
        yield f"the server does not keep up with {run.rate:g} queries a second, so latency grows throughout the run"
    if "h2d" in parts and streams == 1 and (host := 1 - sum(parts.values()) / mean) > _HOST_SHARE:
        remedy = f"Raise {option('concurrency')} or {option('batch')}"
        yield f"the host is the bottleneck: the GPU idles for {host:.0%} of each run. {remedy}"
    if not run.is_served and streams > 1 and 1000 / run.queries_per_second < _GIL_BOUND_MS:
        yield "the load generator is the bottleneck: runs this short mostly wait for Python's GIL. Try a larger batch"


def _offered_rate(rounds: Sequence[Recording]) -> float:
    """Return the rate at which queries were really sent. With Poisson arrivals it differs from the requested one."""
    queries = sum(int(each.kept.sum()) + each.failures.total() for each in rounds)
    return queries / sum(each.window[1] - each.window[0] for each in rounds)
