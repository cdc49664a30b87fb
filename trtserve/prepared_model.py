"""The part of a build that comes before any backend: the graph that will run, its shapes and its precision plan."""

from dataclasses import dataclass, fields, replace

import onnx_ir as ir

from trtserve.backends.base import Backend
from trtserve.backends.cpu.operators import newest_opset
from trtserve.core.config import (
    LOCAL_OPTIONS,
    NO_DLA,
    PRECISION_OPTIONS,
    SHAPE_AND_BATCH_OPTIONS,
    BuilderConfig,
    changed_options,
    uses_dla,
)
from trtserve.core.errors import InputError, ModelError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.core.progress import BuildLog
from trtserve.core.version import VERSION
from trtserve.enginefile.container import EngineFile
from trtserve.graph import weights
from trtserve.graph.dynamic_shapes.data_dependence import index_limits, is_steady
from trtserve.graph.dynamic_shapes.shape_plan import plan_shapes
from trtserve.graph.importers import onnx_importer
from trtserve.graph.network import Network, model_of, network_from
from trtserve.graph.passes.prepare import PreparedGraph, prepare
from trtserve.graph.precisions import node_precisions
from trtserve.precision.accuracy.budget import accepts_error, refuse_ruinous
from trtserve.precision.calibration.cache import discarding_on_failure
from trtserve.precision.calibration.rounding import ALL_8_BITS
from trtserve.precision.lowering.lower import graph_for, user_precisions
from trtserve.precision.planner import Planned, make_plan, with_the_rest_in_fp16, without_hazards
from trtserve.precision.store import read_plan
from trtserve.processing.postprocessors.class_names import check_class_names, read_class_names
from trtserve.processing.preprocessors.image_transform import ImageTransform

_DLA_FIELDS = ("allow_gpu_fallback", "dla_pools")


@dataclass(frozen=True)
class PreparedModel:
    source: ir.Model
    prepared: PreparedGraph
    info: EngineInfo  # Complete, but for what only compiling tells.
    planned: Planned | None = None  # None where every node stays as the source has it.

    @classmethod
    def of(cls, network: Network, config: BuilderConfig, backend: Backend) -> "PreparedModel":
        if not isinstance(network, Network):
            raise InputError(f"expected a Network, not {type(network).__name__}: import a file with Network.load")
        if not network.outputs:
            raise ModelError("the network has no output: call mark_output on a layer's result")
        recipe = None if config.preprocess is None else ImageTransform.parse(config.preprocess)
        class_names = () if config.class_names is None else read_class_names(config.class_names)
        source = model_of(network).model.clone()
        weights.lift_constants(source)
        prepared = prepare(source, newest_opset())  # For any backend, so that a plan fits them all.
        shapes = plan_shapes(prepared, config)
        if recipe is not None:
            recipe.check(shapes.inputs)
        info = EngineInfo(
            backend=backend.name,
            built_for={},
            trtserve_version=VERSION,
            source_name=network.name,
            source_sha256=model_of(network).sha256 or "",
            weight_bytes=0,
            build_ms=0,
            inputs=shapes.inputs,
            outputs=shapes.outputs,
            shape_ranges=shapes.ranges,
            batching=shapes.batching,
            steady=is_steady(prepared.model.graph, shapes.facts),
            index_limits=index_limits(prepared.model.graph, shapes.facts),
            precisions=node_precisions(prepared, shapes.facts),
            preprocess=config.preprocess,
            class_names=class_names,
            notes=(
                *model_of(network).notes,
                *prepared.notes,
                *shapes.notes,
                *check_class_names(shapes.outputs, class_names),
            ),
        )
        return cls(source, prepared, info)

    def with_new_plan(
        self, config: BuilderConfig, build_log: BuildLog, weight_limit: int = ALL_8_BITS, *, lowering: str = "tensorrt"
    ) -> "PreparedModel":
        with discarding_on_failure(config.calib_cache):
            planned = make_plan(self.prepared, config, self.info, weight_limit, build_log)
            replace(self, planned=planned).check_accuracy(lowering)
        notes, warnings = tuple(build_log.notes), tuple(build_log.warnings)
        plan = replace(planned.plan, notes=notes, warnings=warnings, error_accepted=planned.error_is_accepted)
        return self._with(replace(planned, plan=plan), timing_only=config.timing_only, warnings=warnings)

    def with_stored_plan(self, stored: EngineFile, config: BuilderConfig | None = None) -> "PreparedModel":
        """With the `config` of a new build, the plan is fitted to that. Without one it is the engine's, as it runs."""
        if not stored.plan:
            return self
        plan, info = read_plan(stored.plan), stored.info
        planned = Planned(graph_for(plan, self.prepared), plan, info.evidence, None, accepts_error(stored))
        if config is not None:
            if uses_dla(config) and not stored.options.get("fp16"):
                planned = with_the_rest_in_fp16(planned, config)
            planned = without_hazards(planned, config, reshaped=info.shape_ranges != self.info.shape_ranges)
        return self._with(
            planned,
            timing_only=info.timing_only,
            warnings=info.warnings if planned.plan.warnings is None else planned.plan.warnings,
        )

    def check_accuracy(self, lowering: str) -> None:
        """Refuse a plan whose "cpu" or "tensorrt" lowering was measured to be wrong."""
        if self.planned is not None and not self.planned.error_is_accepted:
            refuse_ruinous(self.planned.evidence, lowering)

    def _with(self, planned: Planned, *, timing_only: bool, warnings: tuple[str, ...]) -> "PreparedModel":
        graph, plan = planned.graph, planned.plan
        info = replace(
            self.info,
            precisions=user_precisions(graph, plan, self.info.precisions),
            precision_reasons={origin: why for name, why in plan.reasons.items() for origin in graph.stands_for[name]},
            evidence=planned.evidence,
            timing_only=timing_only,
            notes=self.info.notes + plan.notes,
            warnings=warnings,
        )
        return replace(self, info=info, planned=planned)


def stored_network(stored: EngineFile, origin: str, source: StrPath | None) -> Network:
    """The model that an engine was built from: the one inside it, or else `source`."""
    info = stored.info
    if info.bare_plan:
        raise ModelError(f"{origin} came from a bare plan, which holds no model: start from the ONNX model behind it")
    if source is not None:
        network = Network.load(source)
        if model_of(network).sha256 != info.source_sha256:
            raise ModelError(
                f"{source} is not the model that {origin} was built from ({info.source_name!r}, SHA-256 "
                f"{info.source_sha256}): pass that one, or build {source} afresh"
            )
    elif stored.source:
        model = onnx_importer.from_stored_source(stored.source)
        network = network_from(info.source_name, onnx_importer.ImportedModel(model, info.source_sha256))
    else:
        raise ModelError(f"{origin} was built with --no-source: pass its model as --source {info.source_name}")
    return network


def with_stored_options(config: BuilderConfig, stored: EngineFile) -> BuilderConfig:
    """`config`, with the engine's shape options, recipe, class names and TensorRT options where it has none."""
    asked = " and ".join(f"--{name}" for name in ("int8", "fp16") if stored.options.get(name))
    if asked and config.layer_precision and not (config.int8 or config.fp16 or "*" in config.layer_precision):
        raise InputError(f"--layer-precision starts a new plan, which would drop the engine's {asked}: give that again")
    reshaped = any(getattr(config, name) is not None for name in SHAPE_AND_BATCH_OPTIONS)
    given = changed_options(config)
    own = (
        *given,
        *PRECISION_OPTIONS,
        *LOCAL_OPTIONS,
        "backend",
        "keep_source",
        *(SHAPE_AND_BATCH_OPTIONS if reshaped else ()),
    )
    inherited = {field.name for field in fields(config)}.difference(
        own, _DLA_FIELDS if config.dla_core == NO_DLA else ()
    )
    if config.class_names is None and stored.info.class_names:
        config = replace(config, class_names=stored.info.class_names)
    return replace(config, **{name: value for name, value in stored.options.items() if name in inherited})
