"""The `trtserve` command."""

import sys
from typing import Annotated

import typer

from trtserve.cli import build, demo, doctor, inspect, profile, run, serve
from trtserve.core.errors import TrtserveError
from trtserve.core.text import printable
from trtserve.core.version import VERSION

_BAD_INPUT = 2

app = typer.Typer(
    name="trtserve", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _command in (demo.demo, doctor.doctor, build.build, inspect.inspect, run.run, profile.profile, serve.serve):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trtserve {VERSION}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From an ONNX model to a served engine, with per-layer timing. Start with `trtserve demo`."""


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # A name from a model must not crash a terminal that cannot show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="trtserve")
    except TrtserveError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(_BAD_INPUT)
