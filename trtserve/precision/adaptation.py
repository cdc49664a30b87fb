"""Adapt a stored precision plan to a rebuild."""

from dataclasses import replace

from trtserve.core.config import BuilderConfig, has_fp32
from trtserve.core.schemes import FP16, HALF, QUANTIZED
from trtserve.core.text import quoted
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.precision import fp16_rules
from trtserve.precision.accuracy.budget import large_errors
from trtserve.precision.lowering.fp16 import fp16_slots
from trtserve.precision.planner import PlannedGraph
from trtserve.precision.probe import unrunnable_nodes

_OTHER_SHAPES = "the ranges and the error were measured before the shapes changed: check them with `trtserve validate`"


def without_unsafe_fp16(planned: PlannedGraph, config: BuilderConfig, *, reshaped: bool) -> PlannedGraph:
    """Move a stored plan's unsafe FP16 and BF16 nodes to FP32: new shapes may overflow, and new rules may find more."""
    plan, model = planned.plan, planned.graph.model
    unpinned = {name: each for name, each in plan.types.items() if name not in plan.pinned} | plan.computes_in
    unsafe: dict[str, str] = {}
    notes = []
    for half in (each for each in HALF if each in unpinned.values()):
        hazards = fp16_rules.unsafe_by_pattern(model, infer_with_subgraphs(model), half, has_fp32=has_fp32(config))
        if found := {name: hazards[name] for name, each in unpinned.items() if each == half and name in hazards}:
            unsafe |= found
            notes.append(f"{quoted(found, 5)} went from {half.upper()} back to FP32: `trtserve inspect` says why")
    notes += [_OTHER_SHAPES] if reshaped and planned.evidence and _OTHER_SHAPES not in plan.notes else []
    is_far = any(large_errors(each, is_classifier=False) for each in planned.evidence)
    if unsafe and is_far and not plan.nodes_in(*QUANTIZED):
        notes.append("the engine's large error predates that change: measure it again with `trtserve validate`")
        planned, plan = replace(planned, evidence=()), replace(plan, warnings=())
    types = {name: precision for name, precision in plan.types.items() if name not in unsafe or precision in QUANTIZED}
    plan = replace(plan, computes_in={name: half for name, half in plan.computes_in.items() if name not in unsafe})
    return replace(planned, plan=replace(plan, types=types, reasons=plan.reasons | unsafe, notes=(*plan.notes, *notes)))


def with_fp16_for_dla(planned: PlannedGraph, config: BuilderConfig) -> PlannedGraph:
    """Adapt a stored plan to a DLA: make its FP32 nodes FP16, unless a pin or an FP16 rule forbids it."""
    plan, model = planned.plan, planned.graph.model
    facts = infer_with_subgraphs(model)
    taken = {*plan.types, *planned.graph.widened, *(node.name for node in unrunnable_nodes(model.graph))}
    free = [node.name or "" for node in model.graph.all_nodes() if node.name not in taken and fp16_slots(node, facts)]
    hazards = fp16_rules.unsafe_by_pattern(model, facts, has_fp32=has_fp32(config))
    types = plan.types | {name: FP16 for name in free if name not in hazards}
    reasons = plan.reasons | {name: hazards[name] for name in free if name in hazards}
    notes = (*plan.notes, "a DLA has no FP32, so the engine's remaining FP32 nodes are now FP16")
    return replace(planned, plan=replace(plan, types=types, reasons=reasons, notes=notes))
