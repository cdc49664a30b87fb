"""`trtserve exec`."""

from typing import Any

import typer
from typer.core import TyperCommand

from trtserve.cli.options import BAD_INPUT


class ExecCommand(TyperCommand):
    """Pass the arguments through unparsed, since they use trtexec's syntax."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


def execute(context: typer.Context) -> None:
    """Run with trtexec's flags and output, as in: trtserve exec --onnx=model.onnx --fp16 --saveEngine=model.plan"""
    from trtserve.trtexec import command

    if not command.execute(context.args):
        raise typer.Exit(BAD_INPUT)
