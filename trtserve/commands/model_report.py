"""Collect the analyses, layer errors and times that the HTML report of `analyze` and `profile` shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.input_model import DEFAULT_JETSON, InputModel
from trtserve.analysis.results import Analysis
from trtserve.analysis.targets import find_target
from trtserve.commands.keywords import path_if_any
from trtserve.core.config import BuilderConfig, Data
from trtserve.core.errors import InputError, ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import now, processor
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.timing import ProfileResult
from trtserve.enginefile.container import EngineFile
from trtserve.exporters.exportable import OpenEngine
from trtserve.report.formatting import LOWERING_NAMES, describe_evidence
from trtserve.report.layer_rows import kernels_of
from trtserve.report.model_page import Facts, View, analysis_view, profile_view, write_model_page
from trtserve.validation import ERROR_SAMPLES, node_errors

_NO_TARGET = AnalysisOptions(memory=MemoryBudget())
_COUNTED_COSTS = "Costs", "not measured: the types, precisions, sizes and MACC come from the graph"


def write_analysis_page(
    page: Path,
    analyzed: Sequence[tuple[InputModel, Analysis]],
    options: AnalysisOptions,
    data: Data | None,
    log: BuildLog,
) -> None:
    data = list(data) if isinstance(data, Iterator) else data  # Each model reads it.
    models = []
    for model, analysis in analyzed:
        errors, error_facts = _layer_errors(model, data, log)
        first = analysis_view(analysis, errors, [*_accuracy(model.built), *error_facts, *_counted_here()])
        models.append([first, *_other_units(model, analysis, options, log)])
    inputs = [{spec.name: spec.shape for spec in analysis.inputs} for _, analysis in analyzed]
    _note_differences([analysis.source_sha256 for _, analysis in analyzed], inputs, log)
    _write(page, models, log)


def write_profile_page(
    page: Path, profiled: Sequence[tuple[ProfileResult, EngineFile | None]], data: Data | None, log: BuildLog
) -> None:
    sources = [file.info.source_sha256 for _, file in profiled if file]
    _note_differences(sources, [result.shapes for result, _ in profiled], log)
    _write(page, [_profile_views(result, file, data, log) for result, file in profiled], log)


def _note_differences(sources: Sequence[str], inputs: Sequence[object], log: BuildLog) -> None:
    if len(set(sources)) > 1:
        log.note("A and B come from different model files, so rows that share a name may do different work")
    if inputs[0] != inputs[-1]:
        log.note("A and B have inputs of different names or shapes")


def _write(page: Path, models: list[list[View]], log: BuildLog) -> None:
    models[0][0] = replace(models[0][0], notes=(*models[0][0].notes, *log.notes))
    write_model_page(page, models)


def _profile_views(result: ProfileResult, file: EngineFile | None, data: Data | None, log: BuildLog) -> list[View]:
    """A served model, or an engine that does not store its source, has only its times."""
    accuracy = _accuracy(file.info if file else None)
    if file is None or not file.source:
        return [profile_view(result, (), {}, accuracy)]
    try:
        whole = InputModel.load(result.name, OpenEngine(file, None), BuilderConfig())
        as_run = whole.with_shapes(BuilderConfig(shapes=result.shapes or None))
        layers = as_run.analyze(replace(_NO_TARGET, kernels=kernels_of(result.layers))).layers
    except (InputError, ModelError) as error:
        log.note(f"the report has no costs for {result.name}: {error}")
        return [profile_view(result, (), {}, accuracy)]
    try:
        model, analysis = whole, whole.analyze(_NO_TARGET)
    except InputError:  # The engine has a dimension with no limit.
        model, analysis = as_run, as_run.analyze(_NO_TARGET)
    errors, error_facts = _layer_errors(as_run, data if file.plan else None, log)
    return [
        profile_view(result, layers, errors, [*accuracy, *error_facts, _COUNTED_COSTS]),
        analysis_view(analysis, errors, [*accuracy, *error_facts, *_counted_here()]),
        *_other_units(model, analysis, _NO_TARGET, log),
    ]


def _other_units(model: InputModel, first: Analysis, options: AnalysisOptions, log: BuildLog) -> Iterator[View]:
    """Analyze for the target's other compute unit. With no target and no memory limit, use a Jetson's two units."""
    target = first.target or (None if options.memory.is_microcontroller else find_target(DEFAULT_JETSON))
    if target is None or target.dla is None:
        return
    unplaced = replace(model, built=model.built and replace(model.built, dla_core=None, placement={}))
    for core in (core for core in (None, 0) if first.target is None or (core is None) != (first.dla_core is None)):
        changes = [option("target", DEFAULT_JETSON)] if first.target is None else []
        changes += ["no DLA"] if core is None and first.target else []
        changes += [] if core is None else [option("dla_core", core), option("allow_gpu_fallback", True)]
        memory = replace(options.memory, target=target)
        try:
            other = unplaced.analyze(replace(options, memory=memory, dla_core=core, allow_gpu_fallback=True))
        except (InputError, ModelError) as error:
            log.note(f"the report has no view of {model.name} for the {'GPU' if core is None else 'DLA'}: {error}")
            continue
        view = analysis_view(other, {}, _counted_here())
        yield replace(view, facts=[("What if", f"analyzed with {' '.join(changes)}"), *view.facts])


def _counted_here() -> Facts:
    return [("Runs", "none: the figures are counted from the graph"), ("Date", f"{now()}, on {processor()}")]


def _accuracy(info: EngineInfo | None) -> Facts:
    return [("Accuracy", describe_evidence(each)) for each in (info.evidence if info else ())]


def _layer_errors(model: InputModel, data: Data | None, log: BuildLog) -> tuple[dict[str, float], Facts]:
    """Return each node's error, and a fact that says how they were measured."""
    if data is None:
        return {}, []
    if model.file is None or not model.file.plan:
        log.note(f"{model.name} is not an engine with a precision plan, so its layers have no error to measure")
        return {}, []
    origin = "memory" if (path := path_if_any(data)) is None else path.name
    runner = LOWERING_NAMES["cpu" if model.file.info.backend == "cpu" else "tensorrt"]
    method = f"relative to FP32, in {runner}, on up to {ERROR_SAMPLES} samples from {origin}"
    return node_errors(model.file, model.network, data), [("Layer errors", method)]
