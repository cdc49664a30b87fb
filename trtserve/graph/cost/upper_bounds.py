"""The largest shapes of outputs whose size depends on the data, and of the operators that read them."""

import math
from collections.abc import Callable
from itertools import zip_longest

from trtserve.core.shapes import Shape
from trtserve.graph.cost import operators
from trtserve.graph.cost.extra_shapes import known_shape
from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.facts import NodeContext, whole_numbers

_Rule = Callable[[NodeContext], list[Shape]]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _largest_selection(site: NodeContext) -> Shape:
    """Return the output shape of a Compress or a Unique that keeps every element."""
    return known_shape(site) if site.attribute("axis") is not None else (math.prod(known_shape(site)),)


def _unique(site: NodeContext) -> list[Shape]:
    count = _largest_selection(site)[site.attribute("axis", 0)]
    return [_largest_selection(site), *[(count,)] * 3]


def _nms(site: NodeContext) -> list[Shape]:
    images, classes, boxes = known_shape(site, 1)
    (max_boxes,) = site.sizes(2) or [0]
    return [(images * classes * (min(max(max_boxes, 0), boxes) if isinstance(max_boxes, int) else boxes), 3)]


def _slice(site: NodeContext) -> list[Shape]:
    shape = list(known_shape(site))
    for axis, (start, end, step) in site.slices().items():
        stride = step if isinstance(step, int) else 1
        first, last = (each if isinstance(each, int) and isinstance(step, int) else None for each in (start, end))
        width = dims.distance(start, end) if stride > 0 else None
        shape[axis] = len(range(shape[axis] if width is None else min(shape[axis], width))[first:last:stride])
    return [tuple(shape)]


UPPER_BOUND_RULES: dict[str, _Rule] = {
    "Compress": lambda site: [_largest_selection(site)],
    "NonMaxSuppression": _nms,
    "NonZero": lambda site: [(site.rank(), math.prod(known_shape(site)))],
    "Slice": _slice,
    "StringNormalizer": lambda site: [known_shape(site)],
    "TopK": lambda site: [known_shape(site)] * 2,
    "Unique": _unique,
}


def _largest(shapes: list[Shape]) -> Shape:
    return tuple(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def _operands(site: NodeContext) -> list[Shape]:
    return [known_shape(site, index) for index in range(len(site.inputs)) if site.has(index)]


def _concat(site: NodeContext) -> list[Shape]:
    shapes, axis = _operands(site), site.axis(0)
    return [_resized(_largest(shapes), axis, sum(shape[axis] for shape in shapes))]


def _reshape(site: NodeContext) -> list[Shape]:
    given, target = known_shape(site), whole_numbers(site.sizes(1, "shape") or [])
    shape = tuple(size or given[axis] for axis, size in enumerate(target))
    return [_resized(shape, shape.index(-1), math.prod(given) // max(-math.prod(shape), 1)) if -1 in shape else shape]


def _split(site: NodeContext) -> list[Shape]:
    given, axis, count = known_shape(site), site.axis(0), len(site.node.outputs)
    sizes = whole_numbers(site.sizes(1, "split") or [math.ceil(given[axis] / count)] * count)
    return [_resized(given, axis, size) for size in sizes]


# Two sizes that are equal in every run may have different bounds. These rules apply where the bounds conflict.
CONFLICT_RULES: dict[str, _Rule] = {
    **dict.fromkeys(operators.ELEMENTWISE, lambda site: [_largest(_operands(site))]),
    "Concat": _concat,
    "Expand": lambda site: [_largest([known_shape(site), tuple(whole_numbers(site.sizes(1) or []))])],
    "Reshape": _reshape,
    "Split": _split,
    "Squeeze": lambda site: [
        tuple(size for axis, size in enumerate(known_shape(site)) if axis not in (site.axes(1) or ()))
    ],
}
