"""The terminal output of `bench`."""

from collections.abc import Iterator
from dataclasses import asdict

from rich.console import RenderableType

from trtserve.bench.results import Benchmark, describe_load, latency_parts
from trtserve.core.text import printable
from trtserve.report import terminal
from trtserve.report.bench_page import COLUMNS, cells, conclusions, describe_backend, describe_inputs
from trtserve.report.formatting import format_number

_BAR_WIDTH = 36
_PART_LABELS = {"late": "sent late", "h2d": "host to device", "d2h": "device to host"}


def show_benchmark(result: Benchmark) -> None:
    parts = list(_several_runs(result) if result.runs[1:] else _single_run(result))
    lines = [*conclusions(result), *(f"  {command}" for command in (result.choice.commands if result.choice else ()))]
    terminal.show(*parts, *([""] if lines else []))
    print(*map(printable, lines), sep="\n", end="\n" if lines else "")  # Not wrapped, so that commands can be copied.


def _single_run(result: Benchmark) -> Iterator[RenderableType]:
    block, tallest = terminal.bar_block(), max(count for *_, count in result.histogram)
    bins = [
        (format_number(low), format_number(high), f"{count:,}", block * -(-_BAR_WIDTH * count // tallest))
        for low, high, count in result.histogram
    ]
    yield terminal.table(("From ms", "To ms", "Queries", ""), bins, numeric=3)
    yield ""
    parts = [f"{_PART_LABELS.get(name, name)} {format_number(ms)}" for name, ms in latency_parts(result).items()]
    queries, samples = format_number(result.queries_per_second), format_number(result.samples_per_second)
    rows = [
        ("Engine", f"{result.engine} ({describe_backend(result)})"),
        ("Inputs", describe_inputs(result)),
        ("Load", f"{describe_load(result)}; {result.queries:,} queries in {result.seconds:.1f} s"),
        ("Throughput", f"{queries} queries/s, {samples} samples/s"),
        ("Latency, ms", ", ".join(f"{name} {format_number(ms)}" for name, ms in asdict(result.latency_ms).items())),
        ("Breakdown, ms", ", ".join(parts) or "the server does not report its queue and compute times"),
    ]
    yield terminal.facts(rows)


def _several_runs(result: Benchmark) -> Iterator[RenderableType]:
    engines = [("Engine", f"{each.engine} ({describe_backend(each)})") for each in result.runs]
    engines = list(dict.fromkeys(engines))
    rows = [(*cells(each), *[each.engine] * bool(engines[1:])) for each in result.runs]
    yield terminal.table((*COLUMNS, *["Engine"] * bool(engines[1:])), rows, numeric=len(COLUMNS))
    yield ""
    # The other engines of a search are its trial servers.
    yield terminal.facts([*(engines[:1] if result.latency_budget_ms else engines), ("Inputs", describe_inputs(result))])
