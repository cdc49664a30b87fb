"""Shapes that ONNX's own inference cannot give: upper bounds, and those of ONNX Runtime's fused operators."""

import math
from collections.abc import Callable

import onnx

from trtserve.core.shapes import Shape
from trtserve.graph.shape_inference.facts import Fact, Site, whole_numbers

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def known_shape(site: Site, index: int = 0) -> Shape:
    return tuple(whole_numbers(site.shape(index)))


def _selected(site: Site) -> Shape:
    """Of a Compress or a Unique that keeps everything."""
    return known_shape(site) if site.attribute("axis") is not None else (math.prod(known_shape(site)),)


def _unique(site: Site) -> list[Shape]:
    count = _selected(site)[site.attribute("axis", 0)]
    return [_selected(site), *[(count,)] * 3]


def _kept_boxes(site: Site) -> list[Shape]:
    images, classes, boxes = known_shape(site, 1)
    (most,) = site.sizes(2) or [0]
    return [(images * classes * (min(most, boxes) if isinstance(most, int) else boxes), 3)]


BOUNDS: dict[str, Callable[[Site], list[Shape]]] = {
    "Compress": lambda site: [_selected(site)],
    "NonMaxSuppression": _kept_boxes,
    "NonZero": lambda site: [(site.rank(), math.prod(known_shape(site)))],
    "TopK": lambda site: [known_shape(site)] * 2,
    "Unique": _unique,
}


def _like_first(site: Site) -> list[Fact]:
    return [Fact(site.fact(0).dtype, site.shape())]


def _float_product(site: Site) -> list[Fact]:
    return [Fact(_FLOAT, (*site.shape()[:-1], site.shape(1)[-1]))]


def _fused_attention(site: Site) -> list[Fact]:
    width = site.attribute("qkv_hidden_sizes", [known_shape(site, 1)[1] // 3])[-1]
    return [Fact(site.fact(0).dtype, (*site.shape()[:2], width))]


def _embedded(site: Site) -> list[Fact]:
    return [Fact(site.fact(2).dtype, (*site.shape(), site.shape(2)[1])), Fact(_INT32, site.shape()[:1])]


def _efficient_nms(site: Site) -> list[Fact]:
    images, most, real = site.shape()[0], site.attribute("max_output_boxes"), site.fact(0).dtype
    return [
        Fact(_INT32, (images, 1)),
        Fact(real, (images, most, 4)),
        Fact(real, (images, most)),
        Fact(_INT32, (images, most)),
    ]


_OF_ONNX_RUNTIME: dict[str, Callable[[Site], list[Fact]]] = {
    "Attention": _fused_attention,
    "DynamicQuantizeMatMul": _float_product,
    "EmbedLayerNormalization": _embedded,
    "MatMulNBits": lambda site: [Fact(site.fact(0).dtype, (*site.shape()[:-1], site.attribute("N")))],
    "SkipLayerNormalization": lambda site: [*_like_first(site), Fact(), Fact(), *_like_first(site)],
}
CONTRIBUTED = {f"com.microsoft.{name}": rule for name, rule in _OF_ONNX_RUNTIME.items()}
CONTRIBUTED |= {f"{domain}EfficientNMS_TRT": _efficient_nms for domain in ("", "TRT.", "trt.")}
