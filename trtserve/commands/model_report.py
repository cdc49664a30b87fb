"""Collect the analyses, layer errors and times that the HTML report of `analyze` and `profile` shows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.input_model import DEFAULT_JETSON, InputModel
from trtserve.analysis.results import Analysis
from trtserve.analysis.targets import find_target
from trtserve.core.config import BuilderConfig, Data
from trtserve.core.errors import InputError, ModelError
from trtserve.core.progress import BuildLog
from trtserve.core.timing import Profile, ProfileResult
from trtserve.enginefile.container import EngineFile
from trtserve.exporters.exportable import OpenEngine
from trtserve.report.model_page import ReportedModel, write_model_page
from trtserve.validation import node_errors


def analyzed_model(
    model: InputModel, analysis: Analysis, options: AnalysisOptions, data: Data | None, log: BuildLog
) -> ReportedModel:
    views = _views(model, analysis, options, log)
    return ReportedModel(name=model.name, views=views, info=model.built, errors=_layer_errors(model, data, log))


def write_profile_page(
    page: Path, profiled: Sequence[tuple[ProfileResult, EngineFile | None]], data: Data | None, log: BuildLog
) -> None:
    write_model_page(page, [_profiled_model(result.name, file, result, data, log) for result, file in profiled])


def _profiled_model(
    name: str, file: EngineFile | None, profile: Profile, data: Data | None, log: BuildLog
) -> ReportedModel:
    """A served model, or an engine that does not store its source, gets only its measured layers."""
    if file is None or not file.source:
        return ReportedModel(name=name, views={}, info=file.info if file else None, profile=profile)
    model = InputModel.load(name, OpenEngine(file, None), BuilderConfig(shapes=profile.shapes or None))
    options = AnalysisOptions(memory=MemoryBudget())
    reported = analyzed_model(model, model.analyze(options), options, data if file.plan else None, log)
    return replace(reported, profile=profile)


def _views(model: InputModel, first: Analysis, options: AnalysisOptions, log: BuildLog) -> dict[str, Analysis]:
    """Return `first`, and an analysis for the target's other compute unit. With no target, add a Jetson's two."""
    views = {_compute_unit(first): first}
    if first.target is None:
        memory = MemoryBudget(find_target(DEFAULT_JETSON))
    else:
        memory = replace(options.memory, target=first.target)
    cores: Sequence[int | None] = (None, 0) if memory.target and memory.target.dla else ()
    unplaced = replace(model, built=model.built and replace(model.built, dla_core=None, placement={}))
    for core in (core for core in cores if first.target is None or (core is None) != (first.dla_core is None)):
        try:
            other = unplaced.analyze(replace(options, memory=memory, dla_core=core, allow_gpu_fallback=True))
        except (InputError, ModelError) as error:
            log.note(f"the report has no view for the {'GPU' if core is None else 'DLA'}: {error}")
            continue
        views[_compute_unit(other)] = other
    return views


def _compute_unit(analysis: Analysis) -> str:
    devices = {each.device for each in analysis.layers}
    unit = "DLA and GPU" if analysis.dla_core is not None else "GPU" if "gpu" in devices else "CPU"
    return unit if analysis.target is None else f"{analysis.target.title}: {unit}"


def _layer_errors(model: InputModel, data: Data | None, log: BuildLog) -> dict[str, float]:
    if data is None:
        return {}
    if model.file is None or not model.file.plan:
        log.note(f"{model.name} is not an engine with a precision plan, so its layers have no error to measure")
        return {}
    return node_errors(model.file, model.network, data)
