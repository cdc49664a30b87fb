from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options
from trtserve.core.errors import InputError

_FORMATS_HELP = (
    "plan: the bare TensorRT plan. onnx: the typed graph that TensorRT is given. "
    "trtexec: a folder with a model, a calibration cache and a script, for an old Jetson. "
    "triton: a model in a Triton repository. deepstream: a folder with an nvinfer configuration."
)
_NOT_IN_NVINFER = ("dla_pools", "workspace", "tf32", "shape_values")
_NOT_IN_A_GRAPH = ("dla_core", "allow_gpu_fallback", *_NOT_IN_NVINFER)
_FILE_FORMATS = ("plan", "onnx")


def export(
    engine: Annotated[Path, typer.Argument(help="An engine file, or an ONNX file with the options of a build.")],
    format: Annotated[str, typer.Option(metavar="NAME", help=_FORMATS_HELP)],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The file for plan and onnx, and else the folder.")
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="For triton: the model's name, if not the file's.")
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
    """Write an engine, or a model with its precision plan, for other tools."""
    from trtserve.core.config import changed_options, given_flags
    from trtserve.data.destination import check_destination

    config = options.config_from(locals())
    idle_by_format = {
        "plan": changed_options(config),
        "onnx": (*_NOT_IN_A_GRAPH, "class_names"),
        "trtexec": ("class_names",),
        "triton": (*_NOT_IN_A_GRAPH, *(() if calib or eval else ("preprocess",))),
        "deepstream": _NOT_IN_NVINFER,
    }
    if format not in idle_by_format:
        raise InputError(f"there is no format {format!r}: choose one of {', '.join(idle_by_format)}")
    if name is not None and format != "triton":
        raise InputError(f"--name would have no effect on --format {format}: leave it out")
    if source is not None and format == "triton":
        raise InputError("--source would have no effect on --format triton: leave it out")
    if idle := given_flags(config, *idle_by_format[format]):
        raise InputError(f"{idle} would have no effect on --format {format}: leave it out")
    if format == "onnx" and output.suffix.lower() != ".onnx":
        raise InputError(f"the model is saved as an ONNX file, so {output} needs the suffix .onnx")
    if format != "onnx" and output.suffix.lower() == ".onnx":
        raise InputError(f"{output} is the name of a model, which the export would replace: give it another suffix")
    if format in _FILE_FORMATS:
        check_destination(output, engine, *options.files_read(locals()))
    if format == "onnx" and (weights := output.with_name(f"{output.name}.data")).is_file():
        check_destination(weights, engine, *options.files_read(locals()))  # Where a large model's weights go.
    options.check_caches(locals())
    options.check_source(engine, source)

    from trtserve.report.engine import show_export
    from trtserve.report.progress import showing_progress

    if format == "plan":
        from trtserve.exporters.bare_plan import export_plan

        show_export(output, export_plan(engine, output), format)
        return
    if format == "triton":
        from trtserve.exporters.triton import export_triton

        name = engine.stem if name is None else name
        with showing_progress() as progress:
            info = export_triton(engine, output, name, config, progress=progress)
        show_export(output / name, info, format)
        return
    from trtserve.exporters.deepstream import export_deepstream
    from trtserve.exporters.trtexec import export_trtexec
    from trtserve.exporters.typed_onnx import export_onnx

    with showing_progress() as progress:
        write = {"onnx": export_onnx, "trtexec": export_trtexec, "deepstream": export_deepstream}[format]
        info = write(engine, output, config, source=source, progress=progress)
    show_export(output, info, format)
