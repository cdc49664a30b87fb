"""INT8 as TensorRT takes it: symmetric Q/DQ pairs before each node, float weights on their grid, and float biases."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtserve.core.tensors import Array
from trtserve.graph.edit import Editor, only_reader
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.shape_inference.inference import Inference
from trtserve.precision.int8_placement import float_operands, rectifier_after
from trtserve.precision.layers import Layer
from trtserve.precision.plan import INT8, PrecisionPlan


def add_pair(editor: Editor, reader: ir.Node, value: ir.Value, scales: Array | float, axis: int = 0) -> ir.Value:
    """Quantize and dequantize `value` just before `reader`. The zero point is written out, as TensorRT 8.5 demands."""
    scale, name = np.asarray(scales, np.float32), value.name
    grid = editor.constant(f"{name}/scale", scale), editor.constant(f"{name}/zero", np.zeros(scale.shape, np.int8))
    attributes = {"axis": axis} if scale.ndim else {}
    integers = editor.add(reader, "QuantizeLinear", [value, *grid], f"{name}/int8", **attributes)
    return editor.add(reader, "DequantizeLinear", [integers, *grid], f"{name}/dequantised", **attributes)


def fused_operand(add: ir.Node, is_int8: Callable[[ir.Node], bool]) -> int | None:
    """The input of a residual Add that comes straight from an INT8 convolution. A pair there would part the two."""
    for index, value in enumerate(add.inputs):
        producer = None if value is None else value.producer()
        if value and producer is not None and producer.op_type == "Conv" and is_int8(producer) and only_reader(value):
            return index
    return None


def lower_int8_tensorrt(graph: PreparedGraph, plan: PrecisionPlan, facts: Inference) -> None:
    """Change `graph` in place."""
    editor = Editor(graph.model)
    pairs: dict[ir.Value, ir.Value] = {}

    def is_int8(node: ir.Node | None) -> bool:
        return node is not None and plan.types.get(node.name or "") == INT8

    def operands(node: ir.Node) -> list[int]:
        producers = [value.producer() for value in node.inputs if value is not None]
        absorbed = producers[0] is not None and is_int8(producers[0]) and rectifier_after(producers[0]) is node
        # TensorRT moves the next pair up through these by itself.
        if absorbed or (node.op_type in ("MaxPool", "Concat") and all(map(is_int8, producers))):
            return []
        skipped = fused_operand(node, is_int8) if node.op_type == "Add" else None
        return [index for index in float_operands(node, facts) if index != skipped]

    for node, indices in [(node, operands(node)) for node in graph.model.graph if is_int8(node)]:
        if (layer := Layer.of(node)) is not None:
            stored = plan.weights[layer.name]
            scales = stored.scales.numpy()
            bias = None if stored.bias is None else stored.bias.numpy()
            layer.replace(editor, stored.integers.numpy() * layer.along_outputs(scales), bias)
            node.replace_input_with(1, add_pair(editor, node, node.inputs[1], scales, layer.axis))  # type: ignore[arg-type]
        for index in indices:
            value = node.inputs[index]
            assert value is not None
            if value not in pairs:
                pairs[value] = add_pair(editor, node, value, plan.ranges[value.name or ""].scale)
            node.replace_input_with(index, pairs[value])
