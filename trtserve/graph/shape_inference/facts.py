"""What shape inference knows about a tensor (TensorInfo), and about a node's inputs and attributes (NodeContext)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtserve.graph.shape_inference import dims
from trtserve.graph.shape_inference.dims import Dim, Dims

Elements = NDArray[Any]  # An object array of Dim.
MAX_TRACKED_ELEMENTS = 64  # Shapes, axes and pads are shorter than this.


class UnknownValue(Exception):
    """Raised when a rule needs a shape or a value that is not known."""


class Conflict(Exception):
    """Raised when a node cannot run on its input shapes."""


@dataclass(frozen=True)
class TensorInfo:
    dtype: int = onnx.TensorProto.UNDEFINED
    shape: Dims | None = None
    elements: Elements | None = None  # The values of a small integer tensor, such as a shape.
    constant: ir.TensorProtocol | None = None
    other_type: onnx.TypeProto | None = None  # Set for a sequence, a map or an optional.
    members: "tuple[TensorInfo, ...] | None" = None  # The tensors of a sequence or an optional, where they are traced.

    def known_shape(self) -> Dims:
        if self.shape is None:
            raise UnknownValue
        return self.shape


def elements_of(values: Any) -> Elements:
    return np.array(values, dtype=object)


def whole_numbers(sizes: Sequence[Dim]) -> list[int]:
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) < len(sizes):
        raise UnknownValue
    return numbers


def operator_of(node: ir.Node) -> str:
    """Return the operator's name, prefixed with its domain unless that is the default one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    return f"node {node.name!r} ({node.op_type})"


@dataclass(frozen=True)
class NodeContext:
    """A node and the facts about its inputs. Accessors raise `UnknownValue`, so that rules need not check."""

    node: ir.Node
    opset: int
    inputs: Sequence[TensorInfo | None]
    new_symbol: Callable[[], Dim]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def fact(self, index: int) -> TensorInfo:
        fact = self.inputs[index] if index < len(self.inputs) else None
        if fact is None:
            raise UnknownValue
        return fact

    def shape(self, index: int = 0) -> Dims:
        return self.fact(index).known_shape()

    def rank(self, index: int = 0) -> int:
        return len(self.shape(index))

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def axis(self, default: int, rank: int | None = None) -> int:
        axis = int(self.attribute("axis", default))
        return axis if axis >= 0 else axis + (self.rank() if rank is None else rank)

    def elements(self, index: int) -> Elements:
        """Return an input's values, or new symbols if only their count is known."""
        fact = self.fact(index)
        if fact.elements is not None:
            return fact.elements
        shape = whole_numbers(self.shape(index))
        if len(shape) > 1 or not 0 <= (count := shape[0] if shape else 1) <= MAX_TRACKED_ELEMENTS:
            raise UnknownValue
        # Opaque, because unlike a size a value may be negative.
        return elements_of([dims.opaque("value", self.new_symbol()) for _ in range(count)]).reshape(shape)

    def sizes(self, index: int, attribute: str = "") -> list[Dim] | None:
        """Return a list that newer opsets take as an input and older ones as an attribute, or None if it is absent."""
        if attribute in self.node.attributes:
            return list(self.attribute(attribute))
        return list(self.elements(index).flat) if self.has(index) else None

    def axes(self, index: int, rank: int | None = None) -> list[int] | None:
        axes = self.sizes(index, "axes")
        rank = self.rank() if rank is None else rank
        return None if axes is None else [axis + rank if axis < 0 else axis for axis in whole_numbers(axes)]

    def slices(self) -> dict[int, tuple[Dim, Dim, Dim]]:
        """Return the start, end and step of a Slice, by axis."""
        starts, ends = self.sizes(1, "starts") or [], self.sizes(2, "ends") or []
        axes, steps = self.axes(3) or range(len(starts)), self.sizes(4) or [1] * len(starts)
        return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))

    def pads(self) -> dict[int, tuple[Dim, Dim]]:
        """Return a Pad's padding before and after, by axis."""
        pads, axes = self.sizes(1, "pads") or [], self.axes(3) or range(self.rank())
        return dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
