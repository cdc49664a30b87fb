"""Lower INT8 nodes for TensorRT: symmetric Q/DQ pairs on the inputs and weights, and float biases."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtserve.core.schemes import INT8
from trtserve.core.tensors import Array
from trtserve.graph.edit import Editor, only_consumer, producer_of
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.inference import ShapeInference
from trtserve.graph.walk import nodes_with_branches
from trtserve.precision.int8_placement import float_operands, rectifier_after
from trtserve.precision.layers import WeightedLayer
from trtserve.precision.plan import PrecisionPlan


def add_pair(editor: Editor, reader: ir.Node, value: ir.Value, scales: Array | float, axis: int = 0) -> ir.Value:
    """Insert a Q/DQ pair on `value` before `reader`. TensorRT 8.5 requires the explicit zero point."""
    scale, name = np.asarray(scales, np.float32), value.name
    params = editor.constant(f"{name}/scale", scale), editor.constant(f"{name}/zero", np.zeros(scale.shape, np.int8))
    attributes = {"axis": axis} if scale.ndim else {}
    integers = editor.add(reader, "QuantizeLinear", [value, *params], f"{name}/int8", **attributes)
    return editor.add(reader, "DequantizeLinear", [integers, *params], f"{name}/dequantised", **attributes)


def fused_operand(add: ir.Node, is_int8: Callable[[ir.Node], bool]) -> int | None:
    """Return the index of a residual Add's input from an INT8 Conv. A Q/DQ pair there would prevent their fusion."""
    for index, value in enumerate(add.inputs):
        if value and (conv := producer_of(value, "Conv")) and is_int8(conv) and only_consumer(value):
            return index
    return None


def lower_int8_tensorrt(graph: PreparedGraph, plan: PrecisionPlan, facts: ShapeInference) -> None:
    """Change `graph` in place."""
    editor = Editor(graph.model)
    pairs: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}  # One branch cannot read another's.

    def is_int8(node: ir.Node | None) -> bool:
        return node is not None and plan.types.get(node.name or "") == INT8

    def operands(node: ir.Node) -> list[int]:
        producers = [value.producer() for value in node.inputs if value is not None]
        absorbed = producers[0] is not None and is_int8(producers[0]) and rectifier_after(producers[0]) is node
        # TensorRT itself propagates the next Q/DQ pair backward through these nodes.
        if absorbed or (node.op_type in ("MaxPool", "Concat") and all(map(is_int8, producers))):
            return []
        skipped = fused_operand(node, is_int8) if node.op_type == "Add" else None
        return [index for index in float_operands(node, facts, plan.weights) if index != skipped]

    for node, indices in [(node, operands(node)) for node in nodes_with_branches(graph.model.graph) if is_int8(node)]:
        if node.name in plan.weights and (layer := WeightedLayer.of(node)) is not None:
            stored = plan.weights[layer.name]
            scales = stored.scales.numpy()
            bias = None if stored.bias is None else stored.bias.numpy()
            layer.replace(editor, stored.integers.numpy() * layer.along_outputs(scales), bias)
            node.replace_input_with(1, add_pair(editor, node, node.inputs[1], scales, layer.axis))  # type: ignore[arg-type]
        for index in indices:
            value = node.inputs[index]
            assert value is not None
            if (value, node.graph) not in pairs:
                pairs[value, node.graph] = add_pair(editor, node, value, plan.ranges[value.name or ""].scale)
            node.replace_input_with(index, pairs[value, node.graph])
