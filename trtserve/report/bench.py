"""The terminal output of `bench`."""

from trtserve.bench.results import Benchmark
from trtserve.core.text import printable
from trtserve.report import terminal
from trtserve.report.bench_text import Column, columns, conclusions, conditions, figures, is_single_run

_BAR_WIDTH = 36


def show_benchmark(result: Benchmark) -> None:
    shown = columns(result) + ([_bars(result)] if is_single_run(result) else [])
    rows = zip(*(each.cells for each in shown), strict=True)
    table = terminal.table([each.title for each in shown], rows, numeric=sum(bool(each.values) for each in shown))
    lines = [*conclusions(result), *(f"  {command}" for command in (result.choice.commands if result.choice else ()))]
    terminal.show(table, "", terminal.facts([*conditions(result), *figures(result)]), *([""] if lines else []))
    print(*map(printable, lines), sep="\n", end="\n" if lines else "")  # Not wrapped, so that commands can be copied.


def _bars(result: Benchmark) -> Column:
    block, counts = terminal.bar_block(), [count for *_, count in result.histogram]
    return Column("", [block * -(-_BAR_WIDTH * count // max(counts)) for count in counts])
