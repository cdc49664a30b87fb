from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trtserve.cli.options import Json

if TYPE_CHECKING:
    from trtserve.enginefile.container import EngineFile


def inspect(engine: Annotated[str, typer.Argument(help="An engine file.")], json: Json = False) -> None:
    """Show what is in an engine file, and check its hashes."""
    from trtserve.cli.target import is_served
    from trtserve.core.errors import InputError

    if is_served(engine):
        raise InputError(f"inspect reads a file, and {engine} is a server's model: give the file that it serves")
    describe_engine(Path(engine), json=json, verify=True)


def describe_engine(path: Path, *, json: bool, verify: bool) -> None:
    from trtserve.enginefile.bare import read_any
    from trtserve.report import terminal
    from trtserve.report.engine import engine_document, show_engine

    file = read_any(path)
    if file.info.bare_plan and not file.info.outputs:
        file = _as_tensorrt_sees_it(file, path)
    if verify:
        file.verify()
    if json:
        terminal.show_json(engine_document(path, file))
    else:
        show_engine(path, file)
    terminal.warn(*file.info.warnings)


def _as_tensorrt_sees_it(file: "EngineFile", path: Path) -> "EngineFile":
    from dataclasses import replace

    from trtserve.backends.base import LoadOptions
    from trtserve.core.errors import TrtserveError
    from trtserve.runtime.loaded import LoadedEngine

    try:
        return LoadedEngine(file, LoadOptions(), str(path)).file
    except TrtserveError as error:
        warning = f"only the header is shown, because the rest is known only once the plan loads: {error}"
        return replace(file, info=replace(file.info, warnings=(warning,)))
