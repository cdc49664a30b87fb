"""Find which tensors need a buffer, the steps during which each is live, and how far an output may overlap an input."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtserve.analysis.cost.fusion import POOL, FusedLayer, fuse, is_fused_dequantize
from trtserve.analysis.memory.arena import Arena, Buffer, plan
from trtserve.core.shapes import Shape
from trtserve.graph.cost import operators
from trtserve.graph.cost.operators import known_op_type
from trtserve.graph.cost.sizes import TensorShapes
from trtserve.graph.shape_inference.facts import NodeContext
from trtserve.graph.walk import values_read_by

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
    for body in sizes.bodies(node):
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


_SLIDING = ("Conv", "ConvInteger", "QLinearConv", *operators.WINDOW_POOLS)
_BY_ROWS = ("Gemm", "MatMul", "MatMulInteger", "QGemm", "QLinearMatMul")
_ALONG_AN_AXIS = ("LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax")


def overlap_offset(node: ir.Node, operand: int, input_bytes: int, output_bytes: int, sizes: TensorShapes) -> int | None:
    """Return how many bytes before an input its output must start, or None if the two cannot overlap.

    As on a microcontroller, tensors are channels-last, and a kernel writes its output from the first row to the last.
    """
    kind, site = known_op_type(node), sizes.site(node)
    in_shape, out_shape = sizes.shape(node.inputs[operand]), sizes.shape(node.outputs[0])
    if in_shape is None or out_shape is None or 0 in (*in_shape, *out_shape):
        return None
    if kind in operators.ELEMENTWISE or (kind == "BatchNormalization" and operand == 0):
        return max(0, output_bytes - input_bytes) if in_shape == out_shape else None
    if operand == 0 and kind in _SLIDING:
        return _sliding_window_offset(site, in_shape, out_shape, input_bytes, output_bytes, sizes)
    is_matrix_op = kind in _BY_ROWS and not site.attribute("transA", 0) and in_shape[:-1] == out_shape[:-1]
    axis = site.attribute("axis", -1 if site.opset >= 13 else 1)
    is_along_last = kind in _ALONG_AN_AXIS and axis in (-1, len(out_shape) - 1)
    if operand == 0 and (is_matrix_op or is_along_last):
        rows = math.prod(out_shape[:-1])
        return math.ceil(max(output_bytes / rows, output_bytes - input_bytes + input_bytes / rows))
    return None


def _sliding_window_offset(
    site: NodeContext, in_shape: Shape, out_shape: Shape, input_bytes: int, output_bytes: int, sizes: TensorShapes
) -> int | None:
    weights = operators.MATRIX_OPS.get(site.node.op_type, (None,))[0]
    kernel = site.attribute("kernel_shape") or (sizes.shape(site.node.inputs[weights or 0]) or ())[2:]
    if not kernel or len(in_shape) < 3:
        return None
    stride, dilation = (site.attribute(name, [1])[0] for name in ("strides", "dilations"))
    padding, mode = site.attribute("pads", [0])[0], site.attribute("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        whole = max(0, (out_shape[2] - 1) * stride + (kernel[0] - 1) * dilation + 1 - in_shape[2])
        padding = (whole + (mode == "SAME_LOWER")) // 2
    input_row, output_row = input_bytes / in_shape[0] / in_shape[2], output_bytes / out_shape[0] / out_shape[2]
    within = max(
        (row + 1) * output_row - min(max(0, row * stride - padding), in_shape[2]) * input_row
        for row in range(out_shape[2])
    )
    return math.ceil(within + max(0, (output_bytes - input_bytes) * (out_shape[0] - 1) / out_shape[0]))
