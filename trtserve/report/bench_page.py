"""The HTML report of `bench`."""

from operator import gt
from pathlib import Path
from typing import Any

from trtserve.bench.results import Benchmark, BenchmarkRun, describe_load, describe_traffic
from trtserve.core.text import printable
from trtserve.report import bench_text
from trtserve.report.formatting import csv_line
from trtserve.report.names import abbreviate
from trtserve.report.page import write_page

_NAME_WIDTH, _TITLE_WIDTH = 28, 64


def write_bench_page(path: Path, result: Benchmark) -> None:
    columns, is_single = bench_text.columns(result), bench_text.is_single_run(result)
    engines = [run.engine for run in bench_text.first_runs(result)]
    labels = [printable(bench_text.engine_label(result, run)) for run in result.runs]
    names = labels if bench_text.searched_servers(result) else abbreviate(labels, _NAME_WIDTH)
    # A spreadsheet needs plain numbers. The load keeps its unit, which differs between rows.
    saved = [each.cells if each.values is None or each.title == "Load" else each.values for each in columns]
    write_page(
        path,
        "bench.html",
        result=result,
        title=f"{len(engines)} engines" if engines[1:] else abbreviate(engines, _TITLE_WIDTH)[0],
        conclusions=list(bench_text.conclusions(result)),
        figures=list(bench_text.figures(result)),
        conditions=list(bench_text.conditions(result)),
        is_single=is_single,
        columns=columns,
        names=names,
        data={
            "sortKeys": [each.values or each.cells for each in columns],
            "csvHeader": csv_line(each.title for each in columns),
            "csvRows": list(map(csv_line, zip(*saved, strict=True))),
            "plot": _histogram(result, columns) if is_single else _latency_against_throughput(result, names),
        },
    )


def _histogram(result: Benchmark, columns: list[bench_text.Column]) -> dict[str, Any]:
    percentiles = {name: getattr(result.latency_ms, name) for name in ("p50", "p90", "p99")}
    lows, highs, _ = columns
    return {"bins": result.histogram, "edgeTexts": [*lows.cells, highs.cells[-1]], "percentiles": percentiles}


def _latency_against_throughput(result: Benchmark, names: list[str]) -> dict[str, Any]:
    """Each series is one engine, along the option that has more values for it."""
    runs, is_search = result.runs, bench_text.searched_servers(result)
    batches, loads = _count_values(runs)
    engines = {run.engine for run in runs}
    along_batch = {each: gt(*_count_values([run for run in runs if run.engine == each])) for each in engines}
    series: dict[tuple[str, str], dict[str, Any]] = {}
    for index in sorted(range(len(runs)), key=lambda index: (runs[index].batch, bench_text.traffic_level(runs[index]))):
        run, name = runs[index], names[index]
        batch, traffic = f"batch {run.batch}", describe_traffic(run)
        if batches > 1 and loads > 1:
            label = f"{run.batch}\N{MULTIPLICATION SIGN}{bench_text.traffic_level(run):g}"
        else:
            label = batch if batches > 1 else traffic if loads > 1 or is_search else name
        fixed = traffic if along_batch[run.engine] else batch
        title = f"{name}, {fixed}" if is_search or len(engines) > 1 else fixed
        entry = {"title": title, "isHollow": is_search and not run.is_served, "first": index, "points": []}
        series.setdefault((run.engine, fixed), entry)["points"].append(
            {
                "x": run.samples_per_second,
                "y": run.latency_ms.p99,
                "label": label,
                "title": f"{name}, {describe_load(run)}",
                "isChosen": result.choice is not None and result.choice.run == index,
            }
        )
    return {
        "series": sorted(series.values(), key=lambda each: each["first"]),
        "budget": result.latency_budget_ms,
        "hasShortLabels": batches > 1 and loads > 1,
    }


def _count_values(runs: list[BenchmarkRun]) -> tuple[int, int]:
    """Count the batch sizes and the loads."""
    return len({run.batch for run in runs}), len(set(map(bench_text.traffic_level, runs)))
