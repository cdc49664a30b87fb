"""A layer's parameters, and the bytes that they take. What layers share counts for the first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtserve.analysis.cost import operators
from trtserve.analysis.cost.fusion import BIAS, SCALE, Fused, added_bias, fuse
from trtserve.analysis.cost.operators import kind_of
from trtserve.analysis.cost.sizes import Sizes
from trtserve.graph.shape_inference.facts import MAX_TRACKED_ELEMENTS
from trtserve.graph.walk import subgraphs_of

_SCALE_BYTES = 4
_LISTS = {ir.AttributeType.FLOATS: ir.DataType.FLOAT, ir.AttributeType.INTS: ir.DataType.INT64}
_CONVERSIONS = ("DequantizeLinear", "QuantizeLinear")
_HOLD_ONLY_SETTINGS = ("Clip", "Dropout", "NonMaxSuppression", "OneHot", "Pad", "Range", "Resize", "Upsample")
_LEARN_EVEN_SCALARS = (*operators.PRODUCTS, *operators.RECURRENT, "BatchNormalization", "PRelu")


def is_float(dtype: int) -> bool:
    return bool(dtype) and ir.DataType(dtype).is_floating_point()


def bits_of(dtype: int) -> int | None:
    return None if dtype in (0, ir.DataType.STRING) else ir.DataType(dtype).bitwidth


def _reads_quantized_table(node: ir.Node) -> bool:
    """An embedding whose rows are dequantized once they are picked. Other tables of whole numbers are no parameters."""
    return kind_of(node) == "Gather" and any(
        kind_of(use.node) == "DequantizeLinear" and use.idx == 0 for use in node.outputs[0].uses()
    )


@dataclass
class Weights:
    params: int = 0
    bytes: int = 0
    read_bytes: int = 0  # In a run, shared or not. Of a table, only the rows that are picked.
    is_compressed: bool = False


def _in_attributes(node: ir.Node) -> Weights:
    """Trees, linear models and support vectors keep their weights there."""
    found = Weights()
    for attribute in node.attributes.values() if node.domain == "ai.onnx.ml" else ():
        if attribute.type == ir.AttributeType.TENSOR:
            tensor = attribute.as_tensor()
            count, dtype = tensor.size, int(tensor.dtype)
        elif attribute.type in _LISTS:
            count, dtype = len(attribute.value), _LISTS[attribute.type]
        else:
            continue
        found.params += count * is_float(dtype)
        found.bytes += count * (bits_of(dtype) or 0) // 8
    return found


class Weigher:
    def __init__(self, sizes: Sizes, compression: int | None) -> None:
        self._sizes, self._compression = sizes, compression
        self._counted: set[ir.Value] = set()
        self._searched: set[ir.Value] = set()

    def weigh(self, layer: Fused, lowered: str | None, rest: str | None) -> Weights:
        """`lowered` is the precision that the layer is to have in place of its own, and `rest` that of other floats."""
        sizes, found, head = self._sizes, _in_attributes(layer.head), layer.head
        matrix, bias = operators.PRODUCTS.get(kind_of(head), (None, None))
        for node in (node for node in layer.nodes if layer.tail.get(node) not in (BIAS, SCALE)):
            for index, value in enumerate(node.inputs):
                if value is not None and sizes.is_constant(value) and kind_of(node) not in _HOLD_ONLY_SETTINGS:
                    is_matrix, is_bias = (node is head and index == each for each in (matrix, bias))
                    precision = lowered if is_matrix or lowered != "int8" else "fp32" if is_bias else rest
                    is_learned = is_matrix or is_bias or (index == 0 and _reads_quantized_table(node))
                    self._add(found, node, value, precision, is_matrix=is_matrix, is_learned=is_learned)
        if length := added_bias(layer, sizes):
            size = length * (2 if lowered == "fp16" else min(4, (bits_of(sizes[head.outputs[0]].dtype) or 32) // 8))
            found.params, found.bytes, found.read_bytes = (
                found.params + length,
                found.bytes + size,
                found.read_bytes + size,
            )
        for inner in (each for body in subgraphs_of(head) for each in fuse(body, sizes, {})):
            more = self.weigh(inner, rest, rest)
            found.params, found.bytes = found.params + more.params, found.bytes + more.bytes
            found.read_bytes += more.read_bytes
        for body in subgraphs_of(head):
            self.add_returned(found, body)
        return found

    def add_returned(self, found: Weights, graph: ir.Graph) -> None:
        """The constants among a graph's results, such as a detector's anchors, which no layer reads."""
        for value in filter(self._sizes.is_constant, graph.outputs):
            for stored, _ in self._stored(value, "", fills=False):
                count, dtype = self._sizes.elements(stored) or 0, self._sizes[stored].dtype
                if stored not in self._counted and count > (1 if is_float(dtype) else MAX_TRACKED_ELEMENTS):
                    self._counted.add(stored)
                    found.params += count * is_float(dtype)
                    found.bytes += math.ceil(count * (bits_of(dtype) or 0) / 8)

    def _add(
        self,
        found: Weights,
        node: ir.Node,
        value: ir.Value,
        precision: str | None,
        *,
        is_matrix: bool,
        is_learned: bool,
    ) -> None:
        kind, sizes, size = kind_of(node), self._sizes, 0
        is_scale = not is_learned and (
            kind in _CONVERSIONS
            or kind.startswith("Q")
            or "Integer" in kind
            or kind in ("DynamicQuantizeMatMul", "MatMulNBits")
        )
        for stored, role in self._stored(value, "scale" if is_scale else "", fills=kind in _LEARN_EVEN_SCALARS):
            count, dtype = sizes.elements(stored) or 0, sizes[stored].dtype
            is_param = role != "scale" and (is_learned or role == "quantized" or is_float(dtype))
            if (
                not role
                and not is_learned
                and count <= (kind not in _LEARN_EVEN_SCALARS if is_param else MAX_TRACKED_ELEMENTS)
            ):
                continue  # A setting, such as a shape or a factor.
            bits = bits_of(dtype) or 0
            own = math.ceil(count * bits / 8)
            if is_float(dtype) and role != "scale":
                own = self._float_bytes(found, node, count, bits, precision, is_matrix=is_matrix)
            size += own
            if stored not in self._counted:
                self._counted.add(stored)
                found.bytes += own
                found.params += is_param * (
                    count * 8 // node.attributes["bits"].as_int() if kind == "MatMulNBits" and is_matrix else count
                )
        if kind != "Gather":  # A constant may also be a part of a stored tensor.
            found.read_bytes += min(size, (sizes.elements(value) or 0) * (bits_of(sizes[value].dtype) or 0) // 8)

    def _float_bytes(
        self, found: Weights, node: ir.Node, count: int, bits: int, precision: str | None, *, is_matrix: bool
    ) -> int:
        result = self._sizes.shape(node.outputs[0]) or (1, 1)
        is_convolution = "Conv" in node.op_type
        if precision == "int8":
            size = count + _SCALE_BYTES * result[1 if is_convolution else -1]
        else:
            size = count * (min(bits, 16) if precision == "fp16" else bits) // 8
        if self._compression and is_matrix and not (is_convolution and math.prod(result[2:]) > 1):
            index_bits = 32 // self._compression
            shared = math.ceil(count * index_bits / 8) + 4 * 2**index_bits
            found.is_compressed |= shared < size
            return min(size, shared)
        return size

    def _stored(self, start: ir.Value, role: str, *, fills: bool) -> Iterator[tuple[ir.Value, str]]:
        """The tensors in the file that a constant is computed from. A quantized one stands for its float source."""
        waiting = [(start, role)]
        while waiting:
            value, role = waiting.pop()
            node = value.producer()
            kind = "" if node is None else kind_of(node)
            if node is None or kind in ("Constant", "QuantizeLinear") or (kind == "ConstantOfShape" and fills):
                yield value, role
            elif kind != "ConstantOfShape" and (value is start or value not in self._searched):
                self._searched.add(value)
                for index, operand in enumerate(node.inputs):
                    if operand is not None and self._sizes.is_constant(operand) and kind not in ("Shape", "Size"):
                        if kind == "DequantizeLinear":
                            waiting.append((operand, "scale" if index else role or "quantized"))
                        elif index == 0 or kind in operators.ELEMENTWISE or kind in ("Concat", *operators.PRODUCTS):
                            waiting.append((operand, role))
