from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options


def validate(
    engine: Annotated[Path, typer.Argument(help="An engine file.")],
    data: Annotated[Path, typer.Option("--data", metavar="DATA", help=options.DATA_HELP)],
    labels: Annotated[
        Path | None, typer.Option(metavar="CSV", help="A table with the columns file and label, for accuracy.")
    ] = None,
    lowering: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="tensorrt checks that lowering on the CPU, with exact arithmetic."),
    ] = None,
    max_error: options.MaxError = None,
    min_agreement: options.MinAgreement = None,
    source: options.Source = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    allow_host_code: options.AllowHostCode = False,
    json: options.Json = False,
) -> None:
    """Compare an engine with the model that it was built from."""
    from dataclasses import asdict

    from trtserve import validation
    from trtserve.enginefile import container
    from trtserve.report import terminal
    from trtserve.report.progress import showing_progress
    from trtserve.report.validation import show_validation
    from trtserve.runtime.engine import Engine
    from trtserve.runtime.loaded import LoadedEngine

    # A simulation needs no GPU, so the engine loads only if it is run.
    loaded = LoadedEngine(
        container.read(engine), options.load_options(locals()), str(engine), lazy=lowering is not None
    )
    with showing_progress() as progress:
        result = validation.validate(
            Engine(loaded),
            data,
            labels=labels,
            lowering=lowering,
            max_error=max_error,
            min_agreement=min_agreement,
            source=source,
            progress=progress,
        )
    if json:
        terminal.show_json(asdict(result))
    else:
        show_validation(result)
    terminal.warn(*result.warnings)
    if result.failures:
        terminal.warn(*result.failures, label="failed")
        raise typer.Exit(options.VERDICT_FAILED)
