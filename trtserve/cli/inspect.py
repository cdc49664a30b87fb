"""`trtserve inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli.options import Json


def inspect(engine: Annotated[str, typer.Argument(help="An engine file.")], json: Json = False) -> None:
    """Show an engine's inputs, outputs, precisions and build notes, and check the file for corruption."""
    from trtserve.commands.inspect import read_engine_file
    from trtserve.report import terminal
    from trtserve.report.engine import engine_document, show_engine

    file = read_engine_file(engine, verify=True)
    terminal.show_json(engine_document(Path(engine), file)) if json else show_engine(Path(engine), file)
    terminal.warn(*file.info.warnings)
