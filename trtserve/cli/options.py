"""Arguments that several commands share. Those of a build are named as `BuilderConfig`'s fields are."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtserve.core.errors import InputError

if TYPE_CHECKING:
    from trtserve.backends.base import LoadOptions
    from trtserve.core.config import BuilderConfig

VERDICT_FAILED, BAD_INPUT = 1, 2
DATA_HELP = "An .npy file, an .npz file keyed by input name, an image, or a folder of these."


def option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **limits)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]
Target = Annotated[
    str, typer.Argument(metavar="ENGINE", help="An engine file, an ONNX file, or grpc://host:port/model.")
]
Html = Annotated[Path | None, option("FILE", "Also write a report for a browser. It is one file, and works offline.")]
Against = Annotated[str | None, option("ENGINE", "In that report, another beside this one.")]
Source = Annotated[Path | None, option("FILE", "The ONNX model of an engine that was built with --no-source.")]

Shapes = Annotated[
    str | None, typer.Option("--shapes", metavar="SHAPES", help="Fix the shapes, as in a:1x3x224x224,b:1x8.")
]
GeneratedShapes = Annotated[
    str | None, option("SHAPES", "Of the generated inputs, as in a:1x3x224x224,b:1x8.", "--shapes")
]
RealInputs = Annotated[Path | None, option("DATA", f"Real inputs instead. {DATA_HELP}", "--input", "-i")]
MinShapes = Annotated[str | None, option("SHAPES", "The smallest shapes to accept.")]
OptShapes = Annotated[str | None, option("SHAPES", "The usual shapes.")]
MaxShapes = Annotated[str | None, option("SHAPES", "The largest shapes to accept.")]
MaxBatch = Annotated[int | None, option("N", "Accept a first dimension from 1 to N.")]
ShapeValues = Annotated[str | None, option("RANGES", "For inputs that decide shapes, as in size:1x1..64x64.")]
Preprocess = Annotated[str | None, option("RECIPE", "How an image file becomes the input, such as imagenet.")]
ClassNames = Annotated[Path | None, option("FILE", "The name of each class: one on each line, JSON or YAML.")]
Fp16 = Annotated[bool, typer.Option("--fp16", help="Use FP16, except where it would overflow or vanish.")]
Int8 = Annotated[bool, typer.Option("--int8", help="Use INT8 for convolutions and matrix products.")]
Calib = Annotated[Path | None, option("DATA", f"Real inputs to measure ranges on. {DATA_HELP}")]
CalibMethod = Annotated[str | None, option("NAME", "mse (the default), minmax, percentile or entropy.")]
CalibCache = Annotated[Path | None, option("FILE", "A TensorRT calibration cache: read if it exists, else written.")]
TimingOnly = Annotated[bool, typer.Option("--timing-only", help="Make the INT8 ranges up. The answers mean nothing.")]
Eval = Annotated[Path | None, option("DATA", "Other real inputs, to measure the error on.")]
MaxError = Annotated[float | None, option("X", "The largest relative L2 error to accept, such as 0.02.")]
MinAgreement = Annotated[float | None, option("X", "The least top-1 agreement to accept, such as 0.97.")]
LayerPrecision = Annotated[
    list[str] | None, option("GLOB=TYPE", "Pin nodes to fp32, fp16 or int8. It may be repeated; the last match wins.")
]

DlaCore = Annotated[int | None, option("N", "Build for this DLA core. -1 drops the DLA from a rebuild.")]
AllowGpuFallback = Annotated[bool | None, typer.Option(help="Give the GPU what the DLA cannot run.")]
DlaPools = Annotated[str | None, option("SIZES", "The DLA's memory, as in sram=1MiB,local=1GiB,global=512MiB.")]
Workspace = Annotated[str | None, option("SIZE", "The most GPU scratch memory for one layer, such as 2GiB.")]
Tf32 = Annotated[bool | None, typer.Option(help="Let FP32 products use TF32 from Ampere on, as they do by default.")]

Device = Annotated[int | None, typer.Option(min=0, metavar="N", help="The GPU to use, by its CUDA index.")]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", metavar="FILE", help="A TensorRT plugin library. It may be repeated.")
]
AllowHostCode = Annotated[
    bool, typer.Option("--allow-host-code", help="Run the native code that a version-compatible engine holds.")
]
CudaGraphs = Annotated[bool, typer.Option(help="Replay repeated shapes as CUDA graphs.")]


def load_options(arguments: Mapping[str, Any]) -> "LoadOptions":
    from trtserve.backends.base import LoadOptions
    from trtserve.core.gpu_options import parse_devices, plugin_paths

    return LoadOptions(
        devices=parse_devices(arguments["device"]),
        plugins=plugin_paths(arguments["plugins"]),
        allow_host_code=arguments["allow_host_code"],
        cuda_graphs=arguments.get("cuda_graphs", True),
    )


def config_from(arguments: Mapping[str, Any], **others: Any) -> "BuilderConfig":
    from dataclasses import fields

    from trtserve.core.config import BuilderConfig

    names = [field.name for field in fields(BuilderConfig) if field.name in arguments]
    return BuilderConfig(**{name: arguments[name] for name in names} | others)


def files_read(arguments: Mapping[str, Any]) -> list[Path | None]:
    """By a build, beside its model."""
    names = "source", "class_names", "calib", "calib_cache", "eval", "timing_cache"
    return [*map(arguments.get, names), *(arguments.get("plugins") or ())]


def check_caches(arguments: Mapping[str, Any]) -> None:
    """A build writes these too. Without data, it only reads a calibration cache."""
    from trtserve.data.destination import check_destination

    for name in ("timing_cache", "calib_cache") if arguments["calib"] else ("timing_cache",):
        if (cache := arguments.get(name)) is not None:
            check_destination(cache, *files_read({**arguments, name: None}))


def check_preprocess(recipe: str | None, data: Path | None) -> None:
    if recipe is not None and data is None:
        raise InputError("--preprocess would have no effect without --input: add it")


def check_source(model: Path, source: Path | None) -> None:
    from trtserve.enginefile.container import holds_engine

    if source is not None and not holds_engine(model):
        raise InputError(f"--source is for an engine that lacks its model, and {model} is not an engine: leave it out")
