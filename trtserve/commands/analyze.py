"""`analyze`: count a model's operations and memory, and check whether it fits a device."""

from dataclasses import replace
from pathlib import Path

from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.input_model import InputModel
from trtserve.analysis.results import Analysis
from trtserve.analysis.targets import find_target
from trtserve.commands.keywords import check_number, optional_path, optional_shapes, path_if_any, require
from trtserve.commands.loading import file_behind, name_of
from trtserve.commands.model_report import write_analysis_page
from trtserve.core.config import BuilderConfig, Data, requested
from trtserve.core.errors import InputError, ModelError
from trtserve.core.files import StrPath
from trtserve.core.import_options import ImportOptions, Names
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog, Progress
from trtserve.core.shapes import ShapesLike
from trtserve.core.sizes import parse_size
from trtserve.data.destination import check_destinations
from trtserve.exporters.exportable import Exportable, OpenEngine, with_import_options
from trtserve.graph.network import Network
from trtserve.report.analysis import OUTPUT_SUFFIXES, write_analysis
from trtserve.runtime.engine import Engine, loaded_engine


def analyze(
    model: Network | Engine | StrPath,
    *,
    shapes: ShapesLike | None = None,
    min_shapes: ShapesLike | None = None,
    opt_shapes: ShapesLike | None = None,
    max_shapes: ShapesLike | None = None,
    max_batch: int | None = None,
    target: str | None = None,
    ram: int | str | None = None,
    flash: int | str | None = None,
    fp16: bool = False,
    bf16: bool = False,
    int8: bool = False,
    fp8: bool = False,
    int4: bool = False,
    compression: int | None = None,
    dla_core: int | None = None,
    allow_gpu_fallback: bool = False,
    source: StrPath | None = None,
    allow_host_code: bool = False,
    inputs: Names | None = None,
    outputs: Names | None = None,
    weights: StrPath | None = None,
    output: StrPath | None = None,
    html: StrPath | None = None,
    against: Network | Engine | StrPath | None = None,
    input: Data | None = None,
    progress: Progress | None = None,
) -> Analysis:
    """Count a model's parameters, operations and memory without running it, as `trtserve analyze` does.

    Args:
        model: A Network, an Engine, or the path of either. An engine's own precisions and DLA placement are used.
        shapes, min_shapes, opt_shapes, max_shapes, max_batch: As in `BuilderConfig`. The largest shapes are used.
            With none of them, an engine's fit is judged at the largest shapes that it takes.
        target: The device to check the fit on, such as "jetson-agx-orin". `list_targets` returns the names.
        ram, flash: The device's memory, in bytes or as in "6MiB". They override the target's.
        fp16, bf16, int8, fp8, int4: Estimate the sizes in these precisions, which combine as in a build.
        compression: Estimate the sizes with the weights of dense layers compressed by a factor of 4 or 8.
        dla_core: Predict which layers run on this DLA core.
        allow_gpu_fallback: Accept layers that the DLA cannot run.
        source: The model file of an engine that does not store it.
        allow_host_code, inputs, outputs, weights: How to import a model file, as in `Network.load`.
        output: Write the report to this .txt, .csv or .json file.
        html: Write an interactive report to this file.
        against: A second model to show beside the first in the HTML report.
        input: Real inputs, to show the error of each layer of an FP16 or INT8 engine in the HTML report.
        progress: Called as `progress(step, done, total)`.

    Example:
        analysis = trtserve.analyze(trtserve.Network.load("model.onnx"), target="jetson-agx-orin", int8=True)
        print(analysis.totals.params, analysis.totals.ram_bytes, analysis.fits)
    """
    output, html, source = optional_path("output", output), optional_path("html", html), optional_path("source", source)
    if compression is not None and (not isinstance(compression, int) or compression not in (4, 8)):
        raise InputError(f"{option('compression')} is {compression!r}, expected 4 or 8")
    check_number("dla_core", dla_core, 0, 1023, whole=True)
    require("allow_gpu_fallback", allow_gpu_fallback, "dla_core", dla_core)
    require("against", against, "html", html)
    require("input", input, "html", html)
    if output is not None and output.suffix.lower() not in OUTPUT_SUFFIXES:
        raise InputError(f"{output} has no known format: end its name with {', '.join(OUTPUT_SUFFIXES)}")
    written = {option("output"): output, option("html"): html}
    check_destinations(written, source, weights, *map(file_behind, (model, against, input)))
    options = AnalysisOptions(
        memory=_memory_budget(target, ram, flash, uses_dla=dla_core is not None),
        precisions=tuple(requested(BuilderConfig(fp16=fp16, bf16=bf16, int8=int8, fp8=fp8, int4=int4))),
        compression=compression,
        dla_core=None if dla_core is None else int(dla_core),
        allow_gpu_fallback=bool(allow_gpu_fallback),
    )
    config = BuilderConfig(
        shapes=optional_shapes("shapes", shapes),
        min_shapes=optional_shapes("min_shapes", min_shapes),
        opt_shapes=optional_shapes("opt_shapes", opt_shapes),
        max_shapes=optional_shapes("max_shapes", max_shapes),
        max_batch=max_batch,
    )
    importing = ImportOptions.of(allow_host_code, inputs, outputs, weights, progress).for_build(config)
    models = [_open(model, config, source, importing)]
    if against is not None:
        models.append(_open(against, config, None, replace(importing, inputs=None, outputs=None, weights=None)))
    log = BuildLog(progress)
    analyses = [each.analyze(options) for each in log.track("Analyzing", models, len(models))]
    if len({tuple(spec.shape for spec in each.inputs) for each in analyses}) > 1:
        log.note(f"the two models are analyzed at different shapes: if they take the same, give {option('shapes')}")
    if html is not None:
        write_analysis_page(html, list(zip(models, analyses, strict=True)), options, input, log)
    analysis = replace(analyses[0], notes=(*analyses[0].notes, *log.notes))
    if output is not None:
        write_analysis(output, analysis)
    return analysis


def _memory_budget(
    target: str | None, ram: int | str | None, flash: int | str | None, *, uses_dla: bool
) -> MemoryBudget:
    found = None if target is None else find_target(str(target))
    budget = MemoryBudget(found, _size("ram", ram), _size("flash", flash))
    if flash is not None and (uses_dla or not budget.is_microcontroller):
        device = "a device with a DLA" if uses_dla else target
        raise InputError(
            f"{option('flash')} is for a microcontroller, and {device} loads its weights into RAM: leave it out"
        )
    return budget


def _size(name: str, given: int | str | None) -> int | None:
    size = parse_size(given) if isinstance(given, str) else given
    check_number(name, size, 0, whole=True)
    return None if size is None else int(size)


def _open(
    model: Network | Engine | StrPath, config: BuilderConfig, source: Path | None, importing: ImportOptions
) -> InputModel:
    given: Exportable
    if isinstance(model, Engine):
        name, given = name_of(model), OpenEngine(loaded_engine(model).file, None)
    elif isinstance(model, Network):
        if not model.outputs:
            raise ModelError("the network has no output: call mark_output on a layer's result")
        name, given = model.name, model
    elif (path := path_if_any(model)) is not None:
        name, given = str(path), path
    else:
        raise InputError(f"expected a Network, an Engine or a path, not {type(model).__name__}")
    given, source_file = with_import_options(given, source, importing)
    return InputModel.load(name, given, config, source_file)
