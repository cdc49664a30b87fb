"""The HTML report of `bench`: a plot of latency against throughput."""

import math
from pathlib import Path

from trtserve.bench.results import Benchmark, BenchmarkRun, describe_load, describe_traffic
from trtserve.report.bench_summary import COLUMNS, cells, conclusions, describe_backend, describe_inputs
from trtserve.report.formatting import format_number
from trtserve.report.page import write_page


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
