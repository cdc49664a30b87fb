"""Count a layer's parameters and their bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtserve.analysis.cost.fusion import BIAS, SCALE, FusedLayer, folded_bias_length, fuse
from trtserve.core.schemes import FP8, FP32, HALF, INT4, INT8, QUANTIZED, SCHEMES
from trtserve.graph.cost import operators
from trtserve.graph.cost.operators import known_op_type
from trtserve.graph.cost.sizes import TensorShapes
from trtserve.graph.shape_inference.facts import MAX_TRACKED_ELEMENTS
from trtserve.graph.walk import subgraphs_of
from trtserve.precision.calibration.fp8_int4 import INT4_BLOCK

_SCALE_BYTES = 4
_LISTS = {ir.AttributeType.FLOATS: ir.DataType.FLOAT, ir.AttributeType.INTS: ir.DataType.INT64}
_CONVERSIONS = ("DequantizeLinear", "QuantizeLinear")
_OPS_WITHOUT_WEIGHTS = ("Clip", "Dropout", "NonMaxSuppression", "OneHot", "Pad", "Range", "Resize", "Upsample")
_OPS_WITH_SCALAR_WEIGHTS = (*operators.MATRIX_OPS, *operators.RECURRENT, "BatchNormalization", "PRelu")
_QUANTIZED_WEIGHTS = {"DynamicQuantizeLSTM": (1, 2, 3, 7), "GatherBlockQuantized": (0,), "QAttention": (1, 2)}


def is_float(dtype: int) -> bool:
    return bool(dtype) and ir.DataType(dtype).is_floating_point()


def bits_of(dtype: int) -> int | None:
    return None if dtype in (0, ir.DataType.STRING) else ir.DataType(dtype).bitwidth


def _reads_quantized_table(node: ir.Node) -> bool:
    """Return whether `node` looks up a quantized embedding. Other integer tables are not parameters."""
    return known_op_type(node) == "Gather" and any(
        known_op_type(use.node) == "DequantizeLinear" and use.idx == 0 for use in node.outputs[0].uses()
    )


@dataclass
class WeightCount:
    params: int = 0
    bytes: int = 0
    read_bytes: int = 0  # Read in one run: includes shared weights, and leaves out embedding tables.
    is_compressed: bool = False

    def add(self, other: "WeightCount") -> None:
        self.params += other.params
        self.bytes += other.bytes
        self.read_bytes += other.read_bytes


def _attribute_weights(node: ir.Node) -> WeightCount:
    """Count the weights that trees, linear models and support vector machines store in attributes."""
    found = WeightCount()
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


class WeightCounter:
    """Counts weights layer by layer. A shared weight counts only for the first layer that reads it."""

    def __init__(self, sizes: TensorShapes, compression: int | None, rest: str | None) -> None:
        """`rest` is the precision of the floats that are not a layer's own weights. None keeps their type."""
        self._sizes, self._compression, self._rest = sizes, compression, rest
        self._counted: set[ir.Value] = set()
        self._searched: set[ir.Value] = set()

    def count(self, layer: FusedLayer, lowered: str | None) -> WeightCount:
        """Count a layer's weights, at the precision `lowered`. None keeps the type."""
        sizes, rest, found, head = self._sizes, self._rest, _attribute_weights(layer.head), layer.head
        matrix, bias = operators.MATRIX_OPS.get(known_op_type(head), (None, None))
        for node in (node for node in layer.nodes if layer.tail.get(node) not in (BIAS, SCALE)):
            for index, value in enumerate(node.inputs):
                if value is not None and sizes.is_constant(value) and known_op_type(node) not in _OPS_WITHOUT_WEIGHTS:
                    is_matrix, is_bias = (node is head and index == each for each in (matrix, bias))
                    precision = lowered if is_matrix or lowered not in QUANTIZED else rest
                    precision = FP32 if is_bias and lowered == INT8 else precision
                    is_learned = is_matrix or is_bias or (index == 0 and _reads_quantized_table(node))
                    is_learned |= index in _QUANTIZED_WEIGHTS.get(known_op_type(node), ())
                    self._add(found, node, value, precision, is_matrix=is_matrix, is_learned=is_learned)
        if length := folded_bias_length(layer, sizes):
            size = length * (
                2
                if (rest if lowered in (FP8, INT4) else lowered) in HALF
                else min(4, (bits_of(sizes[head.outputs[0]].dtype) or 32) // 8)
            )
            found.add(WeightCount(length, size, size))
        for inner in (each for body in subgraphs_of(head) for each in fuse(body, sizes, {})):
            found.add(self.count(inner, rest))
        for body in subgraphs_of(head):
            self.add_constant_outputs(found, body)
        return found

    def add_constant_outputs(self, found: WeightCount, graph: ir.Graph) -> None:
        """Add the constants that a graph returns and no layer reads, such as a detector's anchors."""
        for value in filter(self._sizes.is_constant, graph.outputs):
            for stored, _ in self._sources(value, "", fills=False):
                count, dtype = self._sizes.elements(stored) or 0, self._sizes[stored].dtype
                if stored not in self._counted and count > (1 if is_float(dtype) else MAX_TRACKED_ELEMENTS):
                    self._counted.add(stored)
                    found.params += count * is_float(dtype)
                    found.bytes += math.ceil(count * (bits_of(dtype) or 0) / 8)

    def _add(
        self,
        found: WeightCount,
        node: ir.Node,
        value: ir.Value,
        precision: str | None,
        *,
        is_matrix: bool,
        is_learned: bool,
    ) -> None:
        kind, sizes, size = known_op_type(node), self._sizes, 0
        is_scale = not is_learned and (
            kind in _CONVERSIONS
            or kind.startswith("Q")
            or "Integer" in kind
            or kind in ("DynamicQuantizeMatMul", "MatMulNBits", *_QUANTIZED_WEIGHTS)
        )
        for stored, role in self._sources(value, "scale" if is_scale else "", fills=kind in _OPS_WITH_SCALAR_WEIGHTS):
            count, dtype = sizes.elements(stored) or 0, sizes[stored].dtype
            is_param = role != "scale" and (is_learned or role == "quantized" or is_float(dtype))
            largest_setting = int(kind not in _OPS_WITH_SCALAR_WEIGHTS) if is_param else MAX_TRACKED_ELEMENTS
            if not role and not is_learned and count <= largest_setting:
                continue  # An operator's setting, such as a shape or a factor, is not a weight.
            bits = bits_of(dtype) or 0
            own = math.ceil(count * bits / 8)
            if is_float(dtype) and role != "scale":
                own = self._float_bytes(found, node, count, bits, precision, is_matrix=is_matrix)
            size += own
            if stored not in self._counted:
                self._counted.add(stored)
                found.bytes += own
                is_packed = is_matrix if kind == "MatMulNBits" else kind == "GatherBlockQuantized"
                found.params += is_param * (count * bits // node.attributes.get_int("bits", 4) if is_packed else count)
        if kind not in (
            "Gather",
            "GatherBlockQuantized",
        ):  # The minimum, because the constant may be a slice of a stored tensor.
            found.read_bytes += min(size, (sizes.elements(value) or 0) * (bits_of(sizes[value].dtype) or 0) // 8)

    def _float_bytes(
        self, found: WeightCount, node: ir.Node, count: int, bits: int, precision: str | None, *, is_matrix: bool
    ) -> int:
        result = self._sizes.shape(node.outputs[0]) or (1, 1)
        is_convolution = "Conv" in node.op_type
        size = count * (min(bits, SCHEMES[precision].bits) if precision in SCHEMES else bits) // 8
        if precision == INT4:
            blocks = result[-1] * math.ceil(count / max(result[-1], 1) / INT4_BLOCK)
            size = blocks * (INT4_BLOCK // 2 + (2 if self._rest in HALF else _SCALE_BYTES))
        elif precision in QUANTIZED:
            size += _SCALE_BYTES * (result[1 if is_convolution else -1] if precision == INT8 else 1)
        if self._compression and is_matrix and not (is_convolution and math.prod(result[2:]) > 1):
            index_bits = 32 // self._compression
            shared = math.ceil(count * index_bits / 8) + 4 * 2**index_bits
            found.is_compressed |= shared < size
            return min(size, shared)
        return size

    def _sources(self, start: ir.Value, role: str, *, fills: bool) -> Iterator[tuple[ir.Value, str]]:
        """Yield the stored tensors that a constant is computed from. A QuantizeLinear's output counts as stored."""
        waiting = [(start, role)]
        while waiting:
            value, role = waiting.pop()
            node = value.producer()
            kind = "" if node is None else known_op_type(node)
            if node is None or kind in ("Constant", "QuantizeLinear") or (kind == "ConstantOfShape" and fills):
                yield value, role
            elif kind != "ConstantOfShape" and (value is start or value not in self._searched):
                self._searched.add(value)
                for index, operand in enumerate(node.inputs):
                    if operand is not None and self._sizes.is_constant(operand) and kind not in ("Shape", "Size"):
                        if kind == "DequantizeLinear":
                            waiting.append((operand, "scale" if index else role or "quantized"))
                        elif index == 0 or kind in operators.ELEMENTWISE or kind in ("Concat", *operators.MATRIX_OPS):
                            waiting.append((operand, role))
