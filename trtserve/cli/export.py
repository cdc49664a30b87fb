"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options

_FORMATS_HELP = (
    "plan: a bare TensorRT plan. onnx: an ONNX model with FP16 types and Q/DQ nodes, for a strongly typed build. "
    "trtexec: a folder with a model, a calibration cache and a build script, for JetPack 4 and 5. "
    "triton: a model in a Triton repository. deepstream: a folder with an nvinfer configuration."
)


def export(
    engine: Annotated[Path, typer.Argument(help="An engine file, or an ONNX file to export with build options.")],
    format: Annotated[str, typer.Option(metavar="NAME", help=_FORMATS_HELP)],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The output folder, or the file for plan and onnx.")
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The model's name in Triton. Default: the file name.")
    ] = None,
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
    dla_core: options.DlaCore = None,
    allow_gpu_fallback: options.AllowGpuFallback = None,
    dla_pools: options.DlaPools = None,
    workspace: options.Workspace = None,
    tf32: options.Tf32 = None,
    source: options.Source = None,
) -> None:
    """Export an engine or a model for TensorRT, trtexec, Triton or DeepStream."""
    keywords = {key: value for key, value in locals().items() if key not in ("engine", "format", "output")}

    from trtserve.exporters import formats
    from trtserve.report.engine import show_export
    from trtserve.report.progress import showing_progress

    with showing_progress() as progress:
        result = formats.export(engine, format, output, progress=progress, **keywords)
    show_export(result.path, result.info, format)
