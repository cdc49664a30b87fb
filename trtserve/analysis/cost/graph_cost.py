"""A graph's fused layers and activation memory, at one set of input shapes and precisions."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from trtserve.analysis.cost.fusion import FusedLayer, fuse
from trtserve.analysis.cost.weights import bits_of, is_float
from trtserve.analysis.memory.lifetimes import Lifetimes, lifetimes
from trtserve.core.schemes import FP8, FP32, HALF, INT4, INT8, SCHEMES
from trtserve.graph.cost import operators
from trtserve.graph.cost.operators import known_op_type
from trtserve.graph.cost.sizes import TensorShapes
from trtserve.graph.operators import WEIGHTED
from trtserve.precision.fp8_int4_candidates import why_unsuited
from trtserve.precision.lowering.fp16 import HALF_TYPES

_STAY_IN_INT8 = {
    *("Add", "Clip", "Concat", "LeakyRelu", "Pad", "Relu", "Slice", "Split", "Transpose"),
    *(*operators.WINDOW_POOLS, *operators.GLOBAL_POOLS, *operators.VIEWS),
}


@dataclass(frozen=True)
class AssumedPrecisions:
    """The precisions to assume, where they are lower than the model's own."""

    by_node: Mapping[ir.Node, str]
    rest: str | None  # For other floating-point tensors, such as those inside a loop.


def assumed_precisions(
    graph: ir.Graph, sizes: TensorShapes, own: Mapping[ir.Node, str], asked: Collection[str]
) -> AssumedPrecisions:
    """Estimate a build's precisions: each layer gets the lowest of `asked` that it can have, and FP16 before BF16."""
    by_node: dict[ir.Node, str] = {}
    half = next((each for each in HALF if each in asked), None)
    for layer in fuse(graph, sizes, {}) if asked else ():
        head, kind = layer.head, known_op_type(layer.head)
        if own.get(head) not in (FP32, "fp64", *HALF):
            continue
        computed = [value for value in head.inputs if value is not None and not sizes.is_constant(value)]
        follows = kind in _STAY_IN_INT8 and all(by_node.get(value.producer() or head) == INT8 for value in computed)
        has_weights = kind in WEIGHTED and computed == [head.inputs[0]]
        shape = sizes.shape(head.inputs[1]) if has_weights else None
        suited = (each for each in (INT4, FP8) if each in asked and shape and not why_unsuited(each, head, shape))
        quantized = next(suited, INT8 if INT8 in asked and (follows or has_weights) else None)
        if half is not None and own[head] not in HALF and kind not in HALF_TYPES[half].lacking:
            by_node |= dict.fromkeys(layer.nodes, half)
        if quantized is not None:  # Only INT8 also takes in the nodes that are fused onto the layer.
            by_node |= dict.fromkeys(layer.nodes if quantized == INT8 else [head], quantized)
    return AssumedPrecisions(by_node, half)


@dataclass(frozen=True)
class GraphCost:
    graph: ir.Graph
    sizes: TensorShapes
    lowering: AssumedPrecisions
    devices: Mapping[ir.Node, str]
    # The profile row that ran each node. A node without one may join either neighbor.
    kernels: Mapping[ir.Node, int] = field(default_factory=dict)

    @cached_property
    def layers(self) -> list[FusedLayer]:
        layers = fuse(self.graph, self.sizes, self.devices)
        if not self.kernels:
            return layers
        places = {}
        for layer in layers:
            chain = (layer.head, *layer.tail)
            row = next((self.kernels[node] for node in chain if node in self.kernels), None)
            for node in chain:
                row = self.kernels.get(node, row)
                places[node] = f"{self.devices[node]} {row}"
        return fuse(self.graph, self.sizes, places)

    @cached_property
    def lifetimes(self) -> Lifetimes:
        return lifetimes(self.graph, self.layers, self.sizes, self.size_of)

    @cached_property
    def arena_bytes(self) -> tuple[int, int]:
        """The activation memory without, and with, outputs that overwrite their inputs."""
        plain, overlapped = self.lifetimes.arenas()
        return plain.size, overlapped.size

    @cached_property
    def input_output_bytes(self) -> int:
        return sum(self.size_of(value) or 0 for value in {*self.graph.inputs, *self.graph.outputs})

    @cached_property
    def unsized(self) -> list[ir.Value]:
        tensors = [value for value in (*self.graph.inputs, *self.graph.outputs) if self.size_of(value) is None]
        return [*self.lifetimes.unsized, *tensors]

    def ram_bytes(self, *, overlapped: bool) -> int:
        return self.arena_bytes[overlapped] + self.input_output_bytes

    def size_of(self, value: ir.Value) -> int | None:
        """Return a tensor's bytes at its assumed precision. The model's inputs and outputs keep their types."""
        count, dtype, producer = self.sizes.elements(value), self.sizes[value].dtype, value.producer()
        if count is None or (bits := bits_of(dtype)) is None:
            return None
        is_inner = value.graph is not self.graph
        if is_float(dtype) and (is_inner or (producer is not None and not value.is_graph_output())):
            lowered = self.lowering.rest if is_inner or producer is None else self.lowering.by_node.get(producer)
            lowered = self.lowering.rest if lowered in (FP8, INT4) else lowered  # Their results are not quantized.
            bits = min(bits, SCHEMES[lowered].bits) if lowered else bits
        return math.ceil(count * bits / 8)
