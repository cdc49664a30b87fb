"""The HTML report of `bench`, and the table cells and conclusions that the terminal output shares with it."""

import math
from collections.abc import Iterator
from pathlib import Path

from trtserve.bench.results import Benchmark, BenchmarkRun, describe_load, describe_traffic
from trtserve.bench.statistics import Ratio
from trtserve.core.shapes import format_shapes
from trtserve.report.formatting import format_number
from trtserve.report.page import write_page

COLUMNS = ("Batch", "Load", "Queries/s", "Samples/s", "Mean ms", "p50 ms", "p99 ms")


def cells(run: BenchmarkRun) -> tuple[str, ...]:
    """Return a run's row under `COLUMNS`."""
    latency = run.latency_ms
    numbers = run.queries_per_second, run.samples_per_second, latency.mean, latency.p50, latency.p99
    return str(run.batch), describe_traffic(run), *map(format_number, numbers)


def describe_inputs(result: Benchmark) -> str:
    origin = "generated" if result.generated_inputs else f"from {result.data or 'memory'}"
    return f"{format_shapes(result.shapes) or 'none'} ({origin})"


def describe_backend(run: BenchmarkRun) -> str:
    return run.backend if run.precision == "unknown" else f"{run.backend}, {run.precision}"


def conclusions(result: Benchmark) -> Iterator[str]:
    is_sweep = len(set(map(describe_load, result.runs))) > 1
    for each in result.comparisons:
        run, first = result.runs[each.run], result.runs[each.against]
        load = f" ({describe_load(run)})" if is_sweep else ""
        clear = "" if each.samples_per_second.is_significant or each.p50.is_significant else ": no clear difference"
        yield (
            f"{run.engine} against {first.engine}{load}: {_ratio(each.samples_per_second)} the throughput, "
            f"{_ratio(each.p50)} the median latency{clear}"
        )
    for check in result.baseline:
        run = result.runs[check.run]
        label = f"{run.engine}, {describe_load(run)}" if result.runs[1:] else run.engine
        yield (
            f"{label} against the baseline: {_ratio(check.queries_per_second)} the throughput, "
            f"{_ratio(check.p50)} the median latency: "
            + (f"REGRESSION, {' and '.join(check.regressions)}" if check.regressions else "no regression")
        )
    if result.latency_budget_ms is not None:
        yield _budget_conclusion(result)


def _budget_conclusion(result: Benchmark) -> str:
    budget = f"a p99 of {result.latency_budget_ms:g} ms"
    if result.choice is None:
        served = [each for each in result.runs if each.is_served]
        lowest = format_number(min(each.latency_ms.p99 for each in served or result.runs))
        return f"No setting meets {budget}. The lowest was {lowest} ms: raise the budget, or build in FP16 or INT8"
    return (
        f"The best throughput within {budget} is {format_number(result.samples_per_second)} samples/s, at a p99 of "
        f"{format_number(result.latency_ms.p99)} ms, with {result.concurrency} request(s) of batch {result.batch} "
        f"in flight{'. To serve it:' if result.choice.commands else ''}"
    )


def _ratio(ratio: Ratio) -> str:
    return f"{ratio.value:.2f}x" + ("" if ratio.low is None else f" (95%: {ratio.low:.2f} to {ratio.high:.2f})")


def write_bench_page(path: Path, result: Benchmark) -> None:
    runs, budget_ms = result.runs, result.latency_budget_ms
    # Each line follows the option that was swept over more values.
    along_batch = len({each.batch for each in runs}) > len(set(map(_traffic, runs)))
    lines: dict[str, list[BenchmarkRun]] = {}
    for run in sorted(runs, key=lambda each: (each.batch, _traffic(each))):
        is_trial = budget_ms is not None and run.is_served != runs[0].is_served
        by_traffic = not is_trial and (along_batch or (budget_ms is not None and not run.is_served))
        lines.setdefault(f"{run.engine}, {describe_traffic(run) if by_traffic else f'batch {run.batch}'}", []).append(
            run
        )
    write_page(
        path,
        "bench.html",
        result=result,
        chosen=result.choice and runs[result.choice.run],
        lines=lines,
        x_ticks=_ticks(max(each.samples_per_second for each in runs)),
        y_ticks=_ticks(max(budget_ms or 0, *(each.latency_ms.p99 for each in runs))),
        columns=COLUMNS,
        conclusions=list(conclusions(result)),
        inputs=describe_inputs(result),
        describe_backend=describe_backend,
        describe_load=describe_load,
        cells=cells,
        format_number=format_number,
    )


def _traffic(run: BenchmarkRun) -> float:
    return run.rate or run.concurrency or 0


def _ticks(highest: float) -> list[float]:
    """Return about five round axis values, from 0 to at least `highest`."""
    power = 10.0 ** math.floor(math.log10((highest or 1) / 5))
    step = next(each * power for each in (1, 2, 5, 10) if 5 * each * power >= highest)
    return [index * step for index in range(max(1, math.ceil(highest / step)) + 1)]
