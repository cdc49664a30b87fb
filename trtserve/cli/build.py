from pathlib import Path
from typing import Annotated, Any

import typer

from trtserve.cli import options
from trtserve.cli.inspect import describe_engine
from trtserve.core.errors import InputError


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine to rebuild for this machine.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The engine file to write.")],
    backend: Annotated[str, typer.Option(metavar="NAME", help="auto, tensorrt, tensorrt-rtx or cpu.")] = "auto",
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
        int | None, typer.Option(metavar="0..5", help="How hard TensorRT searches. It takes 3.")
    ] = None,
    version_compatible: Annotated[bool | None, typer.Option(help="Run on later TensorRT releases too.")] = None,
    hardware_compatible: Annotated[bool | None, typer.Option(help="Run on any GPU from Ampere on.")] = None,
    allow_narrowing: Annotated[
        bool | None, typer.Option(help="Let TensorRT compute float64 in FP32, and TensorRT 8.6 int64 in int32.")
    ] = None,
    verify: Annotated[bool, typer.Option(help="Run a new TensorRT engine, and fail on grossly wrong answers.")] = True,
    plugins: options.Plugins = None,
    timing_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep TensorRT's timings here, not in the user's cache folder.")
    ] = None,
    no_timing_cache: Annotated[bool, _switch("--no-timing-cache", "Neither reuse nor keep timings.")] = False,
    no_source: Annotated[bool, _switch("--no-source", "Do not store the model for rebuilds.")] = False,
    source: options.Source = None,
    json: options.Json = False,
) -> None:
    """Build an engine file from an ONNX model."""
    from trtserve.data.destination import check_destination
    from trtserve.enginefile.container import holds_engine

    if timing_cache is not None and no_timing_cache:
        raise InputError("--timing-cache and --no-timing-cache contradict each other: give one")
    config = options.config_from(locals(), keep_source=not no_source, timing_cache=timing_cache or not no_timing_cache)
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{output} is the name of a model, which the engine would replace: use the suffix .engine")
    rebuilding = holds_engine(model)  # An engine may be rebuilt in its own place.
    check_destination(output, None if rebuilding else model, *options.files_read(locals()))
    options.check_caches(locals())
    options.check_source(model, source)

    from trtserve.backends.base import LoadOptions
    from trtserve.builder import build_engine, rebuild_engine
    from trtserve.graph.network import Network
    from trtserve.report.progress import showing_progress

    with showing_progress() as progress:
        if rebuilding:
            engine = rebuild_engine(model, config, source, progress)
        else:
            engine = build_engine(Network.load(model), config, LoadOptions(), progress)
    engine.save(output)
    describe_engine(output, json=json, verify=False)
