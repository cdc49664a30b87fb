"""What `bench` reports, as text. The terminal and the HTML page both show exactly this."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from trtserve.bench.results import (
    Benchmark,
    BenchmarkRun,
    closest_to_budget,
    describe_load,
    describe_traffic,
    latency_parts,
    meets_budget,
)
from trtserve.bench.statistics import Ratio
from trtserve.core.shapes import format_shapes
from trtserve.report.formatting import format_number

_PART_LABELS = {"late": "sent late", "h2d": "host to device", "d2h": "device to host"}


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    values: list[float] | None = None  # The numbers behind the cells, to sort by.


def is_single_run(result: Benchmark) -> bool:
    return not result.runs[1:] and result.latency_budget_ms is None


def searched_servers(result: Benchmark) -> bool:
    """Whether a search began with a local engine. Its served runs are then on trial servers."""
    return result.latency_budget_ms is not None and not result.runs[0].is_served


def first_runs(result: Benchmark) -> list[BenchmarkRun]:
    """Return the first run of each engine that the user gave."""
    found: dict[str, BenchmarkRun] = {}
    for run in result.runs[:1] if searched_servers(result) else result.runs:
        found.setdefault(run.engine, run)
    return list(found.values())


def engine_label(result: Benchmark, run: BenchmarkRun) -> str:
    if not searched_servers(result):
        return run.engine
    return f"served with {run.engine.removeprefix('serve ')}" if run.is_served else "engine alone"


def traffic_level(run: BenchmarkRun) -> float:
    """Return the rate or the concurrency, to order runs by."""
    return run.rate or run.concurrency or 0


def columns(result: Benchmark) -> list[Column]:
    """Return the table: a row for each run, or for each bin of a single run's histogram. Numbers come first."""
    if is_single_run(result):
        lows, highs, counts = map(list, zip(*result.histogram, strict=True))
        queries = Column("Queries", [f"{count:,}" for count in counts], counts)
        return [_numbers("From ms", lows), _numbers("To ms", highs), queries]
    runs = result.runs
    table = [
        Column("Batch", [str(each.batch) for each in runs], [each.batch for each in runs]),
        Column("Load", list(map(describe_traffic, runs)), list(map(traffic_level, runs))),
        _numbers("Queries/s", [each.queries_per_second for each in runs]),
        _numbers("Samples/s", [each.samples_per_second for each in runs]),
        _numbers("Mean ms", [each.latency_ms.mean for each in runs]),
        _numbers("p50 ms", [each.latency_ms.p50 for each in runs]),
        Column("p99 ms", [_p99(result, each) for each in runs], [each.latency_ms.p99 for each in runs]),
    ]
    if any(verdicts := [_verdict(result, index) for index in range(len(runs))]):
        table.append(Column("Verdict", verdicts))
    if searched_servers(result) or first_runs(result)[1:]:
        table.append(Column("Engine", [engine_label(result, each) for each in runs]))
    return table


def _numbers(title: str, values: list[float]) -> Column:
    return Column(title, list(map(format_number, values)), values)


def _p99(result: Benchmark, run: BenchmarkRun) -> str:
    """Add digits where rounding would put the figure on the other side of the budget."""
    p99, budget_ms = run.latency_ms.p99, result.latency_budget_ms or 0
    texts = format_number(p99), *(f"{p99:,.{digits}f}" for digits in range(1, 10))
    return next((each for each in texts if (float(each.replace(",", "")) > budget_ms) == (p99 > budget_ms)), texts[0])


def _verdict(result: Benchmark, index: int) -> str:
    run, budget_ms = result.runs[index], result.latency_budget_ms
    if any(check.run == index and check.regressions for check in result.baseline):
        return "regression"
    if run.failures:
        return "queries failed"
    if budget_ms is None:
        return "no regression" if result.baseline else ""
    if not meets_budget(run, budget_ms):
        return "over budget"
    if result.choice is not None and result.choice.run == index:
        return "chosen"
    return "unconfirmed" if result.choice is None and run.is_served else "within budget"


def figures(result: Benchmark) -> Iterator[tuple[str, str]]:
    """Yield the figures of a single run. Several runs have theirs in the table."""
    if is_single_run(result):
        queries, samples = format_number(result.queries_per_second), format_number(result.samples_per_second)
        yield "Throughput", f"{queries} queries/s, {samples} samples/s"
        yield "Latency, ms", ", ".join(f"{name} {format_number(ms)}" for name, ms in asdict(result.latency_ms).items())
        yield "Breakdown, ms", _breakdown(result) or "the server does not report its queue and compute times"


def _breakdown(run: BenchmarkRun) -> str:
    return ", ".join(f"{_PART_LABELS.get(name, name)} {format_number(ms)}" for name, ms in latency_parts(run).items())


def conditions(result: Benchmark) -> Iterator[tuple[str, str]]:
    """Yield what the figures rest on."""
    engines = first_runs(result)
    yield from (("Engine", _describe_engine(run)) for run in engines)
    shapes_differ = any(run.shapes != engines[0].shapes for run in engines)
    for run in engines if shapes_differ else engines[:1]:
        yield "Inputs", _describe_inputs(result, run) + f", for {run.engine}" * shapes_differ
    loop = "a closed loop" if result.rate is None else "an open loop"
    yield "Load", f"{describe_load(result) if is_single_run(result) else 'as in each row'}, in {loop}"
    yield "Duration", _describe_duration(result)
    yield _machine(result, engines)
    yield "Date", result.date


def _describe_engine(run: BenchmarkRun) -> str:
    precision = "precision unknown" if run.precision == "unknown" else run.precision
    return f"{run.engine} ({run.backend}, {precision}{', for timing only' * run.timing_only})"


def _describe_inputs(result: Benchmark, run: BenchmarkRun) -> str:
    batch = f" at batch {run.batch}" if any(each.batch != run.batch for each in result.runs) else ""
    origin = "generated" if run.generated_inputs else f"from {result.data or 'memory'}"
    return f"{format_shapes(run.shapes) or 'none'}{batch} ({origin})"


def _describe_duration(result: Benchmark) -> str:
    queries = _span(f"{count:,}" for count in sorted(each.queries for each in result.runs))
    seconds = _span(f"{seconds:,.2f}" for seconds in sorted(each.seconds for each in result.runs))
    rows = "" if is_single_run(result) else " for each row"
    rounds = "1 round" if result.rounds == 1 else f"{result.rounds} rounds, each"
    return f"{queries} queries in {seconds} s{rows}; {rounds} after {result.warm_up_seconds:g} s of warm-up"


def _span(ascending: Iterable[str]) -> str:
    texts = list(ascending)
    return texts[0] if texts[0] == texts[-1] else f"{texts[0]} to {texts[-1]}"


def _machine(result: Benchmark, engines: list[BenchmarkRun]) -> tuple[str, str]:
    machine = "; ".join(dict.fromkeys([result.machine, *(each.gpu for each in engines if each.gpu)]))
    if all(each.is_served for each in engines):
        return "Client machine", f"{machine}. The server does not report its own"
    if any(each.is_served for each in engines):
        return "Machine", f"{machine}. For a served model, this is only the client's"
    has_servers = any(each.is_served for each in result.runs)
    return "Machine", machine + ". The servers shared it with their client" * has_servers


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
    if result.choice is not None:
        yield (
            f"The best served throughput within a p99 of {result.latency_budget_ms:g} ms is "
            f"{format_number(result.samples_per_second)} samples/s, at a p99 of {_p99(result, result)} ms "
            f"({describe_load(result)}){'. To serve it:' if result.choice.commands else ''}"
        )
    elif result.latency_budget_ms is not None:
        yield from _missed_budget(result, result.latency_budget_ms)


def _ratio(ratio: Ratio) -> str:
    return f"{ratio.value:.2f}x" + ("" if ratio.low is None else f" (95%: {ratio.low:.2f} to {ratio.high:.2f})")


def _missed_budget(result: Benchmark, budget_ms: float) -> Iterator[str]:
    def cite(run: BenchmarkRun) -> str:
        server = f"{engine_label(result, run)}, " if searched_servers(result) and run.is_served else ""
        return f"{_p99(result, run)} ms ({server}{describe_load(run)})"

    budget, closest = f"a p99 of {budget_ms:g} ms", closest_to_budget(result.runs, budget_ms)
    if not closest.is_served:
        yield f"No setting meets {budget}, so no server was tried. The engine's lowest was {cite(closest)}"
        return
    within = [each for each in result.runs if meets_budget(each, budget_ms)]
    alone = [each for each in within if not each.is_served]
    subject = "No server that was tried" if alone else "No load that was tried"
    if any(each.is_served for each in within):
        yield (
            f"{subject} is confirmed to meet {budget}. The unconfirmed rows met it only in a short trial, "
            "and the trials that were repeated for longer missed it"
        )
    else:
        yield f"{subject} meets {budget}"
    if alone:
        yield f"The engine alone meets it, with {cite(min(alone, key=lambda each: each.latency_ms.p99))}"
    parts = f". Its mean latency in ms: {_breakdown(closest)}" if latency_parts(closest) else ""
    why = ", but queries failed" if closest.failures else parts
    yield f"The closest miss on a server had a p99 of {cite(closest)}{why}"
