from pathlib import Path
from typing import Annotated

import typer

from trtserve.cli import options


def export(
    engine: Annotated[Path, typer.Argument(help="An engine file, or an ONNX file with the options of a build.")],
    format: Annotated[str, typer.Option(metavar="NAME", help="onnx: the typed graph that TensorRT is given.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PATH", help="The file to write.")],
    shapes: options.Shapes = None,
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
    source: options.Source = None,
) -> None:
    """Write a model, with its precision plan, for other tools."""
    from trtserve.core.errors import InputError

    config = options.config_from(locals())
    if format != "onnx":
        raise InputError(f"this release cannot export the format {format!r}: use --format onnx")
    if output.suffix.lower() != ".onnx":
        raise InputError(f"the model is saved as an ONNX file, so {output} needs the suffix .onnx")
    options.check_output(output, engine, source)

    from trtserve.export import export_onnx
    from trtserve.report.engine import show_export
    from trtserve.report.progress import showing_progress

    with showing_progress() as progress:
        info = export_onnx(engine, output, config, source=source, progress=progress)
    show_export(output, info)
