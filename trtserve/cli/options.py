"""Options that several commands share. Build options have the names of `BuilderConfig`'s fields."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from trtserve.core.config import BuilderConfig

VERDICT_FAILED, BAD_INPUT = 1, 2
DATA_HELP = "An .npy file, an .npz file keyed by input name, an image, or a folder of these."


def option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **limits)


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
EngineOrModel = Annotated[
    str, typer.Argument(metavar="ENGINE", help="An engine file, an ONNX file, or grpc://host:port/model.")
]
Html = Annotated[Path | None, option("FILE", "Also write an interactive HTML report, as one file that works offline.")]
Against = Annotated[str | None, option("ENGINE", "A second engine to show side by side in the HTML report.")]
Source = Annotated[Path | None, option("FILE", "The ONNX model of an engine that was built with --no-source.")]

Shapes = Annotated[
    str | None,
    typer.Option(
        "--shapes", metavar="SHAPES", help="The input shapes, as in a:1x3x224x224,b:1x8. Alone, it makes them static."
    ),
]
GeneratedShapes = Annotated[
    str | None, option("SHAPES", "The shapes of the generated inputs, as in a:1x3x224x224,b:1x8.", "--shapes")
]
RealInputs = Annotated[
    Path | None, option("DATA", f"Real inputs, instead of generated ones. {DATA_HELP}", "--input", "-i")
]
MinShapes = Annotated[str | None, option("SHAPES", "Dynamic shapes: the optimization profile's minimum.")]
OptShapes = Annotated[str | None, option("SHAPES", "Dynamic shapes: the shapes to optimize for.")]
MaxShapes = Annotated[str | None, option("SHAPES", "Dynamic shapes: the optimization profile's maximum.")]
MaxBatch = Annotated[int | None, option("N", "Accept batch sizes from 1 to N.")]
ShapeValues = Annotated[str | None, option("RANGES", "The value ranges of shape tensor inputs, as in size:1x1..64x64.")]
Preprocess = Annotated[str | None, option("SPEC", "The preprocessing for image files, such as imagenet.")]
ClassNames = Annotated[Path | None, option("FILE", "The class names: a text file with one per line, JSON or YAML.")]
Fp16 = Annotated[bool, typer.Option("--fp16", help="Use FP16, except in layers that would overflow or underflow.")]
Int8 = Annotated[bool, typer.Option("--int8", help="Quantize convolutions and matrix multiplications to INT8.")]
Calib = Annotated[Path | None, option("DATA", f"Calibration data. {DATA_HELP}")]
CalibMethod = Annotated[
    str | None, option("NAME", "The INT8 calibration method: mse (default), minmax, percentile or entropy.")
]
CalibCache = Annotated[
    Path | None, option("FILE", "A TensorRT calibration cache to read, or to write if it does not exist.")
]
TimingOnly = Annotated[
    bool, typer.Option("--timing-only", help="Skip INT8 calibration, to measure speed. The outputs will be wrong.")
]
Eval = Annotated[Path | None, option("DATA", "Evaluation data to measure the error on, separate from --calib.")]
MaxError = Annotated[float | None, option("X", "The largest relative L2 error to accept, such as 0.02.")]
MinAgreement = Annotated[
    float | None, option("X", "The lowest top-1 agreement with the source model to accept, such as 0.97.")
]
LayerPrecision = Annotated[
    list[str] | None,
    option("GLOB=TYPE", "Force matching nodes to fp32, fp16 or int8. Repeatable; the last match wins."),
]

DlaCore = Annotated[int | None, option("N", "Build for this DLA core. In a rebuild, -1 stops using the DLA.")]
AllowGpuFallback = Annotated[bool | None, typer.Option(help="Run layers that the DLA does not support on the GPU.")]
DlaPools = Annotated[
    str | None, option("SIZES", "The DLA's memory pool sizes, as in sram=1MiB,local=1GiB,global=512MiB.")
]
Workspace = Annotated[str | None, option("SIZE", "TensorRT's workspace limit (GPU scratch memory), such as 2GiB.")]
Tf32 = Annotated[bool | None, typer.Option(help="Use TF32 for FP32 math on Ampere and later GPUs. Default: on.")]

Device = Annotated[int | None, typer.Option(min=0, metavar="N", help="The GPU to use, by its CUDA index.")]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", metavar="FILE", help="A TensorRT plugin library to load. Repeatable.")
]
AllowHostCode = Annotated[
    bool, typer.Option("--allow-host-code", help="Allow the native code inside a version-compatible engine to run.")
]
CudaGraphs = Annotated[bool, typer.Option(help="Use CUDA graphs for input shapes that repeat.")]


def config_from(arguments: Mapping[str, Any], **others: Any) -> "BuilderConfig":
    """Make a BuilderConfig from the parsed arguments that have its fields' names."""
    from dataclasses import fields

    from trtserve.core.config import BuilderConfig

    names = [field.name for field in fields(BuilderConfig) if field.name in arguments]
    return BuilderConfig(**{name: arguments[name] for name in names} | others)
