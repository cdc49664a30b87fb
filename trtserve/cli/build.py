from pathlib import Path
from typing import Annotated, Any

import typer

from trtserve.cli import options
from trtserve.cli.inspect import describe_engine


def _shapes_option(text: str) -> Any:
    return typer.Option(metavar="SHAPES", help=text)


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine to rebuild for this machine.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The engine file to write.")],
    backend: Annotated[str, typer.Option(metavar="NAME", help="auto, tensorrt, tensorrt-rtx or cpu.")] = "auto",
    shapes: options.Shapes = None,
    min_shapes: Annotated[str | None, _shapes_option("The smallest shapes to accept.")] = None,
    opt_shapes: Annotated[str | None, _shapes_option("The usual shapes.")] = None,
    max_shapes: Annotated[str | None, _shapes_option("The largest shapes to accept.")] = None,
    max_batch: Annotated[int | None, typer.Option(metavar="N", help="Accept a first dimension from 1 to N.")] = None,
    preprocess: options.Preprocess = None,
    fp16: options.Fp16 = False,
    int8: options.Int8 = False,
    calib: options.Calib = None,
    calib_method: options.CalibMethod = None,
    calib_cache: options.CalibCache = None,
    timing_only: options.TimingOnly = False,
    eval: options.Eval = None,
    max_error: options.MaxError = None,
    min_agreement: options.MinAgreement = None,
    layer_precision: options.LayerPrecision = None,
    no_source: Annotated[bool, typer.Option("--no-source", help="Do not store the model for rebuilds.")] = False,
    source: options.Source = None,
    json: options.Json = False,
) -> None:
    """Build an engine file from an ONNX model."""
    from trtserve.core.errors import InputError

    config = options.config_from(locals(), keep_source=not no_source)
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{output} is the name of a model, which the engine would replace: use the suffix .engine")
    rebuilding = options.check_output(output, model, source)

    from trtserve.backends.base import LoadOptions
    from trtserve.builder import build_engine, rebuild_engine
    from trtserve.graph.network import Network
    from trtserve.report.progress import showing_progress

    with showing_progress() as progress:
        if rebuilding:
            engine = rebuild_engine(model, config, source, progress)
        else:
            engine = build_engine(Network.from_onnx(model), config, LoadOptions(), progress)
    engine.save(output)
    describe_engine(output, json=json, verify=False)
