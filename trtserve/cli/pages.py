"""Gather what the HTML report shows of one model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtserve.analysis.analyze import USUAL_JETSON, Subject
from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.results import Analysis
from trtserve.analysis.targets import find_target
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError, ModelError
from trtserve.core.timing import Profile
from trtserve.enginefile.container import EngineFile
from trtserve.report import terminal
from trtserve.report.model_page import Side


def analyzed_side(subject: Subject, question: AnalysisOptions, analysis: Analysis, data: Path | None) -> Side:
    built = subject.built
    return Side(
        name=subject.name,
        views=_views(subject, question, analysis),
        info=built,
        errors=_errors(subject, data),
    )


def profiled_side(name: str, file: EngineFile | None, profile: Profile, data: Path | None) -> Side:
    """A server's model, or one whose engine has no source, has only its measured layers."""
    if file is None or not file.source:
        return Side(name=name, views={}, info=file.info if file else None, profile=profile)
    subject = Subject.of_engine(file, name, BuilderConfig(shapes=profile.shapes or None))
    question = AnalysisOptions(room=MemoryBudget(None, None, None))
    side = analyzed_side(subject, question, subject.analyze(question), data if file.plan else None)
    return replace(side, profile=profile)


def _views(subject: Subject, question: AnalysisOptions, asked: Analysis) -> dict[str, Analysis]:
    """What was asked for, and then the target's other compute unit. Without a target, a Jetson's two."""
    views = {_unit(asked): asked}
    room = (
        MemoryBudget(find_target(USUAL_JETSON), None, None)
        if asked.target is None
        else replace(question.room, target=asked.target)
    )
    cores: Sequence[int | None] = (None, 0) if room.target and room.target.dla else ()
    for core in (core for core in cores if asked.target is None or (core is None) != (asked.dla_core is None)):
        built = subject.built and replace(subject.built, dla_core=None, placement={})
        try:
            other = replace(subject, built=built).analyze(
                replace(question, room=room, dla_core=core, allow_gpu_fallback=True)
            )
        except (InputError, ModelError) as error:
            terminal.note(f"the report has no view for the {'GPU' if core is None else 'DLA'}: {error}")
            continue
        views[_unit(other)] = other
    return views


def _unit(analysis: Analysis) -> str:
    devices = {each.device for each in analysis.layers}
    unit = "DLA and GPU" if analysis.dla_core is not None else "GPU" if "gpu" in devices else "CPU"
    return unit if analysis.target is None else f"{analysis.target.title}: {unit}"


def _errors(subject: Subject, data: Path | None) -> dict[str, float]:
    if data is None:
        return {}
    if subject.file is None or not subject.file.plan:
        terminal.note(f"{subject.name} has no FP16 or INT8 plan, so its layers have no error to measure")
        return {}
    from trtserve.validation import node_errors

    return node_errors(subject.file, subject.network, data)
