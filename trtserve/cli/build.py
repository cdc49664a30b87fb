"""`trtserve build`."""

from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options
from trtserve.cli.options import option
from trtserve.core.errors import InputError


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine to rebuild for this machine.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The engine file to write.")],
    backend: Annotated[
        str, typer.Option(metavar="NAME", help="The backend: auto, tensorrt, tensorrt-rtx or cpu.")
    ] = "auto",
    shapes: options.Shapes = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    max_batch: options.MaxBatch = None,
    shape_values: options.ShapeValues = None,
    preprocess: options.Preprocess = None,
    class_names: options.ClassNames = None,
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
    device: options.Device = None,
    dla_core: options.DlaCore = None,
    allow_gpu_fallback: options.AllowGpuFallback = None,
    dla_pools: options.DlaPools = None,
    workspace: options.Workspace = None,
    tf32: options.Tf32 = None,
    opt_level: Annotated[
        int | None,
        option("0..5", "TensorRT's optimization level: higher builds longer for a faster engine. Default: 3."),
    ] = None,
    version_compatible: Annotated[bool | None, typer.Option(help="Let later TensorRT versions run the engine.")] = None,
    hardware_compatible: Annotated[
        bool | None, typer.Option(help="Let any Ampere or later GPU run the engine.")
    ] = None,
    allow_narrowing: Annotated[
        bool | None, typer.Option(help="Let TensorRT compute float64 as FP32, and TensorRT 8.6 compute int64 as int32.")
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="Run a new TensorRT engine, and fail if its outputs are far off.")
    ] = True,
    plugins: options.Plugins = None,
    timing_cache: Annotated[
        Path | None, option("FILE", "TensorRT's timing cache. Default: a file in the user's cache folder.")
    ] = None,
    no_timing_cache: Annotated[bool, typer.Option("--no-timing-cache", help="Do not use a timing cache.")] = False,
    no_source: Annotated[
        bool, typer.Option("--no-source", help="Do not store the model in the engine. A rebuild then needs --source.")
    ] = False,
    source: options.Source = None,
    json: options.Json = False,
) -> None:
    """Build an engine file from an ONNX model."""
    if timing_cache is not None and no_timing_cache:
        raise InputError("--timing-cache and --no-timing-cache contradict each other: give one")
    config = options.config_from(locals(), keep_source=not no_source, timing_cache=timing_cache or not no_timing_cache)

    from trtserve.commands.build import build_file
    from trtserve.commands.inspect import read_engine_file
    from trtserve.report import terminal
    from trtserve.report.engine import show_engine_file
    from trtserve.report.progress import showing_progress

    with terminal.showing_messages():  # It prints the warnings that the Builder logs.
        with showing_progress() as progress:
            build_file(model, output, config, source, progress)
        show_engine_file(output, read_engine_file(output, verify=False), json=json)
