"""Convert a model that arrives quantized into the Q/DQ form that TensorRT takes. What does not fit is left as it is."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtserve.core.tensors import Array
from trtserve.graph.edit import Editor, constant_of, input_of
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, remove_dead_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.precision.layers import output_axis
from trtserve.precision.lowering.int8_tensorrt import add_pair
from trtserve.precision.lowering.qoperators import spell_out_integer_operators

_MOVES = ("Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Grid:
    scale: Array
    zero: Array
    axis: int

    @classmethod
    def of(cls, node: ir.Node) -> "_Grid | None":
        scale, zero = constant_of(input_of(node, 1)), constant_of(input_of(node, 2))
        if input_of(node, 2) is None:
            given = constant_of(node.inputs[0]) if node.op_type == "DequantizeLinear" else None
            signed = node.attributes.get_int("output_dtype") == ir.DataType.INT8
            zero = np.zeros((), given.dtype if given is not None else np.int8 if signed else np.uint8)
        in_blocks = node.attributes.get_int("block_size", 0)
        if scale is None or zero is None or scale.dtype != np.float32 or in_blocks:
            return None
        return cls(scale, zero, node.attributes.get_int("axis", 1)) if zero.dtype.kind in "iu" else None

    def spread(self, rank: int) -> tuple[Array, Array]:
        """The scale and the zero point, shaped to broadcast."""
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return self.scale.reshape(shape), self.zero.astype(np.float64).reshape(shape)

    @property
    def bounds(self) -> tuple[int, int]:
        limits = np.iinfo(self.zero.dtype)
        return limits.min - self.zero.item(), limits.max - self.zero.item()

    def matches(self, other: "_Grid | None") -> bool:
        return other is not None and np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)


def convert_for_tensorrt(graph: PreparedGraph) -> None:
    """Change `graph` in place."""
    editor, nodes = Editor(graph.model), graph.model.graph
    spell_out_integer_operators(editor)
    weights = [node for node in nodes if node.op_type == "DequantizeLinear"]
    for node in [node for node in nodes if node.op_type == "QuantizeLinear" and constant_of(node.inputs[0]) is None]:
        _convert_activation(node, editor)
    for node in weights:
        _convert_constant(node, editor)
    remove_dead_nodes(nodes)
    if not any(node.domain == "com.microsoft" for node in nodes.all_nodes()):
        graph.model.opset_imports.pop("com.microsoft", None)


def _convert_activation(quantize: ir.Node, editor: Editor) -> None:
    grid, source = _Grid.of(quantize), quantize.inputs[0]
    if grid is None or source is None or grid.scale.size != 1 or grid.zero.itemsize != 1:
        return
    integers, ends = list(quantize.outputs), []
    for value in integers:
        if value.is_graph_output():
            return
        for reader in value.consumers():
            if reader.op_type == "DequantizeLinear" and grid.matches(_Grid.of(reader)):
                ends.append(reader)
            elif operator_of(reader) in _MOVES and (reader.op_type == "Split" or len(reader.outputs) == 1):
                integers += reader.outputs
            else:
                return
    (low, high), scale = grid.bounds, np.float32(grid.scale.item())
    # A quantizer drops a Relu or a Clip whose work saturation does. A symmetric range no longer does it.
    producer = source.producer()
    if low == 0 and (producer is None or producer.op_type != "Relu"):
        source = editor.add(quantize, "Relu", [source], f"{source.name}/rectified")
    elif low not in (0, -128):
        limits = [editor.constant(f"{source.name}/limit", np.float32(bound * scale)) for bound in (low, high)]
        source = editor.add(quantize, "Clip", [source, *limits], f"{source.name}/clipped")
    for value in integers:
        value.type = None
        value.name = editor.new_name(f"{value.name}/float")
    quantize.outputs[0].replace_all_uses_with(source)
    symmetric = float(scale) if low == -128 else float(scale) * max(-low, high) / 127
    for end in ends:
        assert end.inputs[0] is not None
        editor.take_over(end.outputs[0], add_pair(editor, end, end.inputs[0], symmetric))


def _convert_constant(dequantize: ir.Node, editor: Editor) -> None:
    grid, integers = _Grid.of(dequantize), _constant_integers(dequantize.inputs[0])
    if grid is None or integers is None or dequantize.outputs[0].is_graph_output():
        return
    scale, zero = grid.spread(integers.ndim) if integers.ndim else (grid.scale.reshape(()), grid.zero.reshape(()))
    steps = integers.astype(np.float64) - zero
    values = editor.constant(f"{dequantize.outputs[0].name}/float", np.asarray(steps * scale, np.float32))
    for reader, index in list(dequantize.outputs[0].uses()):
        result = values
        if operator_of(reader) in WEIGHTED and index == 1:
            axis = integers.ndim - 1 if reader.op_type == "MatMul" else output_axis(reader)
            on_axis = grid.scale.size == 1 or grid.axis % integers.ndim == axis
            if on_axis and steps.min(initial=0) >= -128 and steps.max(initial=0) <= 127:
                scales = grid.scale.reshape(-1)
            else:
                largest = np.abs(np.moveaxis(steps * scale, axis, 0)).reshape(integers.shape[axis], -1).max(axis=1)
                scales = np.where(largest > 0, largest, 1) / 127
            result = add_pair(editor, reader, values, scales if scales.size > 1 else scales.reshape(()), axis)
        reader.replace_input_with(index, result)


def _constant_integers(value: ir.Value | None) -> Array | None:
    """Stored integers, or those that a QuantizeLinear makes of stored floats."""
    producer = None if value is None else value.producer()
    if producer is None or producer.op_type != "QuantizeLinear":
        return constant_of(value)
    floats, grid = constant_of(producer.inputs[0]), _Grid.of(producer)
    if floats is None or grid is None or not floats.ndim:
        return None
    (scale, zero), limits = grid.spread(floats.ndim), np.iinfo(grid.zero.dtype)
    return np.asarray(np.clip(np.rint(floats / scale) + zero, limits.min, limits.max))
