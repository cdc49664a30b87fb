"""Count the arithmetic operations of one node."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import onnx_ir as ir

from trtserve.graph.cost import classical, operators
from trtserve.graph.cost.extra_shapes import frame_length, key_length, known_shape, past_length
from trtserve.graph.cost.operators import known_op_type
from trtserve.graph.cost.sizes import TensorShapes
from trtserve.graph.shape_inference.efficient_nms import EFFICIENT_NMS
from trtserve.graph.shape_inference.facts import NodeContext, TensorInfo, operator_of, whole_numbers
from trtserve.graph.shape_inference.inference import RULE_FAILURES

_SOFTMAX, _NORMALIZATION = 3, 5  # Operations per element.
_OPS_PER_INPUT_ELEMENT = {
    **dict.fromkeys(("ArgMax", "ArgMin", "CumSum", "Hardmax", "NonZero", "TopK", "Unique", *operators.GLOBAL_POOLS), 1),
    **{f"Reduce{each}": 1 for each in ("L1", "L2", "LogSum", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")},
    **dict.fromkeys(("BatchNormalization", "LpNormalization", "ReduceLogSumExp", "RotaryEmbedding"), 2),
    **dict.fromkeys(("DynamicQuantizeLinear", "LogSoftmax", "QLinearSoftmax", "RMSNormalization", "Softmax"), _SOFTMAX),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization", "LayerNormalization"), _NORMALIZATION),
    "MeanVarianceNormalization": _NORMALIZATION - 1,
    "SkipLayerNormalization": _NORMALIZATION + 1,
    **dict.fromkeys(("LogCumSumExp", "SimplifiedLayerNormalization"), 3),
    **dict.fromkeys(("SkipSimplifiedLayerNormalization", "SoftmaxCrossEntropyLoss"), 4),
    **dict.fromkeys(("GeGLU", "Normalizer", "Scaler", "SwiGLU"), 2),
    **dict.fromkeys(("CategoryMapper", "Col2Im", "CumProd", "LabelEncoder", "Multinomial", "OneHotEncoder", "Pack"), 1),
    **dict.fromkeys(("RegexFullMatch", "StringNormalizer", "StringSplit", "Tokenizer"), 1),
    **dict.fromkeys(("ImageDecoder", "NegativeLogLikelihoodLoss"), 1),
}
_OPS_PER_OUTPUT_ELEMENT = {
    **dict.fromkeys(("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 1),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), 1),
    **dict.fromkeys(("DequantizePacked", "GatherBlockQuantized", "StringConcat", "TfIdfVectorizer", "Unpack"), 1),
    "EmbedLayerNormalization": _NORMALIZATION + 2,
}
_GATES = {"RNN": (1, 1), "GRU": (3, 8), "LSTM": (4, 9)}  # (gates, other operations per hidden unit and step)
_TAPS = {"nearest": 0, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}  # Samples read per resized axis.


@dataclass(frozen=True)
class OperationCount:
    """Operation counts. A count is None if it is unknown, and a remark then says why."""

    macs: int | None = 0  # Multiply-accumulates of convolutions and matrix products.
    others: int | None = 0  # All other operations.
    remarks: tuple[str, ...] = ()

    @property
    def macc(self) -> int | None:
        return sum_if_known([self.macs, self.others])

    def __add__(self, other: "OperationCount") -> "OperationCount":
        macs, others = sum_if_known([self.macs, other.macs]), sum_if_known([self.others, other.others])
        return OperationCount(macs, others, tuple(dict.fromkeys((*self.remarks, *other.remarks))))

    def times(self, count: int) -> "OperationCount":
        return OperationCount(self.macs and self.macs * count, self.others and self.others * count, self.remarks)


def sum_if_known(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _unknown(reason: str, macs: int | None = None) -> OperationCount:
    return OperationCount(macs, None, (f"its cost is unknown, because {reason}",))


def work_of(node: ir.Node, sizes: TensorShapes, body_work: Callable[[ir.Graph], OperationCount]) -> OperationCount:
    kind = known_op_type(node)
    if kind in operators.CONTROL_FLOW:
        return _control_flow(node, sizes, [body_work(body) for body in sizes.bodies(node)])
    if kind in operators.DATA_MOVEMENT:
        return OperationCount()
    if (rule := _RULES.get(kind)) is None:
        stops_shapes = any(value.uses() and sizes.elements(value) is None for value in node.outputs)
        remedy = ". To count the layers after it, record its outputs' shapes in the model's value_info" * stops_shapes
        return _unknown(f"there is no rule for {operator_of(node)}{remedy}")
    with suppress(*RULE_FAILURES):
        return rule(sizes.site(node), sizes[node.outputs[0]])
    return _unknown("one of its shapes is unknown", None if kind in WITH_MACS else 0)


def _count(tensor: TensorInfo) -> int:
    return math.prod(whole_numbers(tensor.known_shape()))


def _size(site: NodeContext, index: int | None) -> int:
    return _count(site.fact(index)) if index is not None and site.has(index) else 0


def _matrix_op(site: NodeContext, output: TensorInfo) -> OperationCount:
    kind = site.node.op_type
    weights, bias = operators.MATRIX_OPS[kind]
    if "Conv" in kind:
        positions = _size(site, 0) if kind == "ConvTranspose" else _count(output)
        return OperationCount(positions * math.prod(known_shape(site, weights)[1:]), _size(site, bias))
    if site.fact(0).shape is None and kind in ("Gemm", "MatMul"):  # The input may come from a custom operator.
        inner = known_shape(site, weights)[-2:][site.attribute("transB", 0)]
    else:
        (inner,) = whole_numbers([site.shape()[-2 if site.attribute("transA", 0) else -1]])
    return OperationCount(_count(output) * inner, _size(site, bias))


def _einsum(site: NodeContext, output: TensorInfo) -> OperationCount:
    """Multiply the operands from left to right, and sum over each label as soon as nothing later needs it."""
    terms, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str | int, int] = {}
    operands = []
    for index, term in enumerate(terms.split(",")):
        before, _, after = term.partition("...")
        shape = known_shape(site, index)
        operands.append([*before, *range(len(before) + len(after) - len(shape), 0), *after])
        for label, size in zip(operands[-1], shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    if len(operands) == 1:
        return OperationCount(0, _size(site, 0) if _count(output) < _size(site, 0) else 0)
    result = result if arrow else "".join(label for label in terms if terms.count(label) == 1)
    work, held = OperationCount(), set(operands[0])
    for index, labels in enumerate(operands[1:], 2):
        steps = math.prod(sizes[label] for label in held.union(labels))
        needed = {*result, *chain(*operands[index:])}
        held = {label for label in held.union(labels) if label in needed or isinstance(label, int)}
        work += OperationCount(steps) if steps > math.prod(map(sizes.__getitem__, held)) else OperationCount(0, steps)
    return work + OperationCount(remarks=("its operands are multiplied from left to right",) * (len(operands) > 2))


def _recurrent(site: NodeContext, output: TensorInfo) -> OperationCount:
    directions, *matrix = known_shape(site, 2)
    hidden, (*steps, width) = min(matrix), known_shape(site)  # The quantized LSTM's weights are transposed.
    gates, operations = _GATES[site.node.op_type.removeprefix("DynamicQuantize")]
    units = math.prod(steps) * directions * hidden
    remark = f"besides its matrix products, its gates take {units * operations:,} operations"
    return OperationCount(units * gates * (width + hidden), units * operations + _size(site, 3), (remark,))


def _attention(site: NodeContext, output: TensorInfo) -> OperationCount:
    if site.node.domain:
        return _fused_attention(site, output)
    query, keys = known_shape(site), known_shape(site, 1)[-2] + past_length(site, 4)
    rows = math.prod(query[:-1]) * (site.attribute("q_num_heads", 1) if len(query) == 3 else 1)
    return OperationCount((math.prod(query) + _count(output)) * keys, _SOFTMAX * rows * keys)


def _fused_attention(site: NodeContext, output: TensorInfo) -> OperationCount:
    """ONNX Runtime's Attention, which includes the query, key and value projections."""
    batch, length, width = whole_numbers(output.known_shape())
    keys = length + past_length(site, 8 if site.node.op_type == "QAttention" else 4)
    query = site.attribute("qkv_hidden_sizes", [width])[0]
    macs = batch * length * (_size(site, 1) + keys * (query + width))
    return OperationCount(macs, _SOFTMAX * batch * site.attribute("num_heads") * length * keys + _size(site, 2))


def _multi_head_attention(site: NodeContext, output: TensorInfo) -> OperationCount:
    """ONNX Runtime's MultiHeadAttention and GroupQueryAttention."""
    batch, length, width = whole_numbers(output.known_shape())
    keys, query = key_length(site), known_shape(site)[-1] if site.has(1) else width
    return OperationCount(
        batch * length * keys * (query + width), _SOFTMAX * batch * site.attribute("num_heads") * length * keys
    )


def _linear_attention(site: NodeContext, output: TensorInfo) -> OperationCount:
    """Each token writes the state, and each output head reads it. A delta rule reads it once more."""
    key_width, rule = known_shape(site, 1)[-1] // site.attribute("kv_num_heads"), site.attribute("update_rule")
    state, rule = _size(site, 2) * key_width, rule or "gated_delta"
    return OperationCount(state * (1 + ("delta" in rule)) + _count(output) * key_width, state * ("gated" in rule))


def _elementwise(site: NodeContext, output: TensorInfo) -> OperationCount:
    is_variadic = site.node.op_type in ("Max", "Mean", "Min", "Sum")
    return OperationCount(0, _count(output) * (len(site.inputs) - 1 if is_variadic else 1))


def _per_input_element(site: NodeContext, output: TensorInfo) -> OperationCount:
    return OperationCount(0, _size(site, 0) * _OPS_PER_INPUT_ELEMENT[site.node.op_type])


def _per_output_element(site: NodeContext, output: TensorInfo) -> OperationCount:
    return OperationCount(0, _count(output) * _OPS_PER_OUTPUT_ELEMENT[site.node.op_type])


def _sliding_window(site: NodeContext, output: TensorInfo) -> OperationCount:
    return OperationCount(0, _count(output) * math.prod(site.attribute("kernel_shape") or [site.attribute("size")]))


def _resample(site: NodeContext, output: TensorInfo) -> OperationCount:
    is_grid = site.node.op_type == "GridSample"
    taps = _TAPS.get(site.attribute("mode", "linear" if is_grid else "nearest"), 0)
    if not taps:
        return OperationCount()
    changed = sum(old != new for old, new in zip(known_shape(site), output.known_shape(), strict=True))
    return OperationCount(0, _count(output) * taps ** (site.rank() - 2 if is_grid else changed))


def _roi_pool(site: NodeContext, output: TensorInfo) -> OperationCount:
    """A RoiAlign reads four elements for each sample, and a MaxRoiPool one."""
    taps = 4 if site.node.op_type == "RoiAlign" else 1
    if ratio := site.attribute("sampling_ratio", 0):
        return OperationCount(0, _count(output) * taps * ratio**2)
    pairs = zip(known_shape(site)[2:], whole_numbers(output.known_shape()[2:]), strict=True)
    samples = math.prod(math.ceil(size / max(bins, 1)) for size, bins in pairs)
    return OperationCount(0, _count(output) * taps * samples, ("each region is counted as large as the feature map",))


def _nms(site: NodeContext, output: TensorInfo) -> OperationCount:
    return OperationCount(0, _size(site, 1), ("it counts one operation for each score, and none for boxes' overlaps",))


def _fourier(site: NodeContext, output: TensorInfo) -> OperationCount:
    """Count n log2(n) for each fast transform of n points, and n for its window."""
    shape = whole_numbers(output.known_shape())
    if site.node.op_type == "STFT":
        axis, length, window = 2, frame_length(site), site.has(2)
    else:
        (axis,) = whole_numbers(site.sizes(2) or [site.attribute("axis", 1 if site.opset < 20 else -2)])
        (length,), window = whole_numbers(site.sizes(1) or [max(shape[axis], known_shape(site)[axis])]), False
    transforms = math.prod(shape[:-1]) // max(shape[axis], 1)
    return OperationCount(0, transforms * length * ((length - 1).bit_length() + window))


def _control_flow(node: ir.Node, sizes: TensorShapes, bodies: list[OperationCount]) -> OperationCount:
    if node.op_type == "If":
        costliest = max(bodies, key=lambda each: (each.macs is None, each.macs or 0, each.others or 0))
        if any(each.macc is None for each in bodies):
            costliest = OperationCount(costliest.macs, None, total(bodies).remarks)
        remark = (
            "its costlier branch is counted" if len(bodies) > 1 else "only one of its branches runs at these shapes"
        )
        return costliest + OperationCount(remarks=(remark,))
    (body,), (trips, is_exact) = bodies, sizes.trips.get(node, (None, False))
    if trips is None:
        each = "" if body.macc is None else f", each of {body.macc:,} MACC"
        return body + _unknown(f"its number of iterations depends on the data{each}", 0 if body.macs == 0 else None)
    return body.times(trips) + OperationCount(
        remarks=(f"its body is counted {trips:,} times{'' if is_exact else ', at most'}",)
    )


def total(works: Iterable[OperationCount]) -> OperationCount:
    return sum(works, OperationCount())


_Rule = Callable[[NodeContext, TensorInfo], OperationCount]
_PRODUCT_RULES: dict[str, _Rule] = {
    **dict.fromkeys(operators.MATRIX_OPS, _matrix_op),
    **dict.fromkeys(operators.RECURRENT, _recurrent),
    **dict.fromkeys(("Attention", "QAttention"), _attention),
    **dict.fromkeys(("GroupQueryAttention", "MultiHeadAttention"), _multi_head_attention),
    **dict.fromkeys(classical.LINEAR_MODELS, lambda site, _: OperationCount(*classical.linear_operations(site))),
    "CDist": lambda site, output: OperationCount(_count(output) * known_shape(site)[-1]),
    "Einsum": _einsum,
    "LinearAttention": _linear_attention,
}
_RULES: dict[str, _Rule] = {
    **_PRODUCT_RULES,
    **dict.fromkeys(operators.ELEMENTWISE, _elementwise),
    **dict.fromkeys(_OPS_PER_INPUT_ELEMENT, _per_input_element),
    **dict.fromkeys(_OPS_PER_OUTPUT_ELEMENT, _per_output_element),
    **dict.fromkeys((*operators.WINDOW_POOLS, "LRN", "QLinearAveragePool"), _sliding_window),
    **dict.fromkeys(("GridSample", "Resize", "Upsample"), _resample),
    **dict.fromkeys(("MaxRoiPool", "RoiAlign"), _roi_pool),
    **dict.fromkeys((EFFICIENT_NMS, "NonMaxSuppression"), _nms),
    **dict.fromkeys(("DFT", "STFT"), _fourier),
    **dict.fromkeys(classical.TREES, lambda site, _: OperationCount(0, classical.tree_operations(site))),
    "AffineGrid": lambda site, output: OperationCount(0, _count(output) * known_shape(site)[-1]),
    "Det": lambda site, _: OperationCount(0, _size(site, 0) * known_shape(site)[-1] // 3),
}
WITH_MACS = frozenset(_PRODUCT_RULES)  # Every other known operator has 0 MACs, whatever its shapes.
