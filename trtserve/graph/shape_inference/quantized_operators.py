"""ONNX Runtime's integer operators, each seen as the standard operator that has the same shapes."""

from dataclasses import dataclass

import onnx_ir as ir

from trtserve.graph.shape_inference.facts import Fact, Site, operator_of

_OPSET = 13


@dataclass(frozen=True)
class Twin:
    """The numbers are indices of the integer operator's inputs."""

    operator: str
    operands: tuple[int, ...]  # The twin's inputs. The others are scales and zero points.
    typed_like: int  # The result has this one's type.
    per_column: tuple[int, ...] = ()  # They may hold a value for each column of the result.


_OF_ONNX_RUNTIME = {
    **{f"QLinear{name}": Twin(name, (0, 3), 0) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": Twin(name, (0,), 0)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "DequantizeLinear": Twin("Identity", (0,), 1),
    "MatMulIntegerToFloat": Twin("MatMul", (0, 1), 2, per_column=(3, 5, 6)),
    "QGemm": Twin("Gemm", (0, 3, 6), 8, per_column=(4, 5)),
    "QLinearConcat": Twin("Concat", (), 1),
    "QLinearWhere": Twin("Where", (0, 1, 4), 1),
    "QuantizeLinear": Twin("Identity", (0,), 2),
}
TWINS = {f"com.microsoft.{name}": twin for name, twin in _OF_ONNX_RUNTIME.items()}


def operands_of(site: Site) -> list[int]:
    twin = TWINS[operator_of(site.node)]
    indices = range(2, len(site.inputs), 3) if twin.operator == "Concat" else twin.operands
    return [index for index in indices if site.has(index)]


def twin_site(site: Site) -> Site:
    """Its node is in no graph, and its channels come first."""
    operator, inputs = TWINS[operator_of(site.node)].operator, []
    for fact in map(site.fact, operands_of(site)):
        shape = fact.shape
        if shape and site.attribute("channels_last", 0):
            shape = shape[0], shape[-1], *shape[1:-1]
        inputs.append(Fact(fact.dtype if fact.dtype == ir.DataType.BOOL else ir.DataType.FLOAT, shape))
    dropped = ("channels_last", "opset", *(("axis",) if operator == "Identity" else ()))
    attributes = [each for name, each in site.node.attributes.items() if name not in dropped]
    node = ir.Node("", operator, [ir.Value(name=f"x{index}") for index in range(len(inputs))], attributes)
    node.outputs[0].name = "y"
    return Site(node, min(site.attribute("opset", _OPSET), _OPSET), inputs, site.new_symbol)


def from_twin(site: Site, result: Fact) -> Fact:
    """The integer operator's result, given its twin's."""
    shape, typed_like = result.shape, TWINS[operator_of(site.node)].typed_like
    if shape and site.attribute("channels_last", 0):
        shape = shape[0], *shape[2:], shape[1]
    if site.node.op_type == "QGemm" and not site.has(typed_like):
        return Fact(ir.DataType.FLOAT, shape)
    return Fact(site.fact(typed_like).dtype, shape)
