"""INT8 by dynamic ranges, for a DLA or a calibration cache: choose the ranges, and simulate what they compute.

A Q/DQ pair rounds only a layer's input. With ranges, a node is INT8 only if its result has a range too, so the
activations and the joins between INT8 layers need ranges, and their values are rounded as well.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from trtserve.core.schemes import INT8
from trtserve.graph.edit import Editor, constant_of, only_consumer, producer_of
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.precision.int8_placement import last_layers
from trtserve.precision.layers import layers_of
from trtserve.precision.lowering.int8_tensorrt import add_pair
from trtserve.precision.plan import PrecisionPlan

Ranges = dict[ir.Value, float]  # Each tensor's largest magnitude.

KEEPS_RANGE = ("AveragePool", "Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ELEMENTWISE = ("Add", "Max", "Min", "Mul", "Sub")
_BETWEEN_LAYERS = (
    *(*KEEPS_RANGE, *_ELEMENTWISE, "BatchNormalization", "Concat", "Resize", "Slice", "Split"),
    *("Clip", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh"),
)
_SATURATES_AT = 6.0  # Beyond this, a Sigmoid or a Tanh in INT8 no longer changes.


def complete_ranges(graph: ir.Graph, plan: PrecisionPlan, ranges: Ranges) -> set[str]:
    """Add to the `ranges` of the Q/DQ pairs those that TensorRT needs besides. Return the nodes that are then INT8."""
    last = last_layers(graph, plan.nodes_in(INT8))
    planned = [node for node in graph if plan.types.get(node.name or "") == INT8 and node.name not in last]
    for node in planned:
        for value in (*_operands(node), *node.outputs):
            if value.name in plan.ranges and not value.is_initializer():
                ranges.setdefault(value, 127 * plan.ranges[value.name].scale)
    _add_between_layers(graph, plan, set(planned), ranges)
    _narrow_activation_inputs(graph, plan, ranges)
    # A DLA cannot rescale in a pooling or a Concat, or between the operands of an Add.
    alike = [[*_operands(node), node.outputs[0]] for node in graph if operator_of(node) in KEEPS_RANGE]
    while True:
        before = dict(ranges)
        int8 = [node for node in graph if _may_be_int8(node, plan) and _is_ranged(node, ranges)]
        joins = [[*_operands(node), *node.outputs] for node in int8 if node.op_type == "Concat"]
        joins += [_operands(node) for node in int8 if node.op_type == "Add"]
        for group in (*alike, *joins):
            _share_widest(group, ranges)
        for node in planned:  # The input of a fused Relu or Clip can share the range of its output.
            after = only_consumer(node.outputs[0]) if node.op_type in (*WEIGHTED, "Add") else None
            if after is not None and operator_of(after) in ("Relu", "Clip") and after.outputs[0] in ranges:
                ranges[node.outputs[0]] = ranges[after.outputs[0]]
        if ranges == before:
            return {node.name or "" for node in int8}


def _operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that need a range. TensorRT makes a constant operand a layer, with a tensor of its own."""
    inputs = node.inputs if node.op_type in (*_ELEMENTWISE, "Concat") else node.inputs[:1]
    if node.op_type in WEIGHTED and constant_of(node.inputs[1]) is None:
        inputs = node.inputs[:2]
    return [value for value in inputs if value is not None]


def _is_ranged(node: ir.Node, ranges: Ranges) -> bool:
    return all(value in ranges for value in (*_operands(node), *node.outputs))


def _may_be_int8(node: ir.Node, plan: PrecisionPlan) -> bool:
    is_free = operator_of(node) in _BETWEEN_LAYERS and node.name not in plan.reasons
    return is_free or plan.types.get(node.name or "") == INT8


def _add_between_layers(graph: ir.Graph, plan: PrecisionPlan, int8: set[ir.Node], ranges: Ranges) -> None:
    """Give ranges to the nodes that follow INT8 nodes and lead only to INT8 layers. A float layer gets exact values."""
    leads_to_float: set[ir.Node] = set()
    for node in reversed(graph):
        is_output = any(value.is_graph_output() for value in node.outputs)
        if node.op_type in WEIGHTED:
            leads_to_float.update([] if plan.types.get(node.name or "") == INT8 else [node])
        elif is_output or not leads_to_float.isdisjoint(node.successors()):
            leads_to_float.add(node)
    for node in graph:
        if node in int8 or node in leads_to_float or not _may_be_int8(node, plan) or node.op_type in WEIGHTED:
            continue
        limits = {
            value: ranges.get(value) or _measured_limit(value, plan) for value in (*_operands(node), *node.outputs)
        }
        if any(value.producer() in int8 for value in _operands(node)) and all(limits.values()):
            ranges.update(limits)
            int8.add(node)


def _measured_limit(value: ir.Value, plan: PrecisionPlan) -> float:
    """Return 0 for a tensor with no range."""
    if producer_of(value, "Sigmoid", "Tanh") is not None:
        return 1.0
    if (after := only_consumer(value)) and operator_of(after) in ("Relu", "Clip") and value.name not in plan.ranges:
        value = after.outputs[0]
    return 127 * plan.ranges[value.name].scale if value.name in plan.ranges and not value.is_initializer() else 0.0


def _narrow_activation_inputs(graph: ir.Graph, plan: PrecisionPlan, ranges: Ranges) -> None:
    """The input of a SiLU is often far more negative than positive, and those values all give 0."""
    for node in graph:
        x = node.inputs[0] if operator_of(node) in ("Sigmoid", "Tanh") else None
        if x is None or x not in ranges or x.is_graph_output():
            continue
        others = [reader for reader in x.consumers() if reader is not node]
        narrowed = min(ranges[x], _SATURATES_AT)
        if not others:
            ranges[x] = narrowed
        elif node.op_type == "Sigmoid" and others == [only_consumer(node.outputs[0])] and others[0].op_type == "Mul":
            result = others[0].outputs[0]
            ranges[x] = max(narrowed, ranges.get(result) or _measured_limit(result, plan) or ranges[x])


def _share_widest(values: Collection[ir.Value], ranges: Ranges) -> None:
    widest = max((ranges.get(value, 0) for value in values), default=0)
    for value in values:
        if ranges.get(value, 0) < widest and (value in ranges or not value.is_graph_output()):
            ranges[value] = widest


def keep_weight_scales(model: ir.Model, plan: PrecisionPlan) -> None:
    """Make TensorRT find the plan's integers in the float weights: it takes a channel's largest weight for 127.

    Compensated rounding may leave that weight a step or two lower, and every other one would then be rounded again.
    """
    editor = Editor(model)
    for name, layer in layers_of(model.graph).items():
        if name in plan.weights:
            full = 127 * plan.weights[name].scales.numpy().reshape(-1, 1)
            moved = np.moveaxis(layer.weights, layer.axis, 0)
            rows = moved.reshape(len(full), -1).copy()
            places = np.abs(rows).argmax(axis=1)[:, None]
            largest = np.take_along_axis(rows, places, axis=1)
            np.put_along_axis(rows, places, np.where(np.abs(largest) > 0.9 * full, np.sign(largest) * full, largest), 1)
            layer.replace(editor, np.moveaxis(rows.reshape(moved.shape), 0, layer.axis))


def round_as_ranges_do(graph: PreparedGraph) -> PreparedGraph:
    """Insert in a graph with hints a Q/DQ pair wherever TensorRT may hold a tensor in INT8, for the CPU to run."""
    assert graph.hints is not None
    editor, ranges, int8 = Editor(graph.model), graph.hints.ranges, int8_nodes(graph, graph.hints)
    rounded: dict[ir.Value, ir.Value] = {}
    for node in list(graph.model.graph):
        for index, value in enumerate(node.inputs):
            if value is not None and value.name in ranges and (node in int8 or value.producer() in int8):
                if value not in rounded:
                    rounded[value] = add_pair(editor, node, value, ranges[value.name] / 127)
                node.replace_input_with(index, rounded[value])
    graph.literal_qdq = True
    return graph


def int8_nodes(graph: PreparedGraph, hints: TypeHints) -> set[ir.Node]:
    """Return the nodes that TensorRT is free to run in INT8: they have no pin, and a range on every tensor."""
    return {
        node
        for node in graph.model.graph
        if operator_of(node) in (*WEIGHTED, *_BETWEEN_LAYERS) and node.name not in hints.pins
        if all(value.name in hints.ranges for value in (*_operands(node), *node.outputs))
    }
