"""Find which tensors need a buffer, and the steps during which each buffer is live."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtserve.analysis.cost import operators
from trtserve.analysis.cost.fusion import POOL, FusedLayer, fuse, is_fused_dequantize
from trtserve.analysis.cost.operators import known_op_type
from trtserve.analysis.cost.sizes import TensorShapes
from trtserve.analysis.memory.arena import Arena, Buffer, plan
from trtserve.analysis.memory.overlap import overlap_offset
from trtserve.graph.walk import subgraphs_of, values_read_by

SizeOf = Callable[[ir.Value], int | None]


@dataclass(frozen=True)
class Step:
    """One kernel. A fused pool is a separate step, so that its input gets a buffer."""

    layer: FusedLayer
    node: ir.Node
    results: Sequence[ir.Value]


@dataclass
class Lifetimes:
    """The buffers of a graph's activations. Its inputs and outputs belong to the caller, and have none."""

    steps: list[Step]
    buffers: list[Buffer] = field(default_factory=list)
    buffer_of: dict[ir.Value, int] = field(default_factory=dict)  # A view shares its source's buffer.
    overlap_offsets: dict[tuple[int, int], int] = field(default_factory=dict)
    unsized: list[ir.Value] = field(default_factory=list)

    def arenas(self) -> tuple[Arena, Arena]:
        """Return the plain arena, and the one in which an output may overwrite input that was already read."""
        plain = plan(self.buffers, {})
        return plain, min(plain, plan(self.buffers, self.overlap_offsets), key=lambda each: each.size)

    def live_bytes(self) -> dict[FusedLayer, int]:
        changes: dict[int, int] = defaultdict(int)
        for each in self.buffers:
            changes[each.first] += each.size
            changes[each.last + 1] -= each.size
        live, peaks = 0, dict[FusedLayer, int]()
        for number, step in enumerate(self.steps):
            live += changes[number]
            peaks[step.layer] = max(live, peaks.get(step.layer, 0))
        return peaks


def lifetimes(graph: ir.Graph, layers: Sequence[FusedLayer], sizes: TensorShapes, size_of: SizeOf) -> Lifetimes:
    found, sources = Lifetimes([step for layer in layers for step in _steps(layer)]), dict[ir.Value, ir.Value]()

    def source(value: ir.Value) -> ir.Value:
        while (node := value.producer()) is not None and is_fused_dequantize(node) and node.inputs[0] is not None:
            value = node.inputs[0]
        return sources.get(value, value)

    for step in found.steps:
        if known_op_type(step.node) in operators.VIEWS and (given := step.node.inputs[0]) is not None:
            sources[step.results[0]] = source(given)
    outside = {source(value) for value in graph.outputs}
    for number, step in enumerate(found.steps):
        for value in values_read_by(step.node):
            if (index := found.buffer_of.get(source(value))) is not None:
                found.buffer_of[value] = index
                found.buffers[index] = replace(found.buffers[index], last=number)
        for value in (value for value in step.results if source(value) is value and value not in outside):
            if (size := size_of(value)) is None:
                found.unsized.append(value)
            elif size:
                found.buffer_of[value] = len(found.buffers)
                found.buffers.append(Buffer(size, number, number))
        if size := _subgraph_bytes(step.node, sizes, size_of, found):
            found.buffers.append(Buffer(size, number, number))
    for number, step in enumerate(found.steps):
        found.overlap_offsets.update(_overlap_offsets(found, number, step, sizes))
    return found


def _steps(layer: FusedLayer) -> Iterator[Step]:
    def used(node: ir.Node) -> list[ir.Value]:
        is_optional = known_op_type(node) in operators.RECURRENT  # Often only the last state is read.
        read = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        return read if is_optional and read else list(dict.fromkeys((node.outputs[0], *read)))

    if (pool := layer.role(POOL)) is not None and pool.inputs[0] is not None:
        yield Step(layer, layer.head, [pool.inputs[0]])
    yield Step(layer, pool or layer.head, used(layer.last))


def _subgraph_bytes(node: ir.Node, sizes: TensorShapes, size_of: SizeOf, found: Lifetimes) -> int:
    """Return the arena size of the largest subgraph. A loop's body also needs copies of its inputs and outputs."""
    size = 0
    for body in subgraphs_of(node):
        inner = lifetimes(body, fuse(body, sizes, {}), sizes, size_of)
        copies = [] if node.op_type == "If" else [*body.inputs, *body.outputs]
        found.unsized += [*inner.unsized, *(value for value in copies if size_of(value) is None)]
        size = max(size, plan(inner.buffers, {}).size + sum(size_of(value) or 0 for value in copies))
    return size


def _overlap_offsets(
    found: Lifetimes, number: int, step: Step, sizes: TensorShapes
) -> Iterator[tuple[tuple[int, int], int]]:
    output = found.buffer_of.get(step.results[0])
    if output is None or len(step.results) > 1 or found.buffers[output].first != number:
        return
    needed: dict[int, float] = {}
    for operand, value in enumerate(step.node.inputs):
        if (
            value is not None
            and (given := found.buffer_of.get(value)) is not None
            and found.buffers[given].last == number
        ):
            distance = overlap_offset(step.node, operand, found.buffers[given].size, found.buffers[output].size, sizes)
            needed[given] = max(needed.get(given, 0), math.inf if distance is None else distance)
    yield from (((output, given), int(distance)) for given, distance in needed.items() if distance < math.inf)
