from pathlib import Path
from typing import Annotated, Any

import typer

from trtserve.cli.inspect import describe_engine
from trtserve.cli.options import Json


def _shapes_option(text: str) -> Any:
    return typer.Option(metavar="SHAPES", help=text)


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine to rebuild for this machine.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The engine file to write.")],
    backend: Annotated[str, typer.Option(metavar="NAME", help="auto, tensorrt, tensorrt-rtx or cpu.")] = "auto",
    shapes: Annotated[str | None, _shapes_option("Fix the shapes, as in a:1x3x224x224,b:1x8.")] = None,
    min_shapes: Annotated[str | None, _shapes_option("The smallest shapes to accept.")] = None,
    opt_shapes: Annotated[str | None, _shapes_option("The usual shapes.")] = None,
    max_shapes: Annotated[str | None, _shapes_option("The largest shapes to accept.")] = None,
    max_batch: Annotated[int | None, typer.Option(metavar="N", help="Accept a first dimension from 1 to N.")] = None,
    preprocess: Annotated[
        str | None, typer.Option(metavar="RECIPE", help="How an image file becomes the input, such as imagenet.")
    ] = None,
    no_source: Annotated[bool, typer.Option("--no-source", help="Do not store the model for rebuilds.")] = False,
    source: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The ONNX model of an engine that was built with --no-source.")
    ] = None,
    json: Json = False,
) -> None:
    """Build an engine file from an ONNX model."""
    from trtserve.core.config import BuilderConfig
    from trtserve.core.errors import InputError
    from trtserve.core.files import check_writable
    from trtserve.enginefile.container import holds_engine

    config = BuilderConfig(
        backend=backend,
        shapes=shapes,
        min_shapes=min_shapes,
        opt_shapes=opt_shapes,
        max_shapes=max_shapes,
        max_batch=max_batch,
        preprocess=preprocess,
        keep_source=not no_source,
    )
    check_writable(output)
    rebuilding = holds_engine(model)
    if source is not None and not rebuilding:
        raise InputError(f"--source is for rebuilding an engine, and {model} is not one: leave it out")
    if output.suffix.lower() == ".onnx" or _same_file(output, source if rebuilding else model):
        raise InputError(f"{output} is the name of a model, which the engine would replace: use the suffix .engine")

    from trtserve.builder import Builder
    from trtserve.graph.network import Network

    builder = Builder()
    engine = (
        builder.rebuild(model, config, source=source) if rebuilding else builder.build(Network.from_onnx(model), config)
    )
    engine.save(output)
    describe_engine(output, json=json, verify=False)


def _same_file(one: Path, other: Path | None) -> bool:
    return other is not None and one.exists() and other.exists() and one.samefile(other)
