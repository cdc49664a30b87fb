"""The `trtserve` command."""

import sys
import threading
from typing import Annotated

import typer

from trtserve.cli import (
    analyze,
    bench,
    build,
    demo,
    doctor,
    exec,
    export,
    inspect,
    profile,
    run,
    serve,
    validate,
    video,
)
from trtserve.cli.options import BAD_INPUT, VERDICT_FAILED
from trtserve.core.errors import BudgetError, TrtserveError
from trtserve.core.exiting import exit_now
from trtserve.core.lazy_sympy import defer_sympy
from trtserve.core.option_names import as_flag, using_spelling
from trtserve.core.progress import BUILDER_THREAD, READER_THREAD
from trtserve.core.text import printable
from trtserve.core.version import VERSION

app = typer.Typer(
    name="trtserve", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
# Each module has a function of its own name. --help lists them in this order, and would cut a long summary short.
for _module in (demo, doctor, build, inspect, run, video, validate, analyze, profile, bench, serve, export):
    _command = getattr(_module, _module.__name__.rpartition(".")[2])
    app.command(cls=serve.ServeCommand if _module is serve else None, short_help=_command.__doc__)(_command)
app.command("exec", cls=exec.ExecCommand, short_help=exec.execute.__doc__)(exec.execute)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trtserve {VERSION}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Build a model into an inference engine, measure it and serve it. Start with `trtserve demo`."""


def main() -> None:
    defer_sympy()
    if hasattr(sys.stdout, "reconfigure"):  # A name from a model must not crash a terminal that cannot show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    earlier = set(threading.enumerate())
    try:
        _run_command()
    except SystemExit as stop:
        # Exit at once. TensorRT 8.6 cannot cancel a build, and Python would wait for its thread. A reader that waits
        # for a stalled camera is called back by FFmpeg, which crashes once Python has shut down.
        if any(thread.name in (BUILDER_THREAD, READER_THREAD) for thread in set(threading.enumerate()) - earlier):
            sys.stdout.flush()
            exit_now(stop.code if isinstance(stop.code, int) else int(bool(stop.code)))
        raise


def _run_command() -> None:
    try:
        with using_spelling(as_flag):
            app(prog_name="trtserve")
    except TrtserveError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(VERDICT_FAILED if isinstance(error, BudgetError) else BAD_INPUT)
    except OSError as error:
        if error.filename is None:
            raise
        print(printable(f"error: cannot use {error.filename}: {error.strerror}. Check the path"), file=sys.stderr)
        sys.exit(BAD_INPUT)
