"""Convert an already quantized model, in Q/DQ or QOperator form, into the symmetric Q/DQ form that TensorRT takes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtserve.core.tensors import Array
from trtserve.graph.edit import Editor, constant_of, input_of, producer_of
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, remove_dead_nodes
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.precision.layers import output_axis
from trtserve.precision.lowering.int8_tensorrt import add_pair

_MOVES = ("Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _QdqParams:
    scale: Array
    zero: Array
    axis: int

    @classmethod
    def of(cls, node: ir.Node) -> "_QdqParams | None":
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
        """Return the scale and the zero point, shaped to broadcast against a tensor of this rank."""
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return self.scale.reshape(shape), self.zero.astype(np.float64).reshape(shape)

    @property
    def bounds(self) -> tuple[int, int]:
        limits = np.iinfo(self.zero.dtype)
        return limits.min - self.zero.item(), limits.max - self.zero.item()

    def matches(self, other: "_QdqParams | None") -> bool:
        return other is not None and np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)


def convert_for_tensorrt(graph: PreparedGraph) -> None:
    """Change `graph` in place. Nodes that cannot be converted are left for `qdq_check` to report."""
    editor, nodes = Editor(graph.model), graph.model.graph
    _expand_qoperators(editor)
    weights = [node for node in nodes if node.op_type == "DequantizeLinear"]
    for node in [node for node in nodes if node.op_type == "QuantizeLinear" and constant_of(node.inputs[0]) is None]:
        _convert_activation(node, editor)
    for node in weights:
        _convert_constant(node, editor)
    remove_dead_nodes(nodes)
    if not any(node.domain == "com.microsoft" for node in nodes.all_nodes()):
        graph.model.opset_imports.pop("com.microsoft", None)


def _convert_activation(quantize: ir.Node, editor: Editor) -> None:
    params, source = _QdqParams.of(quantize), quantize.inputs[0]
    if params is None or source is None or params.scale.size != 1 or params.zero.itemsize != 1:
        return
    integers, ends = list(quantize.outputs), []
    for value in integers:
        if value.is_graph_output():
            return
        for reader in value.consumers():
            if reader.op_type == "DequantizeLinear" and params.matches(_QdqParams.of(reader)):
                ends.append(reader)
            elif operator_of(reader) in _MOVES and (reader.op_type == "Split" or len(reader.outputs) == 1):
                integers += reader.outputs
            else:
                return
    (low, high), scale = params.bounds, np.float32(params.scale.item())
    # Quantizers drop a Relu or Clip that saturation makes redundant. A symmetric range needs it back.
    if low == 0 and producer_of(source, "Relu") is None:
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
    params, integers = _QdqParams.of(dequantize), _constant_integers(dequantize.inputs[0])
    if params is None or integers is None or dequantize.outputs[0].is_graph_output():
        return
    scale, zero = params.spread(integers.ndim) if integers.ndim else (params.scale.reshape(()), params.zero.reshape(()))
    steps = integers.astype(np.float64) - zero
    values = editor.constant(f"{dequantize.outputs[0].name}/float", np.asarray(steps * scale, np.float32))
    for reader, index in list(dequantize.outputs[0].uses()):
        result = values
        if operator_of(reader) in WEIGHTED and index == 1:
            axis = integers.ndim - 1 if reader.op_type == "MatMul" else output_axis(reader)
            on_axis = params.scale.size == 1 or params.axis % integers.ndim == axis
            if on_axis and steps.min(initial=0) >= -128 and steps.max(initial=0) <= 127:
                scales = params.scale.reshape(-1)
            else:
                largest = np.abs(np.moveaxis(steps * scale, axis, 0)).reshape(integers.shape[axis], -1).max(axis=1)
                scales = np.where(largest > 0, largest, 1) / 127
            result = add_pair(editor, reader, values, scales if scales.size > 1 else scales.reshape(()), axis)
        reader.replace_input_with(index, result)


def _constant_integers(value: ir.Value | None) -> Array | None:
    """Return the constant's integers, evaluating a QuantizeLinear of constant floats if there is one."""
    if (producer := producer_of(value, "QuantizeLinear")) is None:
        return constant_of(value)
    floats, params = constant_of(producer.inputs[0]), _QdqParams.of(producer)
    if floats is None or params is None or not floats.ndim:
        return None
    (scale, zero), limits = params.spread(floats.ndim), np.iinfo(params.zero.dtype)
    return np.asarray(np.clip(np.rint(floats / scale) + zero, limits.min, limits.max))


_SOFTMAX_ON_ONE_AXIS = 13  # Before this opset it flattened its input.
_ELEMENTWISE = ("Add", "Mul")
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
# The float operator, and the indices of each operand's (integers, scale, zero point), the output scale, the bias.
_QOPERATORS: dict[str, tuple[str, tuple[int, ...], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QLinearMatMul": ("MatMul", (0, 3), 6, None),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    **{f"QLinear{name}": (name, (0, 3), 6, None) for name in _ELEMENTWISE},
    **{f"QLinear{name}": (name, (0,), 3, None) for name in _UNARY},
}


def _expand_qoperators(editor: Editor) -> None:
    """Expand each QLinear operator into DequantizeLinear, the float operator and QuantizeLinear."""
    for node in list(editor.model.graph):
        concat = "Concat", tuple(range(2, len(node.inputs), 3)), 0, None
        form = concat if node.op_type == "QLinearConcat" else _QOPERATORS.get(node.op_type)
        if form is not None and not node.attributes.get_int("channels_last", 0):
            _expand_qoperator(node, editor, *form)


def _expand_qoperator(
    node: ir.Node, editor: Editor, operator: str, starts: tuple[int, ...], result_at: int, bias_at: int | None
) -> None:
    bias = None if bias_at is None else input_of(node, bias_at)
    factors = [constant_of(value) for value in (bias, input_of(node, 1), input_of(node, 4))]
    if bias is not None and any(factor is None for factor in factors):
        return
    attributes = {name: each.value for name, each in node.attributes.items() if name != "channels_last"}
    axis = -1 if operator == "MatMul" else 0 if operator == "Conv" else output_axis(node)
    quantized = [[input_of(node, start + i) for i in range(3)] for start in starts]
    operands = [editor.add(node, "DequantizeLinear", each, f"{node.name}/operand", axis=axis) for each in quantized]
    if bias is not None:
        steps, input_scale, weight_scale = (np.asarray(factor, np.float64) for factor in factors)
        floats = steps * input_scale * weight_scale * attributes.get("alpha", 1.0)
        operands.append(editor.constant(f"{node.name}/bias", floats.astype(np.float32)))
    if attributes.pop("opset", _SOFTMAX_ON_ONE_AXIS) < _SOFTMAX_ON_ONE_AXIS:
        rows = editor.add(node, "Flatten", operands, f"{node.name}/rows", axis=attributes.pop("axis", 1))
        shares = editor.add(node, "Softmax", [rows], f"{node.name}/shares")
        operator, operands = "Reshape", [shares, editor.add(node, "Shape", operands, f"{node.name}/shape")]
    result = editor.add(node, operator, operands, f"{node.name}/result", **attributes)
    float_node = result.producer()
    if input_of(node, result_at) is not None:
        params = [input_of(node, result_at), input_of(node, result_at + 1)]
        result = editor.add(node, "QuantizeLinear", [result, *params], f"{node.name}/quantised")
    editor.take_over(node.outputs[0], result)
    editor.model.graph.remove(node, safe=True)
    assert float_node is not None
    float_node.name = node.name
