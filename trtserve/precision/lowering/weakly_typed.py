"""Express a precision plan as builder flags, layer precisions and dynamic ranges, for a weakly typed TensorRT build."""

from collections.abc import Mapping

import onnx_ir as ir

from trtserve.core.schemes import FP16, FP32, INT8
from trtserve.graph.edit import Editor, constant_of, producer_of
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints, remove_dead_nodes
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.walk import nodes_with_branches, subgraphs_of
from trtserve.precision.lowering.dynamic_ranges import KEEPS_RANGE, complete_ranges, int8_nodes, keep_weight_scales
from trtserve.precision.lowering.qdq_check import DQ, Q
from trtserve.precision.plan import PrecisionPlan

_COMPUTES_NOTHING = (Q, DQ, "Constant", "Shape", "Size")


def add_hints(graph: PreparedGraph, plan: PrecisionPlan, *, as_ranges: bool) -> None:
    """Set `graph.hints`, for a graph with Q/DQ pairs and no casts. `as_ranges` removes the pairs, for a DLA."""
    nodes = graph.model.graph
    ranges = _strip_pairs(graph.model) if as_ranges else {}
    in_int8: set[str] = set()
    if ranges:
        # An If runs on the GPU, and a calibration cache cannot name the tensors inside it.
        ranges = {value: limit for value, limit in ranges.items() if value.graph is nodes}
        in_int8 = complete_ranges(nodes, plan, ranges)
        keep_weight_scales(graph.model, plan)
    facts = infer_with_subgraphs(graph.model)
    types = {
        value: facts[value].dtype for node in nodes.all_nodes() for value in (*node.inputs, *node.outputs) if value
    }
    fp16 = as_ranges or bool(plan.nodes_in(FP16)) or ir.DataType.FLOAT16 in types.values()
    pins, unranged, planned_for = {}, [], set(plan.nodes)
    for node in nodes.all_nodes():
        name, planned = node.name or "", plan.types.get(node.name or "", FP32)
        if name not in planned_for or node.op_type in _COMPUTES_NOTHING or subgraphs_of(node) or name in in_int8:
            continue
        used = {types[value] for value in (*node.inputs, *node.outputs) if value}
        reads_ranged = any(value in ranges for value in node.inputs)
        is_wide = ir.DataType.FLOAT16 not in used and used & {ir.DataType.FLOAT, ir.DataType.DOUBLE}
        if planned == FP32 and fp16 and is_wide:
            pins[name] = FP32
        elif planned == FP16 and reads_ranged and node.op_type not in KEEPS_RANGE and not plan.prequantized:
            pins[name] = FP16
        elif planned == INT8 and as_ranges:
            unranged.append(name)
    has_pairs = any(node.op_type in (Q, DQ) for node in nodes.all_nodes())
    if not has_pairs:  # TensorRT takes an int8 input or output for a quantized one. This range makes its scale 1.
        edges = (value for value in (*nodes.inputs, *nodes.outputs) if facts[value].dtype == ir.DataType.INT8)
        ranges |= dict.fromkeys(edges, 127.0)
    int8 = bool(ranges) or has_pairs
    by_name = {value.name or "": limit for value, limit in ranges.items()}
    floats = (node for node in nodes.all_nodes() if all(types[value] == ir.DataType.FLOAT for value in node.outputs))
    results = frozenset(node.name or "" for node in floats if node.name in pins)
    graph.hints = TypeHints(fp16, int8, pins, by_name, tuple(unranged), results)


def hinted_precisions(graph: PreparedGraph, hints: TypeHints, planned: Mapping[str, str]) -> dict[str, str]:
    """Return each source node's precision in a build with these hints. `planned` has those of the plan."""
    precisions = {node: FP32 if each == FP16 and not hints.fp16 else each for node, each in planned.items()}
    changed = dict.fromkeys(hints.unranged, FP16 if hints.fp16 else FP32)
    changed |= {node.name or "": INT8 for node in int8_nodes(graph, hints)}
    return precisions | {node: each for name, each in changed.items() for node in graph.stands_for[name] if node}


def _strip_pairs(model: ir.Model) -> dict[ir.Value, float]:
    graph, editor = model.graph, Editor(model)
    ranges: dict[ir.Value, float] = {}
    for node in nodes_with_branches(graph):
        quantize = producer_of(node.inputs[0], Q) if node.op_type == DQ else None
        source = None if quantize is None else quantize.inputs[0]
        scale = constant_of(node.inputs[1]) if source is not None else None
        if source is None or scale is None:
            continue
        if constant_of(source) is None:
            ranges[source] = max(ranges.get(source, 0), 127 * float(scale.max()))
        if node.outputs[0].is_graph_output() and source.producer() is not None and not source.is_graph_output():
            editor.take_over(node.outputs[0], source)
        elif node.outputs[0].is_graph_output():
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, source)
        else:
            node.outputs[0].replace_all_uses_with(source)
    remove_dead_nodes(graph)
    return ranges
