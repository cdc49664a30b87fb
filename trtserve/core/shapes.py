"""Shapes and shape ranges, and how to parse and format them."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.core.text import quoted

Shape = tuple[int, ...]
ShapesLike = str | Mapping[str, Sequence[int]]
DYNAMIC = -1  # The size of a dynamic dimension.

# A name may hold colons and commas, so an entry ends where a shape is followed by a comma or by the end.
_ENTRY = re.compile(
    r"""\s*(?P<name>'[^']+'|"[^"]+"|.+?)\s*:\s*"""
    r"(?P<shape>scalar|\[[\d\s,]*\]|\d+(?:[xX]\d+)*)\s*(?:,(?!\s*\d+\s*(?:,|$))|$)",
    re.ASCII,
)
_ENTRY_WITH_BAD_SHAPE = re.compile(r":[^:,]*,.")


@dataclass(frozen=True)
class ShapeRange:
    """The shapes that one input accepts. -1 stands for no upper limit in `max`, and for no value in `opt`."""

    min: Shape
    opt: Shape
    max: Shape

    def admits(self, shape: Sequence[int]) -> bool:
        if len(shape) != len(self.min):
            return False
        for size, low, high in zip(shape, self.min, self.max, strict=True):
            if size < low or size > high >= 0:
                return False
        return True

    def __str__(self) -> str:
        def axis(low: int, high: int) -> str:
            if high == DYNAMIC:
                return f"{low}.." if low else "any"
            return str(low) if low == high else f"{low}..{high}"

        return f"[{', '.join(map(axis, self.min, self.max))}]"


def parse_shapes(shapes: ShapesLike) -> dict[str, Shape]:
    """Parse trtexec's syntax, `a:1x3x224x224,'b:0':1x8,c:scalar`, or validate a mapping."""
    if not isinstance(shapes, str):
        return {name: _checked(name, shape) for name, shape in shapes.items()}
    parsed: dict[str, Shape] = {}
    position, text = 0, shapes.strip()
    while position < len(text) or not parsed:
        entry = _ENTRY.match(text, position)
        if not entry or (entry["name"][0] not in "'\"" and _ENTRY_WITH_BAD_SHAPE.search(entry["name"])):
            raise InputError(
                f"cannot read the shapes {shapes!r}: write NAME:SIZExSIZE with whole numbers, "
                "and commas between inputs, as in input:1x3x224x224,mask:1x8"
            )
        name = entry["name"][1:-1] if entry["name"][0] in "'\"" else entry["name"]
        if name in parsed:
            raise InputError(f"the shapes {shapes!r} name {name!r} twice: give each input once")
        parsed[name] = _checked(name, [int(size) for size in re.findall(r"\d+", entry["shape"])])
        position = entry.end()
    return parsed


def _checked(name: str, shape: Sequence[int]) -> Shape:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise InputError(f"the shape of {name!r} must be a sequence of whole numbers, not {shape!r}") from None
    if not all(0 <= size < 2**63 for size in sizes):
        raise InputError(f"the shape of {name!r} is {list(sizes)}: every size must be from 0 to 2^63 - 1")
    return sizes


def format_shape(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_shapes(shapes: Mapping[str, Sequence[int | str]]) -> str:
    return ",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())


def shapes_needed(wanted: Mapping[str, Sequence[int | str]]) -> InputError:
    """Return the error that asks for shapes. `wanted` has a name in place of each size that the user must give."""
    return InputError(
        f"input {quoted(wanted)} has dimensions with no value: "
        f"give them as {option('shapes', format_shapes(wanted))}, with a number for each name"
    )
