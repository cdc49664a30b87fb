"""`trtserve validate`."""

from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options


def validate(
    engine: Annotated[Path, typer.Argument(help="An engine file.")],
    data: Annotated[Path, typer.Option("--data", metavar="DATA", help=options.DATA_HELP)],
    labels: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Measure accuracy with this CSV file of file,label rows.")
    ] = None,
    lowering: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Set to tensorrt to simulate the TensorRT graph on the CPU, with no GPU."),
    ] = None,
    max_error: options.MaxError = None,
    min_agreement: options.MinAgreement = None,
    source: options.Source = None,
    device: options.Device = None,
    plugins: options.Plugins = None,
    allow_host_code: options.AllowHostCode = False,
    json: options.Json = False,
) -> None:
    """Measure an engine's error and accuracy against the model that it was built from."""
    from dataclasses import asdict

    import trtserve
    from trtserve.commands.loading import gpu_options
    from trtserve.commands.validate import open_for_validation
    from trtserve.report import terminal
    from trtserve.report.progress import showing_progress
    from trtserve.report.validation import show_validation

    opened = open_for_validation(engine, gpu_options(device, plugins, allow_host_code), lowering)
    with showing_progress() as progress:
        result = trtserve.validate(
            opened,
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
