"""Apply a precision plan to the float graph, giving the graph that a backend compiles."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx_ir as ir

from trtserve.backends.cpu.operators import IR_VERSION
from trtserve.core.errors import InputError, ModelError, UnavailableError
from trtserve.core.option_names import option
from trtserve.core.schemes import BF16, FP8, FP16, FP32, HALF, INT4, INT8, SCHEMES
from trtserve.core.text import quoted
from trtserve.graph.passes.prepare import PreparedGraph, remove_dead_nodes, with_opset
from trtserve.graph.precisions import quantized_nodes
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.weights import weight_bytes
from trtserve.precision.calibration.equalization import equalized
from trtserve.precision.float_graph import float_graph
from trtserve.precision.fp16_source import with_source_fp16
from trtserve.precision.lowering.dynamic_ranges import round_as_ranges_do
from trtserve.precision.lowering.fp8_int4 import lower_fp8, lower_int4_cpu, lower_int4_tensorrt
from trtserve.precision.lowering.fp16 import lower_fp16
from trtserve.precision.lowering.int8_cpu import lower_int8_cpu
from trtserve.precision.lowering.int8_tensorrt import lower_int8_tensorrt
from trtserve.precision.lowering.parser_faults import avoid_parser_faults
from trtserve.precision.lowering.prequantized import convert_for_tensorrt
from trtserve.precision.lowering.qdq_check import check_qdq, int8_faults
from trtserve.precision.lowering.weakly_typed import add_hints
from trtserve.precision.plan import PrecisionPlan
from trtserve.precision.probe import TensorProbe

_SIMULATED = "the CPU only simulates {}, and is slower in it than in FP32: this engine is for checking, not speed"
_SEVEN_BITS = (
    "on the CPU the weights use 7 bits, because without VNNI its fast INT8 kernels overflow with 8. "
    "A rebuild or an export for a GPU gets all 8"
)


def graph_for(plan: PrecisionPlan, prepared: PreparedGraph) -> PreparedGraph:
    """Recreate the float graph that a stored plan was made for. Raise ModelError if its nodes have changed."""
    graph = float_graph(
        prepared,
        for_int8=plan.needs_upgrade,
        may_merge=lambda _, follower: follower not in plan.unmerged,
        rewrite=plan.rewritten,
    )
    # A newer opset upgrade may add helper nodes that the plan does not know. They stay in FP32.
    planned_for = {graph.stands_for.get(name) for name in plan.nodes}
    changed = {name for name, origins in graph.stands_for.items() if origins not in planned_for}
    if changed := changed | set(plan.nodes).difference(graph.stands_for):
        raise ModelError(
            f"the engine's precision plan no longer matches the graph, at node {quoted(sorted(changed), 5)}: "
            "keep the engine's shapes, or give the precision options again to make a new plan"
        )
    return graph


def lower(graph: PreparedGraph, plan: PrecisionPlan, lowering: str) -> PreparedGraph:
    """Return a copy of the graph with the plan applied, in the form that `lowering` names.

    "cpu" is for ONNX Runtime, and "tensorrt" is strongly typed, with casts and Q/DQ. For a weakly typed build,
    "tensorrt-pins" replaces the casts with layer precisions, and "tensorrt-ranges" also Q/DQ with dynamic ranges.
    """
    plan, is_weak = _plan_for(lowering, graph, plan), lowering in ("tensorrt-pins", "tensorrt-ranges")
    if is_weak and (scheme := next((SCHEMES[each] for each in plan.schemes if SCHEMES[each].strongly_typed), None)):
        raise UnavailableError(
            f"{scheme.title} needs a strongly typed build, with TensorRT 10 or later, and this one is weakly typed: "
            f"make a new precision plan with {option(scheme.substitute, True)}"
        )
    in_graph = replace(plan, types=dict.fromkeys(plan.nodes_in(INT8), INT8)) if is_weak else plan
    lowered = _apply_plan(graph, in_graph, lowering, emulate=lowering == "cpu")
    lowered.schemes = tuple(plan.schemes)
    remove_dead_nodes(lowered.model.graph)
    if lowering != "cpu":
        avoid_parser_faults(lowered)
        lowered.faults = int8_faults(lowered.model)
        for node in lowered.model.graph.all_nodes():
            lowered.stands_for.setdefault(node.name or "", ("",))
    if is_weak:
        add_hints(lowered, plan, as_ranges=lowering == "tensorrt-ranges")
    return lowered


def lower_unplanned(prepared: PreparedGraph, lowering: str) -> PreparedGraph:
    """Lower a graph that has no precision plan: every node keeps the source's precision."""
    if lowering == "cpu":
        return prepared
    prequantized = bool(quantized_nodes(prepared.model.graph))
    graph = float_graph(prepared, for_int8=prequantized, may_merge=lambda *_: False)
    types = {node.name or "": INT8 for node in quantized_nodes(graph.model.graph)}
    return lower(graph, PrecisionPlan(tuple(graph.stands_for), types, prequantized=prequantized), lowering)


def simulated(graph: PreparedGraph, plan: PrecisionPlan, lowering: str) -> PreparedGraph:
    """Return the CPU lowering as it is, or a simulation for the CPU of "tensorrt" or of a DLA's "ranges"."""
    has_ranges = bool(plan.nodes_in(INT8)) and not plan.prequantized
    if lowering == "ranges" and not has_ranges:
        raise InputError(
            f"only an engine that trtserve quantized to INT8 has ranges: use {option('lowering', 'tensorrt')}"
        )
    if lowering == "ranges" or (lowering == "tensorrt" and plan.for_dla and has_ranges):
        return round_as_ranges_do(lower(graph, plan, "tensorrt-ranges"))
    lowered = _apply_plan(graph, _plan_for(lowering, graph, plan), lowering, emulate=True)
    lowered.literal_qdq |= lowering != "cpu"
    return lowered


def probe_lowering(graph: PreparedGraph, plan: PrecisionPlan, lowering: str, tensors: Collection[str]) -> TensorProbe:
    lowered = simulated(graph, plan, lowering)
    return TensorProbe(lowered.model, tensors, exact=lowered.literal_qdq)


def _plan_for(lowering: str, graph: PreparedGraph, plan: PrecisionPlan) -> PrecisionPlan:
    """TensorRT gets an FP16 source's own precision back, also in the layers that have INT4 weights."""
    if lowering == "cpu":
        return plan
    widened = dict.fromkeys(graph.widened.intersection(plan.nodes_in(INT4)), FP16)
    return replace(with_source_fp16(graph, plan), computes_in=widened | plan.computes_in)


def _apply_plan(graph: PreparedGraph, plan: PrecisionPlan, lowering: str, *, emulate: bool) -> PreparedGraph:
    int8 = set(plan.nodes_in(INT8))
    graph = equalized(graph, plan.factors, int8)
    if lowering != "cpu":
        convert_for_tensorrt(graph)
    # The CPU needs no newer opset for BF16's casts or for its own INT4 kernel.
    _raise_opset(graph, [each for each in plan.schemes if each == FP8 or (lowering != "cpu" and each in (BF16, INT4))])
    facts, computes_in = infer_with_subgraphs(graph.model), plan.types | plan.computes_in
    for precision in HALF:
        if nodes := {name for name, each in computes_in.items() if each == precision}:
            lower_fp16(graph.model, nodes, facts, precision, emulate=emulate)
    if int8 and not plan.prequantized:
        (lower_int8_cpu if lowering == "cpu" else lower_int8_tensorrt)(graph, plan, facts)
    if plan.nodes_in(FP8):
        lower_fp8(graph, plan, emulate=emulate)
    if plan.nodes_in(INT4):
        lower_int4_cpu(graph, plan) if lowering == "cpu" else lower_int4_tensorrt(graph, plan, emulate=emulate)
    return graph


def _raise_opset(graph: PreparedGraph, precisions: Iterable[str]) -> None:
    opset = max((SCHEMES[name].opset for name in precisions), default=0)
    if graph.model.opset_imports.get("", opset) < opset:
        graph.model = with_opset(graph.model, opset)
    if opset:
        graph.model.ir_version = max(graph.model.ir_version, IR_VERSION)


def planned_weight_bytes(graph: PreparedGraph, plan: PrecisionPlan) -> int:
    """Return the size of the weights in their planned types. TensorRT often gets FP32 weights and converts them."""
    plan, total = with_source_fp16(graph, plan), weight_bytes(graph.model)
    for value in {id(each.const_value): each for each in graph.model.graph.initializers.values()}.values():
        if (tensor := value.const_value) is not None and tensor.dtype == ir.DataType.FLOAT and value.uses():
            bits = []
            for reader, index in value.uses():
                scheme = SCHEMES.get(plan.types.get(reader.name or "", FP32))
                bits.append(32 if scheme is None or (scheme.quantized and index != 1) else scheme.bits)
            total -= tensor.size * (32 - max(bits)) // 8
    total += sum(each.scales.nbytes for layers in plan.rounded.values() for each in layers.values())
    return total + sum(each.scales.nbytes for each in plan.weights.values())


def user_precisions(graph: PreparedGraph, plan: PrecisionPlan, unlowered: dict[str, str]) -> dict[str, str]:
    """Return the precision of each source node. One that was expanded into several gets the lowest of theirs."""
    raised = graph.widened.intersection(plan.nodes_in(FP32))  # An FP16 node of the source that is pinned to FP32.
    precisions = unlowered | {origin: FP32 for name in raised for origin in graph.stands_for[name]}
    for precision in SCHEMES:
        for name in plan.nodes_in(precision):
            precisions.update(dict.fromkeys(graph.stands_for[name], precision))
    running = graph.running_origins()
    for node in reversed(graph.source):  # A folded constant takes its reader's precision.
        readers = [precisions.get(reader.name or "") for reader in node.successors()]
        if node.name not in running and precisions[node.name or ""] == FP32 and readers and readers[0] in SCHEMES:
            precisions[node.name or ""] = readers[0]
    return precisions


def cpu_notes(graph: PreparedGraph, plan: PrecisionPlan) -> list[str]:
    emulated = " and ".join(SCHEMES[name].title for name in plan.schemes if name in (FP16, BF16, FP8))
    notes = [_SIMULATED.format(emulated)] if emulated else []
    notes += [_SEVEN_BITS] if plan.cpu_weights else []
    if plan.prequantized and (faults := check_qdq(lower(graph, plan, "tensorrt").model)):
        notes.append(f"TensorRT would refuse this model, in {len(faults)} place(s): {'; '.join(faults[:5])}")
    return notes
