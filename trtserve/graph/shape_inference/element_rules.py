"""Propagate the values of the small integer tensors that compute shapes, through Shape, Gather, Concat and the like."""

import operator
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dim
from trtserve.graph.shape_inference.facts import (
    Elements,
    NodeContext,
    TensorInfo,
    UnknownValue,
    elements_of,
    whole_numbers,
)

TRACKED_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_EXACT_UP_TO: dict[int, int] = {
    TensorProto.INT64: 2**63,
    TensorProto.INT32: 2**31,
    TensorProto.FLOAT: 2**24,
    TensorProto.DOUBLE: 2**53,
}

Rule = Callable[[NodeContext, TensorInfo], Elements]


def _shape_of(result: TensorInfo) -> list[int]:
    return whole_numbers(result.known_shape())


def _each(function: Callable[..., Dim]) -> Rule:
    def rule(site: NodeContext, result: TensorInfo) -> Elements:
        if result.dtype not in TRACKED_TYPES:
            raise UnknownValue
        operands = [site.elements(index) for index in range(len(site.inputs))]
        return elements_of(np.frompyfunc(function, len(operands), 1)(*operands))

    return rule


def _on_numbers(function: Callable[..., int]) -> Rule:
    def compute(*operands: Dim) -> Dim:
        if all(isinstance(operand, int) for operand in operands):
            return int(function(*operands))
        return dims.opaque(function.__name__, *operands)

    return _each(compute)


def _divide(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int) and left >= 0 and right > 0:
        return left // right
    quotient = dims.divide_exactly(left, right)
    return dims.opaque("div", left, right) if quotient is None else quotient


def _remainder(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int) and left >= 0 and right > 0:
        return left % right
    raise UnknownValue


def _equal(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return int(left == right)
    if any(
        dims.is_size(size) and isinstance(other, int) and other < 0 for size, other in ((left, right), (right, left))
    ):
        return 0
    return dims.opaque("equal", left, right)


def _where(condition: Dim, chosen: Dim, otherwise: Dim) -> Dim:
    if isinstance(condition, int):
        return chosen if condition else otherwise
    return dims.opaque("where", condition, chosen, otherwise)


def _cast(site: NodeContext, result: TensorInfo) -> Elements:
    if result.dtype == TensorProto.BOOL:
        return _on_numbers(bool)(site, result)
    elements, limit = site.elements(0), _EXACT_UP_TO.get(result.dtype)
    if limit is None or any(isinstance(item, int) and not -limit <= item < limit for item in elements.flat):
        raise UnknownValue
    return elements


def _gather(site: NodeContext, result: TensorInfo) -> Elements:
    indices = site.elements(1)
    positions = np.array(whole_numbers(list(indices.flat)), dtype=np.int64).reshape(indices.shape)
    return elements_of(np.take(site.elements(0), positions, axis=site.axis(0)))


def _slice(site: NodeContext, result: TensorInfo) -> Elements:
    elements = site.elements(0)
    window = [slice(None)] * elements.ndim
    for axis, bounds in site.slices().items():
        start, end, step = whole_numbers(bounds)
        window[axis] = slice(max(start, -elements.shape[axis]), end, step)
    return elements[tuple(window)]


def _concat(site: NodeContext, result: TensorInfo) -> Elements:
    return np.concatenate([site.elements(index) for index in range(len(site.inputs))], axis=site.axis(0))


def _constant_of_shape(site: NodeContext, result: TensorInfo) -> Elements:
    if result.dtype not in TRACKED_TYPES:
        raise UnknownValue
    return np.full(_shape_of(result), int(site.attribute("value").numpy().item()), dtype=object)


def _reduce_product(site: NodeContext, result: TensorInfo) -> Elements:
    if site.rank() != 1 or result.dtype not in TRACKED_TYPES:
        raise UnknownValue
    return elements_of(dims.product(site.elements(0).flat)).reshape(_shape_of(result))


ELEMENT_RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        lambda site, result: site.elements(0).reshape(_shape_of(result)),
    ),
    "Shape": lambda site, _: elements_of(site.shape()[site.attribute("start", 0) : site.attribute("end")]),
    "Size": lambda site, _: elements_of(dims.product(site.shape())),
    "Transpose": lambda site, _: site.elements(0).transpose(site.attribute("perm")),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "ReduceProd": _reduce_product,
    "Slice": _slice,
    "Add": _each(dims.add),
    "Sub": _each(lambda left, right: dims.add(left, dims.multiply(right, -1))),
    "Mul": _each(dims.multiply),
    "Div": _each(_divide),
    "Mod": _each(_remainder),
    "Neg": _each(lambda operand: dims.multiply(operand, -1)),
    "Equal": _each(_equal),
    "Where": _each(_where),
    "Less": _on_numbers(operator.lt),
    "LessOrEqual": _on_numbers(operator.le),
    "Greater": _on_numbers(operator.gt),
    "GreaterOrEqual": _on_numbers(operator.ge),
    "Not": _on_numbers(operator.not_),
    "And": _on_numbers(operator.and_),
    "Or": _on_numbers(operator.or_),
}
