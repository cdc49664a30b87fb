"""Count the MACs in each precision of a plan, as a backend builds it."""

from trtserve.core.info import EngineInfo
from trtserve.core.schemes import FP16, FP32
from trtserve.graph.cost.macs import with_macs
from trtserve.graph.passes.prepare import TypeHints
from trtserve.precision.planner import PlannedGraph


def with_planned_macs(info: EngineInfo, planned: PlannedGraph, hints: TypeHints | None = None) -> EngineInfo:
    """`hints` are those of a weakly typed build, which may leave some layers in a higher precision than planned."""
    types = planned.plan.types
    if hints is not None:
        types = types | dict.fromkeys(hints.unranged, FP16)
        types = {name: FP32 if each == FP16 and not hints.fp16 else each for name, each in types.items()}
    return with_macs(info, planned.graph, types, (request.arrays for request in planned.evaluation or ()))
