"""Raw benchmark timings, and the results that are computed from them."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from trtserve.bench.statistics import Distribution, Ratio
from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array
from trtserve.core.version import VERSION

MAX_QUERIES = 5_000_000  # A round ends early at this count, since each query takes up to 48 bytes to record.
LATENCY_PARTS = ("late", "network", "queue", "h2d", "compute", "d2h")
_ROUNDING_SECONDS = 1e-9  # Evenly spaced arrivals fall exactly on an interval's bound.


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
    timing_only: bool = False
    gpu: str | None = None  # The GPU that a local engine ran on, with any DLA core.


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
    rounds: int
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
        machine: The processor of this machine. For a served model, it is the client's.
        date: When the benchmark ended, in ISO 8601.
        data: The path of the inputs, if they came from files.
        warnings: Those of all the runs, and of the engines.

    Example:
        result = trtserve.benchmark("model.engine", duration=0.1)
        print(result.queries_per_second, result.latency_ms.p99, result.warnings)
    """

    trtserve_version: str = VERSION
    machine: str
    date: str
    warm_up_seconds: float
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


def meets_budget(run: BenchmarkRun, budget_ms: float) -> bool:
    return run.latency_ms.p99 <= budget_ms and not run.failures


def closest_to_budget(runs: list[BenchmarkRun], budget_ms: float) -> BenchmarkRun:
    """Return the run that explains why a search found nothing: the best that missed, on a server if any was tried."""
    missed = [each for each in runs if not meets_budget(each, budget_ms)]
    return min(missed, key=lambda each: (not each.is_served, each.latency_ms.p99))


def latency_parts(run: BenchmarkRun) -> dict[str, float]:
    """Return the parts of the mean latency that were measured, in the order in which a query meets them."""
    return {name: ms for name in LATENCY_PARTS if (ms := getattr(run, f"{name}_ms")) is not None}


def describe_load(workload: Workload) -> str:
    return f"batch {workload.batch}, {describe_traffic(workload)}"


def describe_traffic(workload: Workload) -> str:
    if workload.rate is not None:
        return f"{workload.rate:g} a second{' at random' * workload.poisson}"
    streams = "stream" if workload.concurrency == 1 else "streams"
    return f"{workload.concurrency} {'in flight' if workload.is_served else streams}"
