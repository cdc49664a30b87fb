"""`analyze`: from a file and a user's options to an analysis."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from trtserve.analysis.analyzer import AnalysisOptions, Analyzer
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.results import Analysis
from trtserve.analysis.targets import find_target
from trtserve.core.config import SHAPE_AND_BATCH_OPTIONS, BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import OPEN, Shape, shapes_needed
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import EngineFile, holds_engine
from trtserve.graph import weights
from trtserve.graph.dynamic_shapes.shape_plan import ShapePlan, plan_shapes
from trtserve.graph.network import Network, model_of
from trtserve.graph.passes.prepare import prepare

USUAL_JETSON = "jetson-agx-orin"


@dataclass(frozen=True)
class Subject:
    """A model, which may come with what an engine made of it."""

    name: str
    network: Network
    config: BuilderConfig  # Its shape options.
    built: EngineInfo | None = None
    file: EngineFile | None = None

    @classmethod
    def open(cls, path: Path, config: BuilderConfig, source: StrPath | None = None) -> "Subject":
        if holds_engine(path):
            return cls.of_engine(read_any(path), str(path), config, source)
        return cls(path.name, Network.load(path), config)

    @classmethod
    def of_engine(
        cls, file: EngineFile, origin: str, config: BuilderConfig, source: StrPath | None = None
    ) -> "Subject":
        from trtserve.prepared_model import stored_network, with_stored_options

        stored = with_stored_options(config, file)
        shapes = BuilderConfig(**{name: getattr(stored, name) for name in SHAPE_AND_BATCH_OPTIONS})
        return cls(Path(origin).name, stored_network(file, origin, source), shapes, file.info, file)

    def analyze(self, question: AnalysisOptions) -> Analysis:
        question, notes = _settled(replace(question, built=self.built))
        source = model_of(self.network).model.clone()
        weights.lift_constants(source)
        prepared = prepare(source, onnx.defs.onnx_opset_version())
        plan = plan_shapes(prepared, replace(self.config, dla_core=question.dla_core))
        is_ranged = self.config.max_shapes is not None or self.config.max_batch is not None
        shapes, shape_notes = _shapes(plan, is_ranged=is_ranged)
        notes += (*model_of(self.network).notes, *prepared.notes, *shape_notes)
        return Analyzer(prepared, shapes, question).analysis(self.name, model_of(self.network).sha256 or "", notes)


def _settled(question: AnalysisOptions) -> tuple[AnalysisOptions, tuple[str, ...]]:
    built, room, notes = question.built, question.room, tuple[str, ...]()
    if question.dla_core is None and built is not None and built.dla_core is not None:
        question = replace(question, dla_core=built.dla_core, allow_gpu_fallback=True)
    elif question.dla_core is not None and room.target is None:
        room = MemoryBudget(find_target(USUAL_JETSON), room.ram, room.flash)
        notes = (f"--dla-core without --target stands for {USUAL_JETSON}",)
    if question.dla_core is not None and (target := room.target) is not None:
        cores = target.dla.cores if target.dla else 0
        if question.dla_core >= cores:
            found = f"only DLA core {' and '.join(map(str, range(cores)))}" if cores else "no DLA"
            raise InputError(f"DLA core {question.dla_core} cannot be had: {target.title} has {found}")
    return replace(question, room=room), notes


def _shapes(plan: ShapePlan, *, is_ranged: bool) -> tuple[dict[str, Shape], list[str]]:
    """The largest, where the user gave a range. Otherwise a batch is 1, and any other open size is asked for."""
    shapes, wanted, notes = {}, {}, []
    for spec in plan.inputs:
        limits = plan.ranges.get(spec.name)
        sizes = list((limits.max if is_ranged else limits.opt) if limits else (OPEN, OPEN))
        if limits and sizes and sizes[0] == OPEN:
            sizes[0] = 1
        if limits and sizes and limits.min[0] != limits.max[0] and not is_ranged:
            notes = [f"the first dimension can vary, and is taken as {sizes[0]}; see --shapes"]
        shapes[spec.name] = tuple(sizes)
        if OPEN in sizes:
            pairs = zip(sizes, spec.spelled(), strict=False)
            wanted[spec.name] = tuple(label if size == OPEN else size for size, label in pairs)
    if wanted:
        raise shapes_needed(wanted)
    if is_ranged and any(each.min != each.max for each in plan.ranges.values()):
        notes = ["the figures are for the largest shapes of the range"]
    return shapes, notes + [note for note in plan.notes if "fixes the batch" in note or "a DLA takes" in note]
