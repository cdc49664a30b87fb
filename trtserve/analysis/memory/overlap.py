"""How far an output must start before an input, so that writing it never overtakes the reading.

As on a microcontroller, tensors have their channels last, and a kernel works through its output from first row to last.
"""

import math

import onnx_ir as ir

from trtserve.analysis.cost import operators
from trtserve.analysis.cost.operators import kind_of
from trtserve.analysis.cost.sizes import Sizes
from trtserve.core.shapes import Shape
from trtserve.graph.shape_inference.facts import Site

_SLIDING = ("Conv", "ConvInteger", "QLinearConv", *operators.WINDOW_POOLS)
_BY_ROWS = ("Gemm", "MatMul", "MatMulInteger", "QGemm", "QLinearMatMul")
_ALONG_AN_AXIS = ("LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax")


def lead(node: ir.Node, operand: int, given_bytes: int, made_bytes: int, sizes: Sizes) -> int | None:
    """None where the input is needed until the end."""
    kind, site = kind_of(node), sizes.site(node)
    given, made = sizes.shape(node.inputs[operand]), sizes.shape(node.outputs[0])
    if given is None or made is None or 0 in (*given, *made):
        return None
    if kind in operators.ELEMENTWISE or (kind == "BatchNormalization" and operand == 0):
        return max(0, made_bytes - given_bytes) if given == made else None
    if operand == 0 and kind in _SLIDING:
        return _sliding(site, given, made, given_bytes, made_bytes, sizes)
    is_product = kind in _BY_ROWS and not site.attribute("transA", 0) and given[:-1] == made[:-1]
    is_along_last = kind in _ALONG_AN_AXIS and site.attribute("axis", -1 if site.opset >= 13 else 1) in (
        -1,
        len(made) - 1,
    )
    if operand == 0 and (is_product or is_along_last):
        rows = math.prod(made[:-1])
        return math.ceil(max(made_bytes / rows, made_bytes - given_bytes + given_bytes / rows))
    return None


def _sliding(site: Site, given: Shape, made: Shape, given_bytes: int, made_bytes: int, sizes: Sizes) -> int | None:
    weights = operators.PRODUCTS.get(site.node.op_type, (None,))[0]
    kernel = site.attribute("kernel_shape") or (sizes.shape(site.node.inputs[weights or 0]) or ())[2:]
    if not kernel or len(given) < 3:
        return None
    stride, dilation = (site.attribute(name, [1])[0] for name in ("strides", "dilations"))
    padding, mode = site.attribute("pads", [0])[0], site.attribute("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        whole = max(0, (made[2] - 1) * stride + (kernel[0] - 1) * dilation + 1 - given[2])
        padding = (whole + (mode == "SAME_LOWER")) // 2
    given_row, made_row = given_bytes / given[0] / given[2], made_bytes / made[0] / made[2]
    within = max(
        (row + 1) * made_row - min(max(0, row * stride - padding), given[2]) * given_row for row in range(made[2])
    )
    return math.ceil(within + max(0, (made_bytes - given_bytes) * (made[0] - 1) / made[0]))
