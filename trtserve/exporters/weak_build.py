"""Choose how a weakly typed export expresses its plan: by dynamic ranges, or by Q/DQ where ranges would lose it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trtserve.core.config import BuilderConfig, uses_dla
from trtserve.core.errors import ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.progress import BuildLog, Progress
from trtserve.core.schemes import FP16, FP32, INT8
from trtserve.core.text import quoted
from trtserve.exporters.exportable import refuse_seven_bits
from trtserve.graph.dla.placement import (
    Prediction,
    by_source_node,
    describe_segments,
    predict_lowered,
    segment_warnings,
)
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.precision.lowering.lower import lower
from trtserve.precision.lowering.weakly_typed import hinted_precisions
from trtserve.precision.planned_macs import with_planned_macs
from trtserve.precision.planner import PlannedGraph
from trtserve.precision.ranges_check import (
    accuracy_lost_to_ranges,
    check_for_dla,
    how_to_plan_for_dla,
    ranges_differ,
    with_ranges_measured,
)
from trtserve.prepared_model import PreparedModel

_UNMEASURED = "the engine's error was measured only for Q/DQ, which rounds fewer tensors"


@dataclass(frozen=True)
class WeakBuild:
    """A lowered graph, the settings to build it with, and a description of what they give."""

    graph: PreparedGraph
    hints: TypeHints
    info: EngineInfo

    def placement(self) -> Prediction:
        return predict_lowered(self.graph, self.info.precisions, added=FP16 if self.hints.fp16 else FP32)

    def placed_on(self, dla_core: int | None) -> "WeakBuild":
        found = self.placement()
        placement, reasons = by_source_node(self.graph, found.reasons)
        note = f"on an Orin with JetPack 6, {describe_segments(found.segments, found.crossings)}"
        notes, warnings = (*self.info.notes, note), (*self.info.warnings, *segment_warnings(found.segments))
        info = replace(self.info, dla_core=dla_core, placement=placement, placement_reasons=reasons)
        return replace(self, info=replace(info, notes=notes, warnings=warnings))

    def layers_needing_pins(self) -> list[str]:
        """Return the float layers that TensorRT would make INT8 if it ignored their pins.

        Such a layer has a range on its input, and on its own result or on that of the next node.
        """
        ranges = self.hints.ranges
        return [
            self.graph.stands_for[node.name or ""][0]
            for node in self.graph.model.graph
            if node.name in self.hints.pins and node.op_type in WEIGHTED
            if any(value and value.name in ranges for value in node.inputs)
            if any(value.name in ranges for each in (node, *node.successors()) for value in each.outputs)
        ]


def weak_build(
    model: PreparedModel,
    config: BuilderConfig,
    plan_options: Mapping[str, Any],
    progress: Progress | None,
    *,
    for_nvinfer: bool,
) -> WeakBuild:
    """Lower a model for trtexec or for nvinfer, which obeys no pins and has no FP16 beside INT8."""
    planned = model.planned
    assert planned is not None
    info = replace(model.info, notes=planned.plan.notes)
    if not planned.plan.nodes_in(INT8):
        return _lowered(planned, info, "tensorrt-ranges" if uses_dla(config) else "tensorrt-pins", fp16=True)
    refuse_seven_bits(planned.plan)
    info = with_ranges_measured(info, model.graph, planned, BuildLog(progress))
    is_unmeasured = bool(info.evidence) and info.ranges_evidence is None and ranges_differ(planned)
    if uses_dla(config):
        check_for_dla(info, plan_options)
        if is_unmeasured:
            raise ModelError(f"{_UNMEASURED} than a DLA does: {how_to_plan_for_dla()}")
        return _lowered(planned, info, "tensorrt-ranges", fp16=True)
    fp16 = bool(planned.plan.nodes_in(FP16)) and not for_nvinfer
    by_ranges = _lowered(planned, info, "tensorrt-ranges", fp16=fp16)
    if is_unmeasured:
        why = _UNMEASURED
    elif lost := accuracy_lost_to_ranges(info, plan_options):
        why = f"a cache would lose accuracy: {lost}"
    elif 2 * by_ranges.info.macs_by_precision.get(INT8, 0) < info.macs_by_precision.get(INT8, 0):
        why = "a cache would leave most of the INT8 layers' work in floating point"
    elif for_nvinfer and (layers := by_ranges.layers_needing_pins()):
        why = f"with a cache, nvinfer could not keep {quoted(layers, 5)} out of INT8"
    else:
        return by_ranges
    note = f"the model has Q/DQ nodes, which need TensorRT 8 or later, in place of a cache's ranges, because {why}"
    return _lowered(planned, replace(info, notes=(*info.notes, note), ranges_evidence=None), "tensorrt-pins", fp16=fp16)


def without_fp16(build: WeakBuild, planned: PlannedGraph) -> WeakBuild:
    """Return the same INT8 build with FP32 for its other nodes.

    Pins stay only where a range could make a node INT8 against the plan, because JetPack 4 cannot pin any.
    """
    pins = {name: to for name, to in build.hints.pins.items() if name in planned.plan.reasons and build.hints.ranges}
    return _described(planned, build.info, build.graph, replace(build.hints, fp16=False, pins=pins))


def _lowered(planned: PlannedGraph, info: EngineInfo, lowering: str, *, fp16: bool) -> WeakBuild:
    graph = lower(planned.graph, planned.plan, lowering)
    assert graph.hints is not None
    if fp16:
        return _described(planned, info, graph, graph.hints)
    return without_fp16(WeakBuild(graph, graph.hints, info), planned)


def _described(planned: PlannedGraph, info: EngineInfo, graph: PreparedGraph, hints: TypeHints) -> WeakBuild:
    macs = with_planned_macs(info, planned, hints).macs_by_precision
    precisions = hinted_precisions(graph, hints, info.precisions)
    return WeakBuild(graph, hints, replace(info, precisions=precisions, macs_by_precision=macs))
