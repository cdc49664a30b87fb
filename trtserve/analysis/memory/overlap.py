"""Compute how far an output must start before an overlapping input, so that it never overwrites unread data.

As on a microcontroller, tensors are channels-last, and a kernel writes its output from the first row to the last.
"""

import math

import onnx_ir as ir

from trtserve.analysis.cost import operators
from trtserve.analysis.cost.operators import known_op_type
from trtserve.analysis.cost.sizes import TensorShapes
from trtserve.core.shapes import Shape
from trtserve.graph.shape_inference.facts import NodeContext

_SLIDING = ("Conv", "ConvInteger", "QLinearConv", *operators.WINDOW_POOLS)
_BY_ROWS = ("Gemm", "MatMul", "MatMulInteger", "QGemm", "QLinearMatMul")
_ALONG_AN_AXIS = ("LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax")


def overlap_offset(node: ir.Node, operand: int, input_bytes: int, output_bytes: int, sizes: TensorShapes) -> int | None:
    """Return the offset in bytes, or None if the whole input is needed until the node finishes."""
    kind, site = known_op_type(node), sizes.site(node)
    in_shape, out_shape = sizes.shape(node.inputs[operand]), sizes.shape(node.outputs[0])
    if in_shape is None or out_shape is None or 0 in (*in_shape, *out_shape):
        return None
    if kind in operators.ELEMENTWISE or (kind == "BatchNormalization" and operand == 0):
        return max(0, output_bytes - input_bytes) if in_shape == out_shape else None
    if operand == 0 and kind in _SLIDING:
        return _sliding_window_offset(site, in_shape, out_shape, input_bytes, output_bytes, sizes)
    is_matrix_op = kind in _BY_ROWS and not site.attribute("transA", 0) and in_shape[:-1] == out_shape[:-1]
    axis = site.attribute("axis", -1 if site.opset >= 13 else 1)
    is_along_last = kind in _ALONG_AN_AXIS and axis in (-1, len(out_shape) - 1)
    if operand == 0 and (is_matrix_op or is_along_last):
        rows = math.prod(out_shape[:-1])
        return math.ceil(max(output_bytes / rows, output_bytes - input_bytes + input_bytes / rows))
    return None


def _sliding_window_offset(
    site: NodeContext, in_shape: Shape, out_shape: Shape, input_bytes: int, output_bytes: int, sizes: TensorShapes
) -> int | None:
    weights = operators.MATRIX_OPS.get(site.node.op_type, (None,))[0]
    kernel = site.attribute("kernel_shape") or (sizes.shape(site.node.inputs[weights or 0]) or ())[2:]
    if not kernel or len(in_shape) < 3:
        return None
    stride, dilation = (site.attribute(name, [1])[0] for name in ("strides", "dilations"))
    padding, mode = site.attribute("pads", [0])[0], site.attribute("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        whole = max(0, (out_shape[2] - 1) * stride + (kernel[0] - 1) * dilation + 1 - in_shape[2])
        padding = (whole + (mode == "SAME_LOWER")) // 2
    input_row, output_row = input_bytes / in_shape[0] / in_shape[2], output_bytes / out_shape[0] / out_shape[2]
    within = max(
        (row + 1) * output_row - min(max(0, row * stride - padding), in_shape[2]) * input_row
        for row in range(out_shape[2])
    )
    return math.ceil(within + max(0, (output_bytes - input_bytes) * (out_shape[0] - 1) / out_shape[0]))
