"""`trtserve bench`."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from trtserve.cli import options
from trtserve.cli.options import VERDICT_FAILED, Json, option, switch
from trtserve.core.errors import InputError


@options.with_options(options.import_options, options.gpu_options)
def bench(
    engines: Annotated[
        list[str],
        typer.Argument(
            metavar="ENGINE...", help="Engine files, model files or grpc://host:port/model. Several are compared."
        ),
    ],
    shapes: options.GeneratedShapes = None,
    input: options.RealInputs = None,
    preprocess: options.Preprocess = None,
    tokenizer: options.Tokenizer = None,
    max_tokens: options.MaxTokens = None,
    batch: Annotated[str | None, option("N[,N]", "The batch size of each query. A list is swept.")] = None,
    concurrency: Annotated[
        str | None,
        option("N[,N]", "Queries in flight at once. Default: 1. A list is swept.", "--concurrency", "--streams"),
    ] = None,
    rate: Annotated[
        str | None, option("R[,R]", "Send a server this many queries per second, without waiting for responses.")
    ] = None,
    poisson: Annotated[bool, switch("--poisson", "With --rate, send at random intervals.")] = False,
    connections: Annotated[int | None, option("N", "Connections to a server. Default: up to 4.")] = None,
    duration: Annotated[
        float | None, option("SECONDS", "Time to measure each engine and load. Default: 3, or 1 in a sweep or search.")
    ] = None,
    warm_up: Annotated[float, option("SECONDS", "Warm-up time before each round.")] = 0.2,
    rounds: Annotated[
        int | None, option("N", "Split the duration into N rounds. Default: 10 in a comparison, otherwise 1.")
    ] = None,
    latency_budget: Annotated[
        float | None, option("MS", "Search for the most throughput with a p99 latency within this limit.")
    ] = None,
    baseline: Annotated[
        Path | None, option("FILE", "Compare with an earlier --json report, and exit 1 on a regression.")
    ] = None,
    tolerance: Annotated[
        float | None, option("FRACTION", "The change from --baseline to accept. Default: 0.1.")
    ] = None,
    html: Annotated[Path | None, option("FILE", "Also write the report as an HTML page, with a plot.")] = None,
    *,
    cuda_graphs: options.CudaGraphs = True,
    json: Json = False,
    **shared: Any,
) -> None:
    """Measure latency and throughput, compare engines, and find the best settings for a server."""
    keywords = options.keywords(locals(), "engines")
    for name, kind in (("batch", int), ("concurrency", int), ("rate", float)):
        keywords[name] = _numbers(f"--{name}", keywords[name], kind)

    import trtserve
    from trtserve.report import terminal
    from trtserve.report.bench import show_benchmark
    from trtserve.report.progress import showing_progress

    with ExitStack() as stack:
        if latency_budget is not None:  # Unwind on SIGTERM, so that the search stops its trial server.
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        result = trtserve.benchmark(engines, progress=stack.enter_context(showing_progress()), **keywords)
    terminal.note(*result.notes)
    terminal.show_json(result.to_dict()) if json else show_benchmark(result)
    terminal.warn(*result.warnings)
    if not result.passed:
        raise typer.Exit(VERDICT_FAILED)


def _numbers(flag: str, text: str | None, kind: type) -> list[Any] | None:
    try:
        return None if text is None else [kind(word) for word in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r}, expected numbers above 0, as in 4 or 1,2,4") from None
