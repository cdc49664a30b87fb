"""Express a precision plan as builder flags, layer precisions and dynamic ranges, for a weakly typed TensorRT build."""

import onnx_ir as ir

from trtserve.graph.edit import Editor, constant_of, only_consumer, producer_of
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints, remove_dead_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.graph.walk import subgraphs_of
from trtserve.precision.int8_placement import last_layers
from trtserve.precision.lowering.qdq_check import DQ, Q
from trtserve.precision.plan import FP16, FP32, INT8, PrecisionPlan

_COMPUTES_NOTHING = (Q, DQ, "Constant", "Shape", "Size")
_JOINS = ("Add", "Concat")
_KEEPS_RANGE = ("Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def add_hints(graph: PreparedGraph, plan: PrecisionPlan, *, as_ranges: bool) -> None:
    """Set `graph.hints`, for a graph with Q/DQ pairs and no casts. `as_ranges` removes the pairs, for a DLA."""
    nodes = graph.model.graph
    ranges = _strip_pairs(graph.model) if as_ranges else {}
    if ranges:
        _complete_ranges(nodes, plan, ranges)
    facts = infer_with_subgraphs(graph.model)
    types = {
        value: facts[value].dtype for node in nodes.all_nodes() for value in (*node.inputs, *node.outputs) if value
    }
    fp16 = as_ranges or bool(plan.nodes_in(FP16)) or ir.DataType.FLOAT16 in types.values()
    pins, unranged, planned_for = {}, [], set(plan.nodes)
    for node in nodes.all_nodes():
        name, planned = node.name or "", plan.types.get(node.name or "", FP32)
        if name not in planned_for or node.op_type in _COMPUTES_NOTHING or subgraphs_of(node):
            continue
        used = {types[value] for value in (*node.inputs, *node.outputs) if value}
        reads_ranged = any(value in ranges for value in node.inputs)
        is_wide = ir.DataType.FLOAT16 not in used and used & {ir.DataType.FLOAT, ir.DataType.DOUBLE}
        if planned == FP32 and fp16 and is_wide:
            pins[name] = FP32
        elif planned == FP16 and reads_ranged and node.op_type not in _KEEPS_RANGE and not plan.prequantized:
            pins[name] = FP16
        elif planned == INT8 and as_ranges and not (reads_ranged and node.outputs[0] in ranges):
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


def _strip_pairs(model: ir.Model) -> dict[ir.Value, float]:
    graph, editor = model.graph, Editor(model)
    ranges: dict[ir.Value, float] = {}
    for node in list(graph):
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


def _complete_ranges(graph: ir.Graph, plan: PrecisionPlan, ranges: dict[ir.Value, float]) -> None:
    """Add the ranges that Q/DQ does not need: with dynamic ranges, a layer is INT8 only if its output has one too."""
    last = last_layers(graph)
    int8 = [node for node in graph if plan.types.get(node.name or "") == INT8 and node.name not in last]
    for node in int8:
        for value in (*node.inputs, *node.outputs):
            if value is not None and value.name in plan.ranges and not value.is_initializer():
                ranges.setdefault(value, 127 * plan.ranges[value.name].scale)
    # A DLA cannot rescale in a pooling or a Concat, or between the operands of an Add.
    alike = [[node.inputs[0], node.outputs[0]] for node in graph if operator_of(node) in _KEEPS_RANGE]
    alike += [
        [*node.inputs, *(node.outputs if node.op_type == "Concat" else ())] for node in int8 if node.op_type in _JOINS
    ]
    raised = True
    while raised:
        raised = False
        for group in alike:
            values = [value for value in group if value is not None and not value.is_initializer()]
            widest = max((ranges.get(value, 0) for value in values), default=0)
            for value in values:
                if ranges.get(value, 0) < widest and (value in ranges or not value.is_graph_output()):
                    ranges[value], raised = widest, True
    for node in int8:  # The input of a Relu or Clip can share the range of its output.
        after = only_consumer(node.outputs[0])
        if after is not None and operator_of(after) in ("Relu", "Clip") and after.outputs[0] in ranges:
            ranges.setdefault(node.outputs[0], ranges[after.outputs[0]])
