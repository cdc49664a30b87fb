"""A node as TensorRT's builder sees it: with its precision, and with the values known at build time."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtserve.graph.edit import constant_of, input_of, producer_of
from trtserve.graph.operators import RANDOM
from trtserve.graph.shape_inference.dims import Dims
from trtserve.graph.shape_inference.facts import NodeContext, TensorInfo, UnknownValue, operator_of, whole_numbers
from trtserve.graph.shape_inference.inference import RULE_FAILURES, ShapeInference
from trtserve.graph.walk import subgraphs_of, values_read_by


class FoldingInference(ShapeInference):
    """Shape inference that also finds the nodes that TensorRT constant-folds.

    Attributes:
        folded: The nodes that compute only on constants and fixed shapes.
    """

    def __init__(self, model: ir.Model, input_shapes: Mapping[str, Dims] | None = None) -> None:
        self.folded: set[ir.Node] = set()
        super().__init__(model, input_shapes)

    def is_constant(self, value: ir.Value) -> bool:
        return value.const_value is not None or value.producer() in self.folded

    def visit(self, node: ir.Node) -> None:
        super().visit(node)
        if self._folds(node):
            self.folded.add(node)
        elif operator_of(node) in ("Resize", "Upsample"):
            self._infer_resize(node)

    def _folds(self, node: ir.Node) -> bool:
        if node.op_type in RANDOM or subgraphs_of(node):
            return False
        results = [self[value].elements for value in node.outputs]
        known = all(each is not None and all(isinstance(item, int) for item in each.flat) for each in results)
        return known or all(map(self.is_constant, values_read_by(node)))

    def _infer_resize(self, node: ir.Node) -> None:
        """Compute the output shape for a fractional scale, which plain inference would leave dynamic."""
        try:
            site = self.site(node)
            sizes = zip(whole_numbers(site.shape()), resize_scales(site), strict=True)
            shape = tuple(int(np.float32(size) * np.float32(scale)) for size, scale in sizes)
        except RULE_FAILURES:
            return
        self._facts[node.outputs[0]] = replace(self[node.outputs[0]], shape=shape)


@dataclass(frozen=True)
class DlaLayer:
    """A node whose DLA support is being checked. Its accessors raise `UnknownValue`, as those of `NodeContext` do."""

    site: NodeContext
    precision: str
    facts: FoldingInference
    earlier_on_dla: Container[ir.Node]

    def shape(self, index: int = 0) -> list[int]:
        return whole_numbers(self.site.shape(index))

    def result_shape(self) -> list[int]:
        return whole_numbers(self.facts[self.site.node.outputs[0]].known_shape())

    def is_computed(self, index: int) -> bool:
        value = input_of(self.site.node, index)
        return value is not None and not self.facts.is_constant(value)

    def operands(self) -> list[TensorInfo]:
        """Return the inputs that are not build-time constants."""
        return [self.site.fact(index) for index in range(len(self.site.inputs)) if self.is_computed(index)]

    def results(self) -> list[TensorInfo]:
        return [self.facts[value] for value in self.site.node.outputs if value.name]


def batch_size(shape: Sequence[int]) -> int:
    """Return the product of the dimensions before C, H and W. Below rank 4, the first dimension is the batch."""
    return math.prod(shape[: batch_axes(len(shape))])


def batch_axes(rank: int) -> int:
    return max(rank - 3, 1) if rank > 1 else 0


def values_of(value: ir.Value | None) -> list[float]:
    """Return a constant's elements, looking through the Casts of a strongly typed graph."""
    while node := producer_of(value, "Cast", "Identity"):
        value = node.inputs[0]
    content = constant_of(value)
    if content is None:
        raise UnknownValue
    return [float(number) for number in content.flat]


def is_resized_by_sizes(site: NodeContext) -> bool:
    return site.has(3) and site.fact(3).shape != (0,)


def resize_scales(site: NodeContext) -> list[float]:
    """Return a Resize's scale for each axis."""
    if is_resized_by_sizes(site):
        raise UnknownValue
    given = site.attribute("scales") or values_of(input_of(site.node, 2 if site.has(2) else 1))
    scales = [1.0] * site.rank()
    for axis, scale in zip(site.attribute("axes") or range(len(scales)), given, strict=True):
        scales[axis] = scale
    return scales
