"""Compute a run's figures from its timings, and warn where they may be unreliable."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from trtserve.bench.results import (
    LATENCY_PARTS,
    MAX_QUERIES,
    BaselineCheck,
    BenchmarkRun,
    Block,
    Recording,
    Workload,
    describe_load,
    latency_parts,
)
from trtserve.bench.statistics import Distribution, histogram
from trtserve.core.errors import ExecutionError
from trtserve.core.option_names import option
from trtserve.core.tensors import Array

_BLOCKS, _MIN_BLOCK_QUERIES, _FEW_QUERIES = 10, 3, 100
_MAX_SPREAD, _MAX_DRIFT = 0.1, 0.15
_BUSY_GENERATOR, _HOST_SHARE, _KEEPING_UP = 0.75, 0.3, 0.9
_GIL_BOUND_MS = 0.05  # Streams whose runs are shorter than this mostly wait for the GIL.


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
    breakdown: dict[str, Any] = {f"{name}_ms": parts.get(name) for name in LATENCY_PARTS}
    run = BenchmarkRun(
        **vars(workload) | breakdown,
        queries=len(latencies),
        seconds=seconds,
        rounds=len(rounds),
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
    """Yield one warning of each kind, from the slowest run that has it: its duration is enough for the others."""
    found = [(run, each) for run in runs for each in run.warnings]
    found += [(runs[check.run], each) for check in checks for each in check.warnings]
    kinds: dict[str, list[tuple[BenchmarkRun, str]]] = {}
    for run, warning in found:
        kinds.setdefault(re.sub(r"[\d,]+", "", warning.partition(":")[0]), []).append((run, warning))
    has_several_engines = len({each.engine for each in runs}) > 1
    for alike in kinds.values():
        (run, warning), *others = sorted(alike, key=lambda each: _query_rate(each[0]))
        label = f"{run.engine}, " * has_several_engines + describe_load(run)
        more = f" (likewise in {len(others)} more)" if others else ""
        yield f"{label}{more}: {warning}" if runs[1:] else warning


def _query_rate(run: BenchmarkRun) -> float:
    return max(run.queries_per_second, run.queries / run.seconds)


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
        longer = option("duration", max(1, round(2 * _FEW_QUERIES / _query_rate(run))))
        yield f"p99 is just the slowest query, of only {run.queries}: {longer} would give {2 * _FEW_QUERIES} or so"
    if run.queries >= MAX_QUERIES:
        yield f"a round ends at {MAX_QUERIES:,} queries, so it may have lasted less than {option('duration')}"
    if len(run.blocks) < _MIN_BLOCK_QUERIES:
        return
    figure = "throughput" if run.rate is None else "median latency"
    values = np.array([each.queries_per_second if run.rate is None else each.p50_ms for each in run.blocks])
    third = len(values) // 3
    drift, spread = values[-third:].mean() / values[:third].mean() - 1, values.std() / values.mean()
    if abs(drift) > _MAX_DRIFT:
        got_faster = (drift > 0) == (run.rate is None)  # Only then can a longer warm-up help.
        remedy = f"Give a longer {option('warm_up')}" if got_faster else "Check for other busy processes or throttling"
        change = f"{'rose' if drift > 0 else 'fell'} by {abs(drift):.0%}"
        yield f"the results are unstable: the {figure} {change} during the run. {remedy}"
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
        yield f"the host is the bottleneck: the GPU idles for {host:.0%} of each run"
    if not run.is_served and streams > 1 and 1000 / run.queries_per_second < _GIL_BOUND_MS:
        yield "the load generator is the bottleneck: runs this short mostly wait for Python's GIL"


def _offered_rate(rounds: Sequence[Recording]) -> float:
    """Return the rate at which queries were really sent. With Poisson arrivals it differs from the requested one."""
    queries = sum(int(each.kept.sum()) + each.failures.total() for each in rounds)
    return queries / sum(each.window[1] - each.window[0] for each in rounds)
