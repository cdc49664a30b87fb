"""Trace the tensors that a sequence or an optional holds. ONNX's types have no length, and one shape for all."""

from collections.abc import Callable, Sequence
from functools import reduce

import onnx
from onnx import helper

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.facts import NodeContext, TensorInfo, UnknownValue, elements_of, whole_numbers

_LONGEST = 100_000


def sequence_of(members: Sequence[TensorInfo], dtype: int) -> TensorInfo:
    kind = helper.make_sequence_type_proto(helper.make_tensor_type_proto(dtype, None))
    return TensorInfo(dtype, other_type=kind, members=tuple(TensorInfo(dtype, each.shape) for each in members))


def members_of(site: NodeContext) -> list[TensorInfo]:
    if (members := site.fact(0).members) is None:
        raise UnknownValue
    return list(members)


def _position(site: NodeContext, index: int, default: int) -> int:
    """Return the position that an input gives. One that is not known does not matter if all shapes are the same."""
    (position,) = site.sizes(index) or [default]
    shapes = {each.shape for each in (*members_of(site), *(site.inputs[1:index])) if each}
    return default if not isinstance(position, int) and len(shapes) == 1 else whole_numbers([position])[0]


def _insert(site: NodeContext) -> TensorInfo:
    members = members_of(site)
    members.insert(_position(site, 2, len(members)), site.fact(1))
    return sequence_of(members, site.fact(1).dtype)


def _erase(site: NodeContext) -> TensorInfo:
    members = members_of(site)
    del members[_position(site, 1, -1)]
    return sequence_of(members, site.fact(0).dtype)


def _split(site: NodeContext) -> TensorInfo:
    shape, axis = site.shape(), site.axis(0)
    sizes = site.sizes(1) or [1]
    if not site.has(1) or not site.rank(1):
        length, step = whole_numbers([shape[axis], sizes[0]])
        if length > _LONGEST * step:
            raise UnknownValue
        sizes = [min(step, length - start) for start in range(0, length, step)]
    keeps_axis = site.has(1) or site.attribute("keepdims", 1)
    members = [TensorInfo(shape=(*shape[:axis], *[size] * keeps_axis, *shape[axis + 1 :])) for size in sizes]
    return sequence_of(members, site.fact(0).dtype)


def _concat(site: NodeContext) -> TensorInfo:
    shapes, axis = [each.known_shape() for each in members_of(site)], site.attribute("axis")
    shape = list(shapes[0])
    if site.attribute("new_axis", 0):
        shape.insert(axis % (len(shape) + 1), len(shapes))
    else:
        shape[axis] = reduce(dims.add, (each[axis] for each in shapes))
    return TensorInfo(site.fact(0).dtype, tuple(shape))


SEQUENCE_RULES: dict[str, Callable[[NodeContext], TensorInfo]] = {
    **dict.fromkeys(("Identity", "Optional", "OptionalGetElement"), lambda site: site.fact(0)),
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda site: members_of(site)[_position(site, 1, 0)],
    "SequenceConstruct": lambda site: sequence_of([each for each in site.inputs if each], site.fact(0).dtype),
    "SequenceEmpty": lambda site: sequence_of([], site.attribute("dtype", onnx.TensorProto.FLOAT)),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda site: TensorInfo(onnx.TensorProto.INT64, (), elements_of(len(members_of(site)))),
    "SplitToSequence": _split,
}
