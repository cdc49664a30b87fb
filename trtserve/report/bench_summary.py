"""The table cells and conclusions of a benchmark, for both the terminal and the HTML report."""

from collections.abc import Iterator

from trtserve.bench.results import Benchmark, BenchmarkRun, describe_load, describe_traffic
from trtserve.bench.statistics import Ratio
from trtserve.core.shapes import format_shapes
from trtserve.report.formatting import format_number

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
