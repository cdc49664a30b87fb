"""The model to analyze, loaded from a model file or from an engine, and the steps of its analysis."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import onnx

from trtserve.analysis.advice import Adviser
from trtserve.analysis.analyzer import AnalysisOptions, Analyzer
from trtserve.analysis.dla_plan import DlaPlan, plan_for_dla
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.input_shapes import InputShapes
from trtserve.analysis.results import Analysis
from trtserve.analysis.targets import find_target
from trtserve.analysis.verdict import with_verdict
from trtserve.core.config import SHAPE_AND_BATCH_OPTIONS, BuilderConfig, check_dla_precisions
from trtserve.core.errors import InputError, ModelError
from trtserve.core.import_options import ModelFile
from trtserve.core.info import MADE_UP_WEIGHTS, TIMING_ONLY, EngineInfo
from trtserve.core.option_names import option
from trtserve.core.profiles import fits
from trtserve.core.schemes import INT8
from trtserve.core.shapes import format_shapes, parse_shapes
from trtserve.enginefile.container import EngineFile
from trtserve.exporters.exportable import Exportable, check_source, engine_of, network_of
from trtserve.graph import weights
from trtserve.graph.dynamic_shapes.shape_plan import plan_shapes
from trtserve.graph.network import Network, model_of
from trtserve.graph.passes.prepare import prepare
from trtserve.preprocess_setup.images import fit_inputs_to_images
from trtserve.stored_model import stored_network, with_stored_options

DEFAULT_JETSON = "jetson-agx-orin"


@dataclass(frozen=True)
class InputModel:
    """A network, with its engine if it came from one."""

    name: str
    network: Network
    given: BuilderConfig  # The shape options of the call, without an engine's stored ones.
    config: BuilderConfig  # Only the options that decide the inputs and their shapes are used.
    built: EngineInfo | None = None
    file: EngineFile | None = None

    @classmethod
    def load(cls, name: str, model: Exportable, config: BuilderConfig, source: ModelFile | None = None) -> "InputModel":
        """An engine's stored shapes apply unless `config` has others."""
        check_source(model, source)
        if (file := engine_of(model)) is None:
            return cls(Path(name).name, network_of(model), config, config)
        shapes = _engine_config(config, file)
        return cls(Path(name).name, stored_network(file, name, source), config, shapes, file.info, file)

    def with_shapes(self, config: BuilderConfig) -> "InputModel":
        """Return what `load` gives for `config`, without reading the model again."""
        return replace(self, given=config, config=config if self.file is None else _engine_config(config, self.file))

    def analyze(self, options: AnalysisOptions) -> Analysis:
        options, notes = _with_dla_defaults(replace(options, built=self.built))
        source = model_of(self.network).model.clone()
        weights.lift_constants(source)
        prepared = prepare(source, onnx.defs.onnx_opset_version())
        fit_inputs_to_images(prepared, self.config)
        plan = plan_shapes(prepared, replace(self.config, dla_core=options.dla_core))
        inputs = InputShapes(prepared, plan, self.config, self.given, self.built, options.memory != MemoryBudget())
        options = replace(options, on_dla=self._dla_plan(options))
        analyzer = max((Analyzer(prepared, each, options) for each in inputs.candidates), key=attrgetter("ram_bytes"))
        imported = model_of(self.network)
        notes += (*imported.notes, *prepared.notes, *inputs.notes(analyzer.shapes))
        adviser = Adviser(analyzer, inputs, lambda new: analyzer.with_options(replace(new, on_dla=self._dla_plan(new))))
        analysis = with_verdict(analyzer.analysis(self.name, imported.sha256 or "", notes), adviser)
        if options.on_dla is not None and inputs.varies:
            with suppress(InputError, ModelError):  # Shapes that a build would refuse are no advice.
                analysis = replace(analysis, warnings=(*analysis.warnings, *self._if_fixed(analysis, analyzer, inputs)))
        if imported.has_made_up_weights:
            return replace(analysis, has_made_up_weights=True, warnings=(MADE_UP_WEIGHTS, *analysis.warnings))
        if self.built is not None and self.built.timing_only:
            return replace(analysis, warnings=(TIMING_ONLY, *analysis.warnings))
        return analysis

    def _if_fixed(self, analysis: Analysis, analyzer: Analyzer, inputs: InputShapes) -> Iterator[str]:
        """Say how many layers the DLA would run at fixed shapes, if that is more than it runs for their range."""
        shapes = format_shapes(analyzer.shapes)
        fixed, words = BuilderConfig(shapes=shapes), option("shapes", shapes)
        if inputs.plan.freed:  # Only `max_batch` frees a batch.
            fixed = BuilderConfig(min_shapes=shapes, max_batch=inputs.batch_of(analyzer.shapes))
            words = f"{option('min_shapes', shapes)} and {option('max_batch', fixed.max_batch)}"
        config = replace(self.config, **{key: getattr(fixed, key) for key in SHAPE_AND_BATCH_OPTIONS})
        layers = replace(self, given=fixed, config=config).analyze(analyzer.options).layers
        before, after = (sum(each.device == "dla" for each in those) for those in (analysis.layers, layers))
        if after > before:
            yield f"with {words} in place of a range, the DLA runs {after} of {len(layers)} layers"

    def _dla_plan(self, options: AnalysisOptions) -> DlaPlan | None:
        """Return None without a DLA, or for an engine that has TensorRT's actual placement."""
        if options.dla_core is None or (self.built and self.built.placement and not options.precisions):
            return None
        config = replace(self.config, dla_core=options.dla_core, allow_gpu_fallback=options.allow_gpu_fallback)
        check_dla_precisions(config, options.precisions)
        stored = None if options.precisions else self.file
        target = options.memory.target or find_target(DEFAULT_JETSON)
        return plan_for_dla(self.network, config, stored, target, int8=INT8 in options.precisions)


def _engine_config(config: BuilderConfig, file: EngineFile) -> BuilderConfig:
    stored = with_stored_options(config, file)
    kept = {key: getattr(stored, key) for key in (*SHAPE_AND_BATCH_OPTIONS, "preprocess", "postprocess")}
    return _with_freed_batch(replace(BuilderConfig(**kept), tokenizer=file.info.text), file)


def _with_freed_batch(config: BuilderConfig, file: EngineFile) -> BuilderConfig:
    """Shapes replace an engine's stored `max_batch`, but its model may take their batch only through that option."""
    if not (config.shapes and file.options.get("max_batch") and file.info.batching.mergeable):
        return config
    shapes = parse_shapes(config.shapes)
    rows = {shape[0] for shape in shapes.values() if shape}
    if any((config.max_batch, config.min_shapes, config.max_shapes)) or len(rows) != 1:
        return config
    return replace(config, min_shapes=shapes, max_batch=rows.pop()) if fits(file.info.shape_ranges, shapes) else config


def _with_dla_defaults(options: AnalysisOptions) -> tuple[AnalysisOptions, tuple[str, ...]]:
    """Take the DLA core from the engine, or assume a Jetson for it. Return the options and any notes."""
    built, memory, notes = options.built, options.memory, tuple[str, ...]()
    if options.dla_core is None and built is not None and built.dla_core is not None:
        options = replace(options, dla_core=built.dla_core, allow_gpu_fallback=True)
    elif options.dla_core is not None and memory.target is None:
        memory = MemoryBudget(find_target(DEFAULT_JETSON), memory.ram, memory.flash)
        notes = (f"{option('dla_core')} was given without {option('target')}, so the target is {DEFAULT_JETSON}",)
    if options.dla_core is not None and (target := memory.target) is not None:
        cores = target.dla.cores if target.dla else 0
        if options.dla_core >= cores:
            found = f"only DLA core {' and '.join(map(str, range(cores)))}" if cores else "no DLA"
            raise InputError(
                f"DLA core {options.dla_core} does not exist, because {target.title} has {found}: "
                f"change {option('dla_core')} or {option('target')}"
            )
    return replace(options, memory=memory), notes
