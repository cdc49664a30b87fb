"""Map ONNX Runtime's quantized operators to the float operators that have the same shapes."""

from dataclasses import dataclass

import onnx_ir as ir

from trtserve.graph.shape_inference.facts import NodeContext, TensorInfo, operator_of

_OPSET = 13


@dataclass(frozen=True)
class FloatEquivalent:
    """The float operator with a quantized operator's shapes. The numbers index the quantized operator's inputs."""

    operator: str
    operands: tuple[int, ...]  # The float operator's inputs. The others are scales and zero points.
    typed_like: int  # The input whose type the output has.
    per_column: tuple[int, ...] = ()  # Inputs that may hold a value for each column of the output.


_CONTRIB_OPERATORS = {
    **{f"QLinear{name}": FloatEquivalent(name, (0, 3), 0) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": FloatEquivalent(name, (0,), 0)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "DequantizeLinear": FloatEquivalent("Identity", (0,), 1),
    "MatMulIntegerToFloat": FloatEquivalent("MatMul", (0, 1), 2, per_column=(3, 5, 6)),
    "QGemm": FloatEquivalent("Gemm", (0, 3, 6), 8, per_column=(4, 5)),
    "QLinearConcat": FloatEquivalent("Concat", (), 1),
    "QLinearWhere": FloatEquivalent("Where", (0, 1, 4), 1),
    "QuantizeLinear": FloatEquivalent("Identity", (0,), 2),
}
FLOAT_EQUIVALENTS = {f"com.microsoft.{name}": equivalent for name, equivalent in _CONTRIB_OPERATORS.items()}


def operands_of(site: NodeContext) -> list[int]:
    equivalent = FLOAT_EQUIVALENTS[operator_of(site.node)]
    indices = range(2, len(site.inputs), 3) if equivalent.operator == "Concat" else equivalent.operands
    return [index for index in indices if site.has(index)]


def float_site(site: NodeContext) -> NodeContext:
    """Return the equivalent float node, channels first and outside any graph."""
    operator, inputs = FLOAT_EQUIVALENTS[operator_of(site.node)].operator, []
    for fact in map(site.fact, operands_of(site)):
        shape = fact.shape
        if shape and site.attribute("channels_last", 0):
            shape = shape[0], shape[-1], *shape[1:-1]
        inputs.append(TensorInfo(fact.dtype if fact.dtype == ir.DataType.BOOL else ir.DataType.FLOAT, shape))
    dropped = ("channels_last", "opset", *(("axis",) if operator == "Identity" else ()))
    attributes = [each for name, each in site.node.attributes.items() if name not in dropped]
    node = ir.Node("", operator, [ir.Value(name=f"x{index}") for index in range(len(inputs))], attributes)
    node.outputs[0].name = "y"
    return NodeContext(node, min(site.attribute("opset", _OPSET), _OPSET), inputs, site.new_symbol)


def quantized_output(site: NodeContext, result: TensorInfo) -> TensorInfo:
    """Return the quantized operator's output, given that of its float equivalent."""
    shape, typed_like = result.shape, FLOAT_EQUIVALENTS[operator_of(site.node)].typed_like
    if shape and site.attribute("channels_last", 0):
        shape = shape[0], *shape[2:], shape[1]
    if site.node.op_type == "QGemm" and not site.has(typed_like):
        return TensorInfo(ir.DataType.FLOAT, shape)
    return TensorInfo(site.fact(typed_like).dtype, shape)
