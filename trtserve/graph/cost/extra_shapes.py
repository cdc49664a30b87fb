"""Shape rules that ONNX lacks, most of them for ONNX Runtime's contrib operators."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from trtserve.core.shapes import Shape
from trtserve.graph.cost.classical import CLASSICAL_RULES
from trtserve.graph.shape_inference.facts import Conflict, NodeContext, TensorInfo, UnknownValue, whole_numbers

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def known_shape(site: NodeContext, index: int = 0) -> Shape:
    return tuple(whole_numbers(site.shape(index)))


def frame_length(site: NodeContext) -> int:
    """Return the length of an STFT's frames."""
    return whole_numbers(site.shape(2) if site.has(2) else site.sizes(3) or site.shape()[1:2])[0]


def _stft(site: NodeContext) -> list[TensorInfo]:
    (batch, samples, *_), length = site.shape(), frame_length(site)
    if isinstance(samples, int) and samples < length:
        raise Conflict(f"its signal of {samples} samples is shorter than a frame of {length}")
    (step,) = site.sizes(1) or [0]
    frames = (samples - length) // step + 1 if isinstance(samples, int) and isinstance(step, int) and step else None
    bins = length // 2 + 1 if site.attribute("onesided", 1) else length
    return [TensorInfo(site.fact(0).dtype, (batch, site.new_symbol() if frames is None else frames, bins, 2))]


def _range(site: NodeContext) -> list[TensorInfo]:
    """ONNX infers no length for half-precision bounds."""
    if site.fact(0).dtype not in (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16):
        raise UnknownValue
    bounds = [site.fact(index).constant for index in range(3)]
    start, limit, step = (float(each.numpy().item()) for each in bounds if each is not None)
    return [TensorInfo(site.fact(0).dtype, (max(math.ceil((limit - start) / (step or math.nan)), 0),))]


def _resize_in_proportion(site: NodeContext) -> list[TensorInfo]:
    pick = {"not_larger": min, "not_smaller": max}.get(site.attribute("keep_aspect_ratio_policy"))
    shape, axes = list(known_shape(site)), site.attribute("axes") or range(site.rank())
    if pick is None or 0 in shape:
        raise UnknownValue
    scale = pick(size / shape[axis] for axis, size in zip(axes, whole_numbers(site.sizes(3) or []), strict=True))
    for axis in axes:
        shape[axis] = int(shape[axis] * scale + 0.5)
    return [TensorInfo(site.fact(0).dtype, tuple(shape))]


def past_length(site: NodeContext, index: int) -> int:
    return known_shape(site, index)[-2] if site.has(index) else 0


def key_length(site: NodeContext) -> int:
    """Return how many keys a MultiHeadAttention or a GroupQueryAttention reads, with those of its cache."""
    keys = known_shape(site, int(site.has(1)))
    return keys[2 if len(keys) == 4 else 1] + past_length(site, 6 if site.node.op_type == "MultiHeadAttention" else 3)


def _like_first(site: NodeContext) -> list[TensorInfo]:
    return [TensorInfo(site.fact(0).dtype, site.shape())]


def _float_product(site: NodeContext) -> list[TensorInfo]:
    return [TensorInfo(_FLOAT, (*site.shape()[:-1], site.shape(1)[-1]))]


def _fused_product(site: NodeContext) -> list[TensorInfo]:
    if site.attribute("transBatchA", 0) or site.attribute("transBatchB", 0):
        raise UnknownValue
    left, right = known_shape(site), known_shape(site, 1)
    rows, columns = left[-1 if site.attribute("transA", 0) else -2], right[-2 if site.attribute("transB", 0) else -1]
    return [TensorInfo(site.fact(0).dtype, (*np.broadcast_shapes(left[:-2], right[:-2]), rows, columns))]


def _fused_convolution(site: NodeContext) -> list[TensorInfo]:
    (batch, _, *sizes), (channels, _, *kernel) = known_shape(site), known_shape(site, 1)
    strides, dilations = (site.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads, keeps_size = site.attribute("pads", []), site.attribute("auto_pad", "").startswith("SAME")
    for axis, size in enumerate(sizes):
        lost = 0 if keeps_size else (kernel[axis] - 1) * dilations[axis] - sum(pads[axis :: len(kernel)])
        sizes[axis] = math.ceil((size - lost) / max(strides[axis], 1))
    return [TensorInfo(site.fact(0).dtype, (batch, channels, *sizes))]


def _quantized_lstm(site: NodeContext) -> list[TensorInfo]:
    (steps, batch, _), (directions, hidden, _) = site.shape(), site.shape(2)
    state = TensorInfo(_FLOAT, (directions, batch, hidden))
    return [TensorInfo(_FLOAT, (steps, directions, batch, hidden)), state, state]


def _fused_attention(site: NodeContext) -> list[TensorInfo]:
    is_quantized, heads = site.node.op_type == "QAttention", site.attribute("num_heads")
    (batch, length, _), dtype = known_shape(site), site.fact(3 if is_quantized else 0).dtype
    width = site.attribute("qkv_hidden_sizes", [known_shape(site, 1)[1] // 3])[-1]
    cache = 2, batch, heads, length + past_length(site, 8 if is_quantized else 4), width // heads
    return [TensorInfo(dtype, (batch, length, width)), TensorInfo(dtype, cache)]


def _multi_head_attention(site: NodeContext) -> list[TensorInfo]:
    (batch, length, *_, width), heads = known_shape(site), site.attribute("num_heads")
    cached_heads = site.attribute("kv_num_heads", heads)
    if site.has(2):
        key, value = width // heads, known_shape(site, 2)[-1] // (1 if site.rank(2) == 4 else cached_heads)
    elif site.has(1):
        key = value = width // heads
    else:  # The query, the key and the value are packed into one tensor.
        key = value = width if site.rank() == 5 else width // (heads + 2 * cached_heads)
    caches = [(batch, cached_heads, key_length(site), size) for size in (key, value)]
    return [TensorInfo(site.fact(0).dtype, shape) for shape in ((batch, length, heads * value), *caches)]


def _quantized_rows(site: NodeContext) -> list[TensorInfo]:
    shape, axis = list(known_shape(site)), site.attribute("gather_axis", 0) % site.rank()
    if site.fact(0).dtype == onnx.TensorProto.UINT8:
        shape[-1] *= 8 // site.attribute("bits", 4)
    return [TensorInfo(site.fact(2).dtype, (*shape[:axis], *site.shape(1), *shape[axis + 1 :]))]


def _embed_layer_norm(site: NodeContext) -> list[TensorInfo]:
    return [TensorInfo(site.fact(2).dtype, (*site.shape(), site.shape(2)[1])), TensorInfo(_INT32, site.shape()[:1])]


def _skip_normalization(site: NodeContext) -> list[TensorInfo]:
    return [*_like_first(site), TensorInfo(), TensorInfo(), *_like_first(site)]


_ONNX_RUNTIME_RULES: dict[str, Callable[[NodeContext], list[TensorInfo]]] = {
    **dict.fromkeys(("Attention", "QAttention"), _fused_attention),
    **dict.fromkeys(("FusedGemm", "FusedMatMul"), _fused_product),
    **dict.fromkeys(("GroupQueryAttention", "MultiHeadAttention"), _multi_head_attention),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_normalization),
    "CDist": lambda site: [TensorInfo(site.fact(0).dtype, (site.shape()[0], site.shape(1)[0]))],
    "DynamicQuantizeLSTM": _quantized_lstm,
    "DynamicQuantizeMatMul": _float_product,
    "EmbedLayerNormalization": _embed_layer_norm,
    "FusedConv": _fused_convolution,
    "GatherBlockQuantized": _quantized_rows,
    "MatMulNBits": lambda site: [TensorInfo(site.fact(0).dtype, (*site.shape()[:-1], site.attribute("N")))],
    "RotaryEmbedding": _like_first,
    "Tokenizer": lambda site: [TensorInfo(site.fact(0).dtype, (*site.shape(), site.new_symbol()))],
}
EXTRA_SHAPE_RULES = {
    **{f"com.microsoft.{name}": rule for name, rule in _ONNX_RUNTIME_RULES.items()},
    **CLASSICAL_RULES,
    # ONNX Runtime has these in the default domain, where ONNX has no schema for them.
    **dict.fromkeys(("ImageScaler", "ParametricSoftplus", "ScaledTanh", "SimplifiedLayerNormalization"), _like_first),
    "MaxUnpool": lambda site: [TensorInfo(site.fact(0).dtype, tuple(site.elements(2).flat))],
    "Range": _range,
    "Resize": _resize_in_proportion,
    "STFT": _stft,
}
