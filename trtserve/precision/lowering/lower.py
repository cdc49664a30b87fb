"""From a plan to the graph that a backend is given."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from trtserve.core.errors import ModelError
from trtserve.core.text import quoted
from trtserve.graph.passes.prepare import PreparedGraph, remove_dead_nodes
from trtserve.graph.precisions import quantized_nodes
from trtserve.graph.shape_inference.inference import nested_facts
from trtserve.graph.weights import weight_bytes
from trtserve.precision.calibration.equalization import equalized
from trtserve.precision.float_graph import float_graph
from trtserve.precision.lowering.fp16 import lower_fp16
from trtserve.precision.lowering.int8_cpu import lower_int8_cpu
from trtserve.precision.lowering.int8_tensorrt import lower_int8_tensorrt
from trtserve.precision.lowering.parser_faults import avoid_parser_faults
from trtserve.precision.lowering.prequantized import convert_for_tensorrt
from trtserve.precision.lowering.qdq_check import int8_faults
from trtserve.precision.lowering.weakly_typed import add_hints
from trtserve.precision.plan import FP16, INT8, PrecisionPlan
from trtserve.precision.probe import Probe


def graph_for(plan: PrecisionPlan, prepared: PreparedGraph) -> PreparedGraph:
    """The float graph that a stored plan was made for."""
    graph = float_graph(
        prepared, for_int8=bool(plan.nodes_in(INT8)), may_merge=lambda _, follower: follower not in plan.unmerged
    )
    # An opset's upgrade may have gained helper nodes since the plan was made. They stay in FP32.
    planned_for = {graph.stands_for.get(name) for name in plan.nodes}
    changed = {name for name, origins in graph.stands_for.items() if origins not in planned_for}
    if changed := changed | set(plan.nodes).difference(graph.stands_for):
        raise ModelError(
            f"the engine's precision plan does not fit the graph as it is now, at node {quoted(sorted(changed), 5)}: "
            "keep the engine's shapes, or give the precision options again to make a new plan"
        )
    return graph


def lower(graph: PreparedGraph, plan: PrecisionPlan, lowering: str) -> PreparedGraph:
    """One of four lowerings.

    "cpu" is for ONNX Runtime, and "tensorrt" is a typed graph with casts and Q/DQ. For a weakly typed build,
    "tensorrt-pins" has pinned nodes in place of the casts, and "tensorrt-ranges" also ranges in place of Q/DQ.
    """
    is_weak = lowering in ("tensorrt-pins", "tensorrt-ranges")
    in_graph = replace(plan, types=dict.fromkeys(plan.nodes_in(INT8), INT8)) if is_weak else plan
    lowered = _with_every_tensor(graph, in_graph, lowering, emulate=lowering == "cpu")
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
    """Every node in the source's own precision."""
    if lowering == "cpu":
        return prepared
    arrived = bool(quantized_nodes(prepared.model.graph))
    graph = float_graph(prepared, for_int8=arrived, may_merge=lambda *_: False)
    types = {node.name or "": INT8 for node in quantized_nodes(graph.model.graph)}
    return lower(graph, PrecisionPlan(tuple(graph.stands_for), types, prequantized=arrived), lowering)


def probe_lowering(graph: PreparedGraph, plan: PrecisionPlan, lowering: str, tensors: Collection[str]) -> Probe:
    """The CPU lowering as it will run, or the TensorRT one with exact arithmetic and FP16's rounding."""
    lowered = _with_every_tensor(graph, plan, lowering, emulate=True)
    return Probe(lowered.model, tensors, exact=lowered.literal_qdq or lowering != "cpu")


def _with_every_tensor(graph: PreparedGraph, plan: PrecisionPlan, lowering: str, *, emulate: bool) -> PreparedGraph:
    int8 = set(plan.nodes_in(INT8))
    graph = equalized(graph, plan.factors, int8)
    if lowering != "cpu":
        convert_for_tensorrt(graph)
    facts = nested_facts(graph.model)
    lower_fp16(graph.model, set(plan.nodes_in(FP16)), facts, emulate=emulate)
    if int8 and not plan.prequantized:
        (lower_int8_cpu if lowering == "cpu" else lower_int8_tensorrt)(graph, plan, facts)
    return graph


def planned_weight_bytes(graph: PreparedGraph, plan: PrecisionPlan) -> int:
    """The weights in the plan's types. TensorRT is often given FP32 ones, and narrows them itself."""
    total = weight_bytes(graph.model)
    for value in {id(each.const_value): each for each in graph.model.graph.initializers.values()}.values():
        if (tensor := value.const_value) is not None and tensor.dtype == ir.DataType.FLOAT and value.uses():
            sizes = []
            for reader, index in value.uses():
                precision = plan.types.get(reader.name or "")
                sizes.append(1 if precision == INT8 and index == 1 else 2 if precision == FP16 else 4)
            total -= tensor.size * (4 - max(sizes))
    return total + sum(each.scales.nbytes for each in plan.weights.values())


def user_precisions(graph: PreparedGraph, plan: PrecisionPlan, unlowered: dict[str, str]) -> dict[str, str]:
    """By the source's node names. A node of many steps has the lowest precision among them."""
    precisions = dict(unlowered)
    for precision in (FP16, INT8):
        for name in plan.nodes_in(precision):
            precisions.update(dict.fromkeys(graph.stands_for[name], precision))
    running = graph.running_origins()
    for node in reversed(graph.source):  # A folded constant is stored as its reader needs it.
        readers = [precisions.get(reader.name or "") for reader in node.successors()]
        if (
            node.name not in running
            and precisions[node.name or ""] == "fp32"
            and readers
            and readers[0] in (FP16, INT8)
        ):
            precisions[node.name or ""] = readers[0]
    return precisions
