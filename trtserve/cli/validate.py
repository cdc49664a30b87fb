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
    json: options.Json = False,
) -> None:
    """Compare an engine with the model that it was built from."""
    from dataclasses import asdict

    from trtserve import validation
    from trtserve.report import terminal
    from trtserve.report.progress import showing_progress
    from trtserve.report.validation import show_validation
    from trtserve.runtime import Engine

    with showing_progress() as progress:
        result = validation.validate(
            Engine.load(engine),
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
