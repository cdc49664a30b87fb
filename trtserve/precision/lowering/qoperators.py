"""Spell out the operators that compute on integers as DequantizeLinear, the float operator and QuantizeLinear."""

import numpy as np
import onnx_ir as ir

from trtserve.graph.edit import Editor, constant_of, input_of
from trtserve.precision.layers import output_axis

_SOFTMAX_ON_ONE_AXIS = 13  # Before this opset it flattened its input.
_ELEMENTWISE = ("Add", "Mul")
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
# The float operator; where each operand's (integers, scale, zero point) start; the result's scale; the bias.
_FORMS: dict[str, tuple[str, tuple[int, ...], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QLinearMatMul": ("MatMul", (0, 3), 6, None),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    **{f"QLinear{name}": (name, (0, 3), 6, None) for name in _ELEMENTWISE},
    **{f"QLinear{name}": (name, (0,), 3, None) for name in _UNARY},
}


def spell_out_integer_operators(editor: Editor) -> None:
    for node in list(editor.model.graph):
        concat = "Concat", tuple(range(2, len(node.inputs), 3)), 0, None
        form = concat if node.op_type == "QLinearConcat" else _FORMS.get(node.op_type)
        if form is not None and not node.attributes.get_int("channels_last", 0):
            _spell_out(node, editor, *form)


def _spell_out(
    node: ir.Node, editor: Editor, operator: str, starts: tuple[int, ...], result_at: int, bias_at: int | None
) -> None:
    bias = None if bias_at is None else input_of(node, bias_at)
    factors = [constant_of(value) for value in (bias, input_of(node, 1), input_of(node, 4))]
    if bias is not None and any(factor is None for factor in factors):
        return
    attributes = {name: each.value for name, each in node.attributes.items() if name != "channels_last"}
    axis = -1 if operator == "MatMul" else 0 if operator == "Conv" else output_axis(node)
    operands = [
        editor.add(
            node, "DequantizeLinear", [input_of(node, start + i) for i in range(3)], f"{node.name}/operand", axis=axis
        )
        for start in starts
    ]
    if bias is not None:
        steps, input_scale, weight_scale = (np.asarray(factor, np.float64) for factor in factors)
        floats = steps * input_scale * weight_scale * attributes.get("alpha", 1.0)
        operands.append(editor.constant(f"{node.name}/bias", floats.astype(np.float32)))
    if attributes.pop("opset", _SOFTMAX_ON_ONE_AXIS) < _SOFTMAX_ON_ONE_AXIS:
        rows = editor.add(node, "Flatten", operands, f"{node.name}/rows", axis=attributes.pop("axis", 1))
        shares = editor.add(node, "Softmax", [rows], f"{node.name}/shares")
        operator, operands = "Reshape", [shares, editor.add(node, "Shape", operands, f"{node.name}/shape")]
    result = editor.add(node, operator, operands, f"{node.name}/result", **attributes)
    spelled = result.producer()
    if input_of(node, result_at) is not None:
        grid = [input_of(node, result_at), input_of(node, result_at + 1)]
        result = editor.add(node, "QuantizeLinear", [result, *grid], f"{node.name}/quantised")
    editor.take_over(node.outputs[0], result)
    editor.model.graph.remove(node, safe=True)
    assert spelled is not None
    spelled.name = node.name
